//! The bodies of the requests that start tracing.

use std::path::PathBuf;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::http::{Connection, Refusal};
use crate::config::pairs::pairs;
use crate::config::trace::{self, flight_options, record_options};
use crate::error::Error;
use crate::trace::TraceRequest;

const STREAM_HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nConnection: close\r\n\r\n";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileBody {
    file: PathBuf,
    #[serde(default)]
    options: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamBody {
    #[serde(default)]
    options: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SampleBody {
    file: PathBuf,
    samplers: Vec<String>,
}

/// The client cannot know our working directory.
fn absolute(file: PathBuf) -> Result<PathBuf, Refusal> {
    if file.is_absolute() { Ok(file) } else { Err(malformed("give the file's absolute path")) }
}

fn malformed(why: impl Into<String>) -> Refusal {
    Refusal::new(400, why)
}

fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    let body = if body.is_empty() { b"{}" } else { body };
    serde_json::from_slice(body).map_err(|error| malformed(format!("the body is wrong: {error}")))
}

pub fn recording(body: &[u8], _: &Connection) -> Result<TraceRequest, Refusal> {
    let body: FileBody = read(body)?;
    record_options(absolute(body.file)?, &pairs(&body.options))
        .map(TraceRequest::Record)
        .map_err(malformed)
}

pub fn stream(body: &[u8], connection: &Connection) -> Result<TraceRequest, Refusal> {
    let body: StreamBody = read(body)?;
    let options = pairs(&body.options);
    let is_not =
        |key, wanted| options.iter().any(|it| it.0 == key && !it.1.eq_ignore_ascii_case(wanted));
    if is_not("on-full", "drop") || is_not("format", "perf") {
        return Err(malformed("a stream has format=perf and on-full=drop"));
    }
    let options = record_options("to the client".into(), &options).map_err(malformed)?;
    let socket = connection.socket.try_clone().map_err(Error::host("copy the socket"))?;
    Ok(TraceRequest::Stream(options, socket, STREAM_HEAD))
}

pub fn samplers(body: &[u8], _: &Connection) -> Result<TraceRequest, Refusal> {
    let body: SampleBody = read(body)?;
    Ok(TraceRequest::Sample(
        absolute(body.file)?,
        trace::samplers(&body.samplers).map_err(malformed)?,
    ))
}

pub fn flight_recorder(body: &[u8], _: &Connection) -> Result<TraceRequest, Refusal> {
    let body: FileBody = read(body)?;
    flight_options(absolute(body.file)?, &pairs(&body.options))
        .map(TraceRequest::FlightRecorder)
        .map_err(malformed)
}

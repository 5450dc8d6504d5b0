//! The bodies of the requests that start tracing.

use std::path::PathBuf;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::http::{Connection, Refusal};
use crate::cli::observation::{self, flight_plan, options, record_plan};
use crate::error::Error;
use crate::machine::Order;

const STREAM_HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nConnection: close\r\n\r\n";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileOrder {
    file: PathBuf,
    #[serde(default)]
    options: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamOrder {
    #[serde(default)]
    options: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SampleOrder {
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

pub fn recording(body: &[u8], _: &Connection) -> Result<Order, Refusal> {
    let order: FileOrder = read(body)?;
    record_plan(absolute(order.file)?, &options(&order.options))
        .map(Order::Record)
        .map_err(malformed)
}

pub fn stream(body: &[u8], connection: &Connection) -> Result<Order, Refusal> {
    let order: StreamOrder = read(body)?;
    let options = options(&order.options);
    let is_not =
        |key, wanted| options.iter().any(|it| it.0 == key && !it.1.eq_ignore_ascii_case(wanted));
    if is_not("on-full", "drop") || is_not("format", "perf") {
        return Err(malformed("a stream has format=perf and on-full=drop"));
    }
    let plan = record_plan("to the client".into(), &options).map_err(malformed)?;
    let socket = connection.socket.try_clone().map_err(Error::host("copy the socket"))?;
    Ok(Order::Stream(plan, socket, STREAM_HEAD))
}

pub fn samplers(body: &[u8], _: &Connection) -> Result<Order, Refusal> {
    let order: SampleOrder = read(body)?;
    Ok(Order::Sample(
        absolute(order.file)?,
        observation::samplers(&order.samplers).map_err(malformed)?,
    ))
}

pub fn flight_recorder(body: &[u8], _: &Connection) -> Result<Order, Refusal> {
    let order: FileOrder = read(body)?;
    flight_plan(absolute(order.file)?, &options(&order.options))
        .map(Order::FlightRecorder)
        .map_err(malformed)
}

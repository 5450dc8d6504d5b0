//! What each request does.

use std::path::PathBuf;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::http::{Connection, JSON, Refusal, Request};
use super::metrics;
use crate::cli::observation::{flight_plan, options, record_plan, samplers};
use crate::error::Error;
use crate::machine::{Kind, Observation, Order};
use crate::steward::Steward;

const OPENAPI: &str = include_str!("../../openapi.json");
const STREAM_HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\nContent-Type: application/octet-stream\r\nConnection: close\r\n\r\n";

/// Who can reach a listener.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Owner,
    Monitoring,
}

enum Answer {
    Json(Value),
    Text(&'static str, String),
    /// Another thread has the socket now.
    Streamed,
}

struct Call<'a> {
    steward: &'a Steward,
    body: &'a [u8],
    connection: &'a Connection,
}

type Handler = fn(&Call<'_>) -> Result<Answer, Refusal>;

#[rustfmt::skip]
const ROUTES: [(&str, &str, Handler); 15] = [
    ("GET", "/status", status),
    ("GET", "/stats", |call| Ok(Answer::Json(json!(call.steward.remote.stats())))),
    ("GET", "/metrics", |call| Ok(Answer::Text(metrics::CONTENT_TYPE, metrics::render(call.steward)))),
    ("GET", "/openapi.json", |_| Ok(Answer::Text(JSON, OPENAPI.into()))),
    ("POST", "/pause", pause),
    ("POST", "/resume", resume),
    ("POST", "/shutdown", shut_down),
    ("POST", "/dump", |call| Ok(Answer::Json(describe(&*call.steward.remote.observations().dump()?)))),
    ("POST", "/record/start", start_recording),
    ("POST", "/record/stream", stream_recording),
    ("POST", "/record/stop", |call| stop(call, Kind::Record)),
    ("POST", "/sample/start", start_samplers),
    ("POST", "/sample/stop", |call| stop(call, Kind::Sample)),
    ("POST", "/flight-recorder/start", start_flight_recorder),
    ("POST", "/flight-recorder/stop", |call| stop(call, Kind::FlightRecorder)),
];

pub fn answer(mut connection: Connection, audience: Audience, steward: &Steward) {
    let answer = connection.read_request().and_then(|request| {
        handler(&request, audience)?(&Call {
            steward,
            body: &request.body,
            connection: &connection,
        })
    });
    match answer {
        Ok(Answer::Streamed) => return,
        Ok(Answer::Json(value)) => connection.respond(200, JSON, &format!("{value:#}\n")),
        Ok(Answer::Text(content_type, text)) => connection.respond(200, content_type, &text),
        Err(refusal) => connection.refuse(&refusal),
    }
    connection.linger();
}

fn handler(request: &Request, audience: Audience) -> Result<Handler, Refusal> {
    let offered =
        || ROUTES.iter().filter(|route| audience == Audience::Owner || route.1 == "/metrics");
    match offered().find(|route| route.1 == request.path) {
        Some(&(method, _, handler)) if method == request.method => Ok(handler),
        Some((method, path, _)) => Err(Refusal::new(405, format!("{path} takes {method}"))),
        None => {
            let paths: Vec<_> = offered().map(|route| route.1).collect();
            Err(Refusal::new(404, format!("the paths are {}", paths.join(", "))))
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::new(if matches!(error, Error::Conflict(_)) { 409 } else { 422 }, error.with_causes())
    }
}

fn malformed(why: impl Into<String>) -> Refusal {
    Refusal::new(400, why)
}

impl Call<'_> {
    fn read<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        let body = if self.body.is_empty() { b"{}" } else { self.body };
        serde_json::from_slice(body)
            .map_err(|error| malformed(format!("the body is wrong: {error}")))
    }

    fn start(&self, order: Order) -> Result<Answer, Refusal> {
        self.steward.remote.observations().start(order)?;
        status(self)
    }
}

fn describe(observation: &Observation) -> Value {
    json!({ "kind": observation.kind, "file": observation.file_name(), "samplers": observation.observatory.sampler_stats() })
}

fn status(&Call { steward, .. }: &Call<'_>) -> Result<Answer, Refusal> {
    let (remote, placement) = (&steward.remote, steward.remote.placement());
    let mut held_by = placement.holds().names();
    if !remote.uses_kvm() {
        held_by.insert(0, "no_kvm");
    } else if held_by.is_empty() && !placement.on_kvm() {
        held_by.push("quiet_spell");
    }
    let state = match (steward.is_shutting_down(), remote.is_paused()) {
        (true, _) => "shutting_down",
        (_, true) => "paused",
        _ => "running",
    };
    Ok(Answer::Json(json!({
        "state": state,
        "accel": if placement.on_kvm() { "kvm" } else { "soft" },
        "held_by": held_by,
        "trace_source": remote.stats().trace_source,
        "tracing": remote.observations().running().iter().map(|it| describe(it)).collect::<Vec<_>>(),
        "last_failure": remote.observations().last_failure(),
        "sandbox": steward.sandbox,
        "uptime_ns": steward.started.elapsed().as_nanos() as u64,
        "pid": std::process::id(),
        "version": env!("CARGO_PKG_VERSION"),
    })))
}

fn pause(call: &Call<'_>) -> Result<Answer, Refusal> {
    if call.steward.is_shutting_down() {
        return Err(Error::Conflict("the guest is shutting down").into());
    }
    call.steward.remote.pause()?;
    tracing::info!("paused");
    status(call)
}

fn resume(call: &Call<'_>) -> Result<Answer, Refusal> {
    call.steward.remote.resume();
    tracing::info!("resumed");
    status(call)
}

fn shut_down(call: &Call<'_>) -> Result<Answer, Refusal> {
    call.steward.shut_down()?;
    status(call)
}

fn stop(call: &Call<'_>, kind: Kind) -> Result<Answer, Refusal> {
    let stopped = call.steward.remote.observations().stop(kind)?;
    Ok(Answer::Json(
        json!({ "stopped": stopped.iter().map(|it| describe(it)).collect::<Vec<_>>() }),
    ))
}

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

fn start_recording(call: &Call<'_>) -> Result<Answer, Refusal> {
    let order: FileOrder = call.read()?;
    call.start(Order::Record(
        record_plan(absolute(order.file)?, &options(&order.options)).map_err(malformed)?,
    ))
}

fn stream_recording(call: &Call<'_>) -> Result<Answer, Refusal> {
    let order: StreamOrder = call.read()?;
    let options = options(&order.options);
    if options.iter().any(|&it| it == ("on-full", "stall") || it.0 == "format" && it.1 != "perf") {
        return Err(malformed("a stream has format=perf and on-full=drop"));
    }
    let plan = record_plan("to the client".into(), &options).map_err(malformed)?;
    let socket = call.connection.socket.try_clone().map_err(Error::host("copy the socket"))?;
    call.start(Order::Stream(plan, socket, STREAM_HEAD)).map(|_| Answer::Streamed)
}

fn start_samplers(call: &Call<'_>) -> Result<Answer, Refusal> {
    let order: SampleOrder = call.read()?;
    call.start(Order::Sample(absolute(order.file)?, samplers(&order.samplers).map_err(malformed)?))
}

fn start_flight_recorder(call: &Call<'_>) -> Result<Answer, Refusal> {
    let order: FileOrder = call.read()?;
    call.start(Order::FlightRecorder(
        flight_plan(absolute(order.file)?, &options(&order.options)).map_err(malformed)?,
    ))
}

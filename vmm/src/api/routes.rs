//! What each request does.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;

use recording::ClientDestination;
use serde_json::{Value, json};

use self::Handler::{Does, Starts};
use super::http::{Connection, JSON, Refusal, Request};
use super::{TraceDirs, metrics, orders};
use crate::error::Error;
use crate::machine::{Kind, Observation, Order};
use crate::steward::Steward;

const OPENAPI: &str = include_str!("../../openapi.json");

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

#[derive(Clone, Copy)]
enum Handler {
    Does(fn(&Steward) -> Result<Answer, Refusal>),
    /// Makes an order of the body, for that to be started.
    Starts(fn(&[u8], &Connection) -> Result<Order, Refusal>),
}

#[rustfmt::skip]
const ROUTES: [(&str, &str, Handler); 15] = [
    ("GET", "/status", Does(status)),
    ("GET", "/stats", Does(|steward| Ok(Answer::Json(json!(steward.remote.stats()))))),
    ("GET", "/metrics", Does(|steward| Ok(Answer::Text(metrics::CONTENT_TYPE, metrics::render(steward))))),
    ("GET", "/openapi.json", Does(|_| Ok(Answer::Text(JSON, OPENAPI.into())))),
    ("POST", "/pause", Does(pause)),
    ("POST", "/resume", Does(resume)),
    ("POST", "/shutdown", Does(shut_down)),
    ("POST", "/dump", Does(|steward| Ok(Answer::Json(describe(&*steward.remote.observations().dump()?))))),
    ("POST", "/record/start", Starts(orders::recording)),
    ("POST", "/record/stream", Starts(orders::stream)),
    ("POST", "/record/stop", Does(|steward| stop(steward, Kind::Record))),
    ("POST", "/sample/start", Starts(orders::samplers)),
    ("POST", "/sample/stop", Does(|steward| stop(steward, Kind::Sample))),
    ("POST", "/flight-recorder/start", Starts(orders::flight_recorder)),
    ("POST", "/flight-recorder/stop", Does(|steward| stop(steward, Kind::FlightRecorder))),
];

pub fn answer(
    mut connection: Connection,
    audience: Audience,
    steward: &Steward,
    trace_dirs: &TraceDirs,
) {
    let answer = connection.read_request().and_then(|request| match handler(&request, audience)? {
        Does(work) => work(steward),
        Starts(read) => start(
            read(&request.body, &connection)?,
            connection.descriptor.take(),
            steward,
            trace_dirs,
        ),
    });
    match answer {
        Ok(Answer::Streamed) => return,
        Ok(Answer::Json(value)) => connection.respond(200, JSON, &format!("{value:#}\n")),
        Ok(Answer::Text(content_type, text)) => connection.respond(200, content_type, &text),
        Err(refusal) => connection.refuse(&refusal),
    }
    connection.linger();
}

/// Reads a request as far as that needs no machine.
pub fn check_request(socket: OwnedFd) -> Result<(), Refusal> {
    let mut connection = Connection::new(socket);
    let request = connection.read_request()?;
    match handler(&request, Audience::Owner)? {
        Does(_) => Ok(()),
        Starts(read) => read(&request.body, &connection).map(drop),
    }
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

/// With a `client`'s socket, that makes the files.
fn start(
    order: Order,
    client: Option<OwnedFd>,
    steward: &Steward,
    trace_dirs: &TraceDirs,
) -> Result<Answer, Refusal> {
    let (observations, file) = (steward.remote.observations(), order.file());
    let Some(file) = file else {
        return Ok(observations.start(order, None).map(|()| Answer::Streamed)?);
    };
    if let Some(socket) = client.filter(|_| trace_dirs.lets_clients_write) {
        let client =
            ClientDestination::new(socket).map_err(Error::host("use the client's socket"))?;
        observations.start(order, Some(client))?;
    } else if let Err(error) =
        trace_dirs.check(&file).and_then(|()| observations.start(order, None))
    {
        let client_may_write = trace_dirs.lets_clients_write && is_not_ours_to_write(&error);
        let mut refusal = Refusal::from(error);
        refusal.client_may_write = client_may_write;
        return Err(refusal);
    }
    status(steward)
}

/// The client may have other rights than ours, and other mounts.
fn is_not_ours_to_write(error: &Error) -> bool {
    use ErrorKind::{NotFound, PermissionDenied, ReadOnlyFilesystem};
    let (Error::File { source, .. } | Error::Recording(recording::Error::File { source, .. })) =
        error
    else {
        return false;
    };
    matches!(source.kind(), NotFound | PermissionDenied | ReadOnlyFilesystem)
}

fn describe(observation: &Observation) -> Value {
    json!({ "kind": observation.kind, "file": observation.file_name(), "samplers": observation.observatory.sampler_stats() })
}

fn status(steward: &Steward) -> Result<Answer, Refusal> {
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

fn pause(steward: &Steward) -> Result<Answer, Refusal> {
    if steward.is_shutting_down() {
        return Err(Error::Conflict("the guest is shutting down").into());
    }
    steward.remote.pause()?;
    tracing::info!("paused");
    status(steward)
}

fn resume(steward: &Steward) -> Result<Answer, Refusal> {
    steward.remote.resume();
    tracing::info!("resumed");
    status(steward)
}

fn shut_down(steward: &Steward) -> Result<Answer, Refusal> {
    steward.shut_down()?;
    status(steward)
}

fn stop(steward: &Steward, kind: Kind) -> Result<Answer, Refusal> {
    let stopped = steward.remote.observations().stop(kind)?;
    Ok(Answer::Json(
        json!({ "stopped": stopped.iter().map(|it| describe(it)).collect::<Vec<_>>() }),
    ))
}

//! What each request does.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;

use recording::ClientDestination;
use serde_json::{Value, json};

use self::Handler::{Does, Starts};
use super::ApiState;
use super::http::{Connection, JSON, Refusal, Request};
use super::{TraceDirs, metrics, trace_requests};
use crate::error::Error;
use crate::shutdown::Cause;
use crate::trace::{ActiveTrace, TraceKind, TraceRequest};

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
    Does(fn(&ApiState) -> Result<Answer, Refusal>),
    /// Makes a request of the body, for that to be started.
    Starts(fn(&[u8], &Connection) -> Result<TraceRequest, Refusal>),
}

#[rustfmt::skip]
const ROUTES: [(&str, &str, Handler); 15] = [
    ("GET", "/status", Does(status)),
    ("GET", "/stats", Does(|state| Ok(Answer::Json(json!(state.vm.stats()))))),
    ("GET", "/metrics", Does(|state| Ok(Answer::Text(metrics::CONTENT_TYPE, metrics::render(state))))),
    ("GET", "/openapi.json", Does(|_| Ok(Answer::Text(JSON, OPENAPI.into())))),
    ("POST", "/pause", Does(pause)),
    ("POST", "/resume", Does(resume)),
    ("POST", "/shutdown", Does(shut_down)),
    ("POST", "/dump", Does(|state| Ok(Answer::Json(describe(&*state.vm.traces().dump()?))))),
    ("POST", "/record/start", Starts(trace_requests::recording)),
    ("POST", "/record/stream", Starts(trace_requests::stream)),
    ("POST", "/record/stop", Does(|state| stop(state, TraceKind::Record))),
    ("POST", "/sample/start", Starts(trace_requests::samplers)),
    ("POST", "/sample/stop", Does(|state| stop(state, TraceKind::Sample))),
    ("POST", "/flight-recorder/start", Starts(trace_requests::flight_recorder)),
    ("POST", "/flight-recorder/stop", Does(|state| stop(state, TraceKind::FlightRecorder))),
];

pub fn answer(
    mut connection: Connection,
    audience: Audience,
    state: &ApiState,
    trace_dirs: &TraceDirs,
) {
    let answer = connection.read_request().and_then(|request| match handler(&request, audience)? {
        Does(work) => work(state),
        Starts(read) => start(
            read(&request.body, &connection)?,
            connection.descriptor.take(),
            state,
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
    request: TraceRequest,
    client: Option<OwnedFd>,
    state: &ApiState,
    trace_dirs: &TraceDirs,
) -> Result<Answer, Refusal> {
    let (traces, file) = (state.vm.traces(), request.file());
    let Some(file) = file else {
        return Ok(traces.start(request, None).map(|()| Answer::Streamed)?);
    };
    if let Some(socket) = client.filter(|_| trace_dirs.lets_clients_write) {
        let client =
            ClientDestination::new(socket).map_err(Error::host("use the client's socket"))?;
        traces.start(request, Some(client))?;
    } else if let Err(error) = trace_dirs.check(&file).and_then(|()| traces.start(request, None)) {
        let client_may_write = trace_dirs.lets_clients_write && is_not_ours_to_write(&error);
        let mut refusal = Refusal::from(error);
        refusal.client_may_write = client_may_write;
        return Err(refusal);
    }
    status(state)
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

fn describe(trace: &ActiveTrace) -> Value {
    json!({ "kind": trace.kind, "file": trace.file_name(), "samplers": trace.session.sampler_stats() })
}

fn status(state: &ApiState) -> Result<Answer, Refusal> {
    let (vm, switch) = (&state.vm, state.vm.accel_switch());
    let mut held_by = switch.blockers().names();
    if !vm.uses_kvm() {
        held_by.insert(0, "no_kvm");
    } else if held_by.is_empty() && !switch.on_kvm() {
        held_by.push("quiet_spell");
    }
    let run_state = match (state.is_shutting_down(), vm.is_paused()) {
        (true, _) => "shutting_down",
        (_, true) => "paused",
        _ => "running",
    };
    Ok(Answer::Json(json!({
        "state": run_state,
        "accel": if switch.on_kvm() { "kvm" } else { "soft" },
        "held_by": held_by,
        "trace_source": vm.stats().trace_source,
        "tracing": vm.traces().active().iter().map(|it| describe(it)).collect::<Vec<_>>(),
        "last_failure": vm.traces().last_failure(),
        "sandbox": state.sandbox,
        "uptime_ns": state.started.elapsed().as_nanos() as u64,
        "pid": std::process::id(),
        "version": env!("CARGO_PKG_VERSION"),
    })))
}

fn pause(state: &ApiState) -> Result<Answer, Refusal> {
    if state.is_shutting_down() {
        return Err(Error::Conflict("the guest is shutting down").into());
    }
    state.vm.pause()?;
    tracing::info!("paused");
    status(state)
}

fn resume(state: &ApiState) -> Result<Answer, Refusal> {
    state.vm.resume();
    tracing::info!("resumed");
    status(state)
}

fn shut_down(state: &ApiState) -> Result<Answer, Refusal> {
    state.powerdown.request(Cause::Request);
    status(state)
}

fn stop(state: &ApiState, kind: TraceKind) -> Result<Answer, Refusal> {
    let stopped = state.vm.traces().stop(kind)?;
    Ok(Answer::Json(
        json!({ "stopped": stopped.iter().map(|it| describe(it)).collect::<Vec<_>>() }),
    ))
}

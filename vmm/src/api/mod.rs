//! The API: HTTP and JSON on a Unix socket. `openapi.json` describes it.
//!
//! A request may wait for vCPUs and for disks, so each has a thread rather than a turn in the event loop.

pub mod http;
mod metrics;
mod routes;
mod state;
mod trace_dirs;
mod trace_requests;

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use rustix::fs::Mode;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use self::http::{Connection, Refusal};
use self::routes::Audience;
pub use self::routes::check_request;
pub use self::state::ApiState;
pub use self::trace_dirs::TraceDirs;
use crate::config::ServiceConfig;
use crate::error::Error;

/// For each listener.
const MAX_CONNECTIONS: usize = 64;

/// The socket's file goes when this does.
pub struct Listeners {
    waiting: Vec<(OwnedFd, Audience)>,
    path: Option<PathBuf>,
    trace_dirs: Arc<TraceDirs>,
}

impl Listeners {
    /// Clients can connect from now on, and get their answers once the guest has started.
    pub fn bind(config: &ServiceConfig) -> Result<Self, Error> {
        let trace_dirs = TraceDirs::new(config)?.into();
        let mut listeners = Self { waiting: Vec::new(), path: None, trace_dirs };
        if let Some(path) = &config.api_socket {
            listeners.waiting.push((
                bind_private(path).map_err(Error::file("listen on", path))?,
                Audience::Owner,
            ));
            listeners.path = Some(path.clone());
        }
        if let Some(address) = config.metrics_listen {
            let listener = TcpListener::bind(address)
                .map_err(Error::host("listen on the address of --metrics-listen"))?;
            listeners.waiting.push((listener.into(), Audience::Monitoring));
        }
        Ok(listeners)
    }

    pub fn serve(&mut self, state: ApiState) -> Result<(), Error> {
        let state = Arc::new(state);
        self.waiting.drain(..).try_for_each(|(listener, audience)| {
            let (own, trace_dirs) = (state.clone(), self.trace_dirs.clone());
            state
                .vm
                .shutdown_request()
                .spawn("api", move || accept(&listener, audience, &own, &trace_dirs))
        })
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        self.path.iter().for_each(|path| _ = fs::remove_file(path));
    }
}

fn bind_private(path: &Path) -> io::Result<OwnedFd> {
    let address = SocketAddrUnix::new(path)
        .map_err(|_| io::Error::other("a socket's path has at most 107 bytes"))?;
    if let Ok(file) = path.symlink_metadata() {
        if !file.file_type().is_socket() {
            return Err(io::Error::other("a file is in the way; choose another name"));
        }
        match UnixStream::connect(path) {
            // A killed run has left it.
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            _ => {
                return Err(io::Error::other(
                    "another process listens there; stop it, or choose another name",
                ));
            }
        }
    }
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // The file is born with this mode, so nobody else ever gets in.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 2 * MAX_CONNECTIONS as i32)?;
    Ok(socket)
}

fn accept(
    listener: impl AsFd,
    audience: Audience,
    state: &Arc<ApiState>,
    trace_dirs: &Arc<TraceDirs>,
) -> Result<(), Error> {
    let (tickets, mut refused) = (Arc::new(()), VecDeque::new());
    loop {
        let Ok(socket) = net::accept_with(&listener, SocketFlags::CLOEXEC) else {
            // We are out of descriptors, as a rule.
            thread::sleep(Duration::from_millis(50));
            continue;
        };
        let (mut connection, ticket, state) =
            (Connection::new(socket), tickets.clone(), state.clone());
        if Arc::strong_count(&tickets) > MAX_CONNECTIONS + 1 {
            connection
                .refuse(&Refusal::new(503, "ptvmm is busy with too many requests; try again"));
            // A client that has yet to send its request would get an error, and not read the answer.
            refused.truncate(MAX_CONNECTIONS);
            refused.push_front(connection);
            continue;
        }
        refused.retain(Connection::has_time_left);
        let trace_dirs = trace_dirs.clone();
        _ = thread::Builder::new().name("request".into()).spawn(move || {
            routes::answer(connection, audience, &state, &trace_dirs);
            drop(ticket);
        });
    }
}

//! The command's output: stdout and stderr unless they are terminals, and inherited files, pipes
//! and sockets.
//!
//! Stdout is a socket. It cannot be a pipe, or `perf record` would write its data there instead of
//! to `perf.data`. Nor may a write to it sleep, or `perf record -o -` would record that context
//! switch, write the record, and never finish.
//!
//! Stderr is a file on a FUSE file system that the init serves. Each write to it first flushes
//! stdout, which keeps the two streams in order. The same file system replaces `/dev/fd`, since a
//! socket cannot be reopened through `/proc`.

mod forwarder;
mod fuse_server;
mod host_files;
mod stdout;

use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::thread;

use rustix::fs::{Mode, OFlags};

pub use self::forwarder::Forwarder;
use self::host_files::HostFiles;
use self::stdout::StdoutSocket;
use crate::port::Port;

#[derive(Clone, Copy)]
pub struct Output {
    socket: &'static StdoutSocket,
    host_files: &'static HostFiles,
}

impl Output {
    pub fn start(port: &'static Port) -> io::Result<Self> {
        let socket = &*Box::leak(Box::new(StdoutSocket::new(port)?));
        let host_files = &*Box::leak(Box::new(HostFiles::new(port)));
        let server = &*Box::leak(Box::new(fuse_server::Server::mount(port, socket, host_files)?));
        thread::spawn(move || server.serve());
        thread::spawn(|| socket.forward());
        Ok(Self { socket, host_files })
    }

    pub fn stdout(self) -> io::Result<OwnedFd> {
        self.socket.command_end()
    }

    pub fn stderr(self) -> io::Result<OwnedFd> {
        File::options().write(true).open(fuse_server::STDERR).map(OwnedFd::from)
    }

    /// Opens the FUSE file that proxies the host's descriptor `number`.
    pub fn open_host_file(self, number: RawFd, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags & (OFlags::RWMODE | OFlags::APPEND) | OFlags::CLOEXEC;
        Ok(rustix::fs::open(
            format!("{}/{number}", fuse_server::MOUNT_POINT),
            flags,
            Mode::empty(),
        )?)
    }

    pub fn host_files(self) -> &'static HostFiles {
        self.host_files
    }

    /// Sends all pending stdout to the host.
    pub fn flush(self) {
        self.socket.flush();
    }
}

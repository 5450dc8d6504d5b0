//! Stdout and stderr, where they are not terminals.
//!
//! Stdout cannot be a pipe, or `perf record` would write its data there instead of to `perf.data`.
//! Nor may a write to it sleep: `perf record -o -` would record that context switch, write the
//! record, and never finish. That leaves a socket.
//!
//! Stderr is a file that the init serves over FUSE. Each write first flushes stdout, so the two
//! streams keep their order. The same file system stands in for `/dev/stdout`, since a socket
//! cannot be opened by name.

mod files;
mod socket;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::thread;

use self::socket::Socket;
use crate::port::Port;

#[derive(Clone, Copy)]
pub struct Output(&'static Socket);

impl Output {
    pub fn start(port: &'static Port) -> io::Result<Self> {
        let socket = &*Box::leak(Box::new(Socket::new(port)?));
        let server = files::Server::mount(port, socket)?;
        thread::spawn(move || server.serve());
        thread::spawn(|| socket.forward());
        Ok(Self(socket))
    }

    pub fn stdout(self) -> io::Result<OwnedFd> {
        self.0.command_end()
    }

    pub fn stderr(self) -> io::Result<OwnedFd> {
        File::options().write(true).open(files::STDERR).map(OwnedFd::from)
    }

    /// Returns when all that has been written is in the port.
    pub fn flush(self) {
        self.0.flush();
    }
}

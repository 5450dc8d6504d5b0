//! Stdout and stderr, where they are not terminals, and the inherited files and outputs.
//!
//! Stdout cannot be a pipe, or `perf record` would write its data there instead of to `perf.data`.
//! Nor may a write to it sleep: `perf record -o -` would record that context switch, write the
//! record, and never finish. That leaves a socket.
//!
//! Stderr is a file that the init serves over FUSE. Each write first flushes stdout, so the two
//! streams keep their order. The same file system stands in for `/dev/fd`, since a socket
//! cannot be opened by name.

mod files;
mod forwarder;
mod host_files;
mod socket;

use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::thread;

use rustix::fs::{Mode, OFlags};

pub use self::forwarder::Forwarder;
use self::host_files::HostFiles;
use self::socket::Socket;
use crate::port::Port;

#[derive(Clone, Copy)]
pub struct Output {
    socket: &'static Socket,
    host_files: &'static HostFiles,
}

impl Output {
    pub fn start(port: &'static Port) -> io::Result<Self> {
        let socket = &*Box::leak(Box::new(Socket::new(port)?));
        let host_files = &*Box::leak(Box::new(HostFiles::new(port)));
        let server = &*Box::leak(Box::new(files::Server::mount(port, socket, host_files)?));
        thread::spawn(move || server.serve());
        thread::spawn(|| socket.forward());
        Ok(Self { socket, host_files })
    }

    pub fn stdout(self) -> io::Result<OwnedFd> {
        self.socket.command_end()
    }

    pub fn stderr(self) -> io::Result<OwnedFd> {
        File::options().write(true).open(files::STDERR).map(OwnedFd::from)
    }

    /// Opens the file that stands in for the host's descriptor `number`.
    pub fn open_host_file(self, number: RawFd, flags: OFlags) -> io::Result<OwnedFd> {
        let flags = flags & (OFlags::RWMODE | OFlags::APPEND) | OFlags::CLOEXEC;
        Ok(rustix::fs::open(format!("{}/{number}", files::MOUNT_POINT), flags, Mode::empty())?)
    }

    pub fn host_files(self) -> &'static HostFiles {
        self.host_files
    }

    /// Returns when all that has been written is in the port.
    pub fn flush(self) {
        self.socket.flush();
    }
}

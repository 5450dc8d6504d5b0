//! The socket that is the command's stdout.

use std::fs;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use parking_lot::Mutex;
use protocol::Stream;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::set_socket_send_buffer_size_force;
use rustix::net::{RecvFlags, recv};

use crate::port::Port;

/// More than a socket holds by default, so that one read empties it.
const BUFFER_SIZE: usize = 512 * 1024;

pub struct Socket {
    port: &'static Port,
    ours: UnixStream,
    theirs: UnixStream,
    /// What `/proc` calls `theirs`.
    name: PathBuf,
    state: Mutex<State>,
}

struct State {
    buffer: Vec<u8>,
    is_closing: bool,
}

impl Socket {
    pub fn new(port: &'static Port) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let name = fs::read_link(format!("/proc/self/fd/{}", theirs.as_raw_fd()))?;
        let state = Mutex::new(State { buffer: vec![0; BUFFER_SIZE], is_closing: false });
        Ok(Self { port, ours, theirs, name, state })
    }

    pub fn command_end(&self) -> io::Result<OwnedFd> {
        self.theirs.try_clone().map(OwnedFd::from)
    }

    /// Whether that process has the socket as this descriptor.
    pub fn is_open_in(&self, pid: i32, number: RawFd) -> bool {
        fs::read_link(format!("/proc/{pid}/fd/{number}")).is_ok_and(|name| name == self.name)
    }

    /// Sends output as it comes, until the socket is shut down.
    pub fn forward(&self) {
        let mut socket = [PollFd::new(&self.ours, PollFlags::IN)];
        while !socket[0].revents().contains(PollFlags::HUP) {
            _ = poll(&mut socket, None);
            self.flush();
        }
    }

    /// Sends what the socket holds now.
    pub fn flush(&self) {
        let state = &mut *self.state.lock();
        let Ok((length @ 1.., _)) = recv(&self.ours, &mut state.buffer[..], RecvFlags::DONTWAIT)
        else {
            return;
        };
        if self.port.send_output(Stream::Stdout, &state.buffer[..length]) {
            return;
        }
        // A writer that waits for room would get EPIPE without SIGPIPE. So make room first, and shut
        // down once it has written again.
        if std::mem::replace(&mut state.is_closing, true) {
            _ = self.ours.shutdown(Shutdown::Both);
        } else {
            _ = set_socket_send_buffer_size_force(&self.theirs, 1 << 28);
        }
    }
}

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

/// Larger than a socket's default buffer, so that one read empties it.
const BUFFER_SIZE: usize = 512 * 1024;

pub struct StdoutSocket {
    port: &'static Port,
    init_end: UnixStream,
    command_end: UnixStream,
    /// The `/proc/PID/fd` link text of the command's end, `socket:[INODE]`.
    name: PathBuf,
    state: Mutex<State>,
}

struct State {
    buffer: Vec<u8>,
    is_closing: bool,
}

impl StdoutSocket {
    pub fn new(port: &'static Port) -> io::Result<Self> {
        let (init_end, command_end) = UnixStream::pair()?;
        let name = fs::read_link(format!("/proc/self/fd/{}", command_end.as_raw_fd()))?;
        let state = Mutex::new(State { buffer: vec![0; BUFFER_SIZE], is_closing: false });
        Ok(Self { port, init_end, command_end, name, state })
    }

    pub fn command_end(&self) -> io::Result<OwnedFd> {
        self.command_end.try_clone().map(OwnedFd::from)
    }

    /// Whether descriptor `number` of process `pid` is this socket.
    pub fn is_open_in(&self, pid: i32, number: RawFd) -> bool {
        fs::read_link(format!("/proc/{pid}/fd/{number}")).is_ok_and(|name| name == self.name)
    }

    /// Sends output as it comes, until the socket is shut down.
    pub fn forward(&self) {
        let mut socket = [PollFd::new(&self.init_end, PollFlags::IN)];
        while !socket[0].revents().contains(PollFlags::HUP) {
            _ = poll(&mut socket, None);
            self.flush();
        }
    }

    /// Sends what the socket holds now.
    pub fn flush(&self) {
        let state = &mut *self.state.lock();
        let Ok((length @ 1.., _)) =
            recv(&self.init_end, &mut state.buffer[..], RecvFlags::DONTWAIT)
        else {
            return;
        };
        if self.port.send_output(Stream::Stdout, &state.buffer[..length]) {
            return;
        }
        // The host's reader is gone. Shutting down now would give a blocked writer EPIPE without
        // SIGPIPE. So unblock it first, and shut down after its next write.
        if std::mem::replace(&mut state.is_closing, true) {
            _ = self.init_end.shutdown(Shutdown::Both);
        } else {
            _ = set_socket_send_buffer_size_force(&self.command_end, 1 << 28);
            // What has come meanwhile is not that next write: its writer may have blocked again.
            _ = recv(&self.init_end, &mut state.buffer[..], RecvFlags::DONTWAIT);
        }
    }
}

//! One port: the flow of bytes between two queues and a socket.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use vm_memory::GuestMemory;

use crate::queue::{Fault, Queue};

/// The most that is kept of a guest's output when its queue goes away. A full queue of Linux's
/// writes, which are at most 32 KiB each, is a quarter of this.
const MAX_BACKLOG: usize = 8 << 20;

pub struct Port {
    pub name: String,
    /// Linux throws away what arrives for a port that nobody has open.
    pub is_open_in_guest: bool,
    socket: UnixStream,
    /// The guest's output that has left the queue but does not fit in the socket.
    backlog: VecDeque<u8>,
    input: Input,
    /// Whether the guest was last told that the host is there.
    is_connected: bool,
}

/// What is known of the socket's receiving side.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    MayHaveData,
    Empty,
    /// The peer is gone, and the guest has all that it sent.
    Ended,
}

impl Port {
    pub fn new(name: &str, socket: UnixStream) -> Self {
        Self {
            name: name.into(),
            is_open_in_guest: false,
            socket,
            backlog: VecDeque::new(),
            input: Input::MayHaveData,
            is_connected: false,
        }
    }

    pub fn connect(&mut self) {
        self.is_connected = true;
    }

    /// Keeps the output that is still in `queue`: the guest's `write` has long since returned.
    pub fn disconnect<M: GuestMemory>(&mut self, memory: &M, queue: &mut Queue) {
        while let Ok(true) = self.take_output(memory, queue) {}
        self.flush();
        self.is_open_in_guest = false;
        self.is_connected = false;
    }

    pub fn socket_changed(&mut self) {
        self.input = Input::MayHaveData;
        self.flush();
    }

    /// Whether the guest must now be told that the host has gone.
    pub fn take_hang_up(&mut self) -> bool {
        self.input == Input::Ended && std::mem::take(&mut self.is_connected)
    }

    /// Moves the guest's output on for as long as the socket takes it.
    pub fn transmit<M: GuestMemory>(&mut self, memory: &M, queue: &mut Queue) -> Result<(), Fault> {
        while self.backlog.is_empty() && self.take_output(memory, queue)? {
            self.flush();
        }
        Ok(())
    }

    /// Moves the host's data on for as long as the guest has buffers for it.
    pub fn receive<M: GuestMemory>(&mut self, memory: &M, queue: &mut Queue) -> Result<(), Fault> {
        while self.is_open_in_guest
            && self.input == Input::MayHaveData
            && let Some(mut request) = queue.pop(memory)?
        {
            if request.writable.len() == 0 {
                return Err(Fault::Driver("a console's receive buffer has no room"));
            }
            match request.writable.fill_from(&self.socket, None) {
                Ok(count @ 1..) => queue.complete(memory, request.head, count)?,
                outcome => {
                    queue.put_back();
                    let has_ended = outcome != Err(Errno::AGAIN) && self.peer_is_gone();
                    self.input = if has_ended { Input::Ended } else { Input::Empty };
                }
            }
        }
        Ok(())
    }

    /// Ends the stream if the whole backlog can be sent now.
    pub fn try_finish(&mut self) -> bool {
        self.flush();
        if self.backlog.is_empty() {
            // This fails only if the peer has gone first.
            _ = self.socket.shutdown(Shutdown::Both);
        }
        self.backlog.is_empty()
    }

    /// Moves one buffer to the backlog, if the queue has one.
    fn take_output<M: GuestMemory>(
        &mut self,
        memory: &M,
        queue: &mut Queue,
    ) -> Result<bool, Fault> {
        let Some(mut request) = queue.pop(memory)? else { return Ok(false) };
        if self.backlog.len() + request.readable.len() > MAX_BACKLOG {
            return Err(Fault::Driver("a console's transmit buffer is too large"));
        }
        let mut bytes = vec![0; request.readable.len()];
        request.readable.read(&mut bytes);
        self.backlog.extend(&bytes);
        queue.complete(memory, request.head, 0)?;
        Ok(true)
    }

    /// Leaves a backlog only if the socket is full, so that an event will follow.
    fn flush(&mut self) {
        while !self.backlog.is_empty() {
            match send(&self.socket, self.backlog.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(count) => _ = self.backlog.drain(..count),
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR) => {}
                // Nobody is left to read it.
                Err(_) => self.backlog.clear(),
            }
        }
    }

    /// A peer that has only stopped writing is not gone: Linux would block the guest's writes too.
    fn peer_is_gone(&self) -> bool {
        let mut socket = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut socket, Some(&Timespec::default())).is_ok()
            && socket[0].revents().contains(PollFlags::HUP)
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

//! What the session's threads share: the socket to the init, and how the session ended.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use protocol::{ToGuest, ToHost};
use sync::lock;

use super::Error;

pub struct Link {
    socket: UnixStream,
    sending: Mutex<()>,
    has_started: AtomicBool,
    result: Mutex<Option<Result<u8, Error>>>,
    stop_machine: Box<dyn Fn() + Send + Sync>,
}

impl Link {
    pub fn new(socket: UnixStream, stop_machine: Box<dyn Fn() + Send + Sync>) -> Self {
        let (sending, has_started, result) = Default::default();
        Self { socket, sending, has_started, result, stop_machine }
    }

    pub fn send(&self, message: &ToGuest) {
        let _whole_frames = lock(&self.sending);
        // This fails only once the machine has stopped, and the machine knows why.
        _ = protocol::send(&self.socket, message);
    }

    /// For one thread at a time.
    pub fn receive(&self) -> io::Result<ToHost> {
        protocol::receive(&self.socket)
    }

    /// Whether the init has been told to start the command, before which it takes no other message.
    pub fn has_started(&self) -> bool {
        self.has_started.load(Ordering::Acquire)
    }

    pub fn set_started(&self) {
        self.has_started.store(true, Ordering::Release);
    }

    /// Records how the session ended, unless that is known already.
    pub fn conclude(&self, result: Result<u8, Error>) {
        lock(&self.result).get_or_insert(result);
    }

    /// Concludes without waiting for the guest.
    pub fn abort(&self, result: Result<u8, Error>) {
        self.conclude(result);
        (self.stop_machine)();
    }

    pub fn take_result(&self) -> Option<Result<u8, Error>> {
        lock(&self.result).take()
    }

    /// Makes `receive` fail after the messages that have already arrived.
    pub fn hang_up(&self) {
        _ = self.socket.shutdown(Shutdown::Both);
    }
}

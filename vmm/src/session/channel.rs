//! What the session's threads share: the socket to the init, and how far the command has come.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use parking_lot::Mutex;
use protocol::{ToGuest, ToHost};

use super::CommandExit;
use crate::error::Error;
use crate::shutdown::{Cause, PowerdownRequest};

pub struct Channel {
    socket: UnixStream,
    sending: Mutex<()>,
    started: OnceLock<()>,
    pub ended: OnceLock<()>,
    pub synced: OnceLock<()>,
    result: Mutex<Option<Result<CommandExit, Error>>>,
    powerdown: PowerdownRequest,
}

impl Channel {
    pub fn new(socket: UnixStream, powerdown: PowerdownRequest) -> Self {
        let (sending, started, ended, synced, result) = Default::default();
        Self { socket, sending, started, ended, synced, result, powerdown }
    }

    pub fn send(&self, message: &ToGuest) {
        let _guard = self.sending.lock();
        // This fails only after the VM has stopped, which is reported elsewhere.
        _ = protocol::send(&self.socket, message);
    }

    /// Only one thread may call this at a time.
    pub fn receive(&self) -> io::Result<ToHost> {
        protocol::receive(&self.socket)
    }

    pub fn powerdown(&self) -> &PowerdownRequest {
        &self.powerdown
    }

    /// Whether the init has been told to start the command, before which it takes no other message.
    pub fn has_started(&self) -> bool {
        self.started.get().is_some()
    }

    pub fn await_start(&self) {
        self.started.wait();
    }

    pub fn start(&self) {
        _ = self.started.set(());
        self.send(&ToGuest::Start);
    }

    /// Records how the session ended, unless that is known already.
    pub fn set_result(&self, result: Result<CommandExit, Error>) {
        self.result.lock().get_or_insert(result);
    }

    /// Fails the run, but lets the command finish its files.
    pub fn fail(&self, error: Error) {
        self.set_result(Err(error));
        self.powerdown.request(Cause::Failure);
    }

    pub fn take_result(&self) -> Option<Result<CommandExit, Error>> {
        self.result.lock().take()
    }

    /// Makes `receive` fail after the messages that have already arrived.
    pub fn shutdown(&self) {
        _ = self.socket.shutdown(Shutdown::Both);
    }
}

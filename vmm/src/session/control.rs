//! Signals the command, and follows it to its end.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};

use libc::c_int;
use protocol::ToGuest;

use super::channel::Channel;
use super::{spawn, terminal};

/// The queue fills only if the guest has stopped reading. Further messages are then dropped.
const MAX_QUEUED: usize = 256;

/// Sends control messages to the init without blocking. They are dropped until the command has
/// started.
#[derive(Clone)]
pub struct Control {
    pub(super) channel: Arc<Channel>,
    messages: SyncSender<ToGuest>,
    /// Whether Ctrl-C reaches the guest as a key.
    pub is_raw: bool,
}

impl Control {
    pub(super) fn start(channel: Arc<Channel>, is_raw: bool) -> io::Result<Self> {
        let ((messages, queued), shared) = (mpsc::sync_channel(MAX_QUEUED), channel.clone());
        spawn("signals", move || queued.iter().for_each(|message| shared.send(&message)))?;
        Ok(Self { channel, messages, is_raw })
    }

    /// Whether the init has been told to start the command.
    pub fn has_started(&self) -> bool {
        self.channel.has_started()
    }

    /// Whether the command itself is gone.
    pub fn has_ended(&self) -> bool {
        self.channel.ended.get().is_some()
    }

    /// Whether all that it wrote to files is on the host.
    pub fn has_synced(&self) -> bool {
        self.channel.synced.get().is_some()
    }

    /// Passes on the terminal's size.
    pub fn resize(&self) {
        self.send(ToGuest::Resize(terminal::size()));
    }

    /// Sends SIGINT, as Ctrl-C does.
    pub fn interrupt(&self) {
        self.send(ToGuest::Interrupt);
    }

    /// Sends `signal` to the command's own process only.
    pub fn signal(&self, signal: c_int) {
        self.send(ToGuest::Signal(signal));
    }

    /// Sends SIGTERM to every process.
    pub fn terminate(&self) {
        self.send(ToGuest::Terminate);
    }

    /// Sends SIGKILL to every process.
    pub fn kill(&self) {
        self.send(ToGuest::Kill);
    }

    fn send(&self, message: ToGuest) {
        if self.has_started() {
            _ = self.messages.try_send(message);
        }
    }
}

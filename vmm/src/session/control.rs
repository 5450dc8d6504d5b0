//! Signals the command, and follows it to its end.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};

use libc::c_int;
use protocol::ToGuest;

use super::link::Link;
use super::{spawn, terminal};

/// More orders than this wait only for a guest that takes none.
const MAX_ORDERS: usize = 256;

/// Nothing here waits for the guest. Before the command has started, orders have no effect.
#[derive(Clone)]
pub struct Control {
    pub(super) link: Arc<Link>,
    orders: SyncSender<ToGuest>,
    /// Whether Ctrl-C reaches the guest as a key.
    pub is_raw: bool,
}

impl Control {
    pub(super) fn start(link: Arc<Link>, is_raw: bool) -> io::Result<Self> {
        let ((orders, queued), own) = (mpsc::sync_channel(MAX_ORDERS), link.clone());
        spawn("signals", move || queued.iter().for_each(|order| own.send(&order)))?;
        Ok(Self { link, orders, is_raw })
    }

    /// Whether the init has been told to start the command.
    pub fn has_started(&self) -> bool {
        self.link.has_started()
    }

    /// Whether the command itself is gone.
    pub fn has_ended(&self) -> bool {
        self.link.ended.get().is_some()
    }

    /// Whether all that it wrote to files is on the host.
    pub fn has_synced(&self) -> bool {
        self.link.synced.get().is_some()
    }

    /// Passes on the terminal's size.
    pub fn resize(&self) {
        self.order(ToGuest::Resize(terminal::size()));
    }

    /// As Ctrl-C does.
    pub fn interrupt(&self) {
        self.order(ToGuest::Interrupt);
    }

    /// To the command alone.
    pub fn signal(&self, signal: c_int) {
        self.order(ToGuest::Signal(signal));
    }

    /// Sends SIGTERM to every process.
    pub fn terminate(&self) {
        self.order(ToGuest::Terminate);
    }

    /// Sends SIGKILL to every process.
    pub fn kill(&self) {
        self.order(ToGuest::Kill);
    }

    fn order(&self, order: ToGuest) {
        if self.has_started() {
            _ = self.orders.try_send(order);
        }
    }
}

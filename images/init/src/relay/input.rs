//! Feeds the host's input to the command, and reports how much of it the command has read.
//!
//! The host consumes only that much from its own descriptor, so the rest remains for the next
//! reader.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use protocol::{MAX_CHUNK, ToGuest, ToHost};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::net::{Shutdown, shutdown};
use rustix::termios::{SpecialCodeIndex, tcgetattr};

use crate::port::{Port, Topic};

/// Linux has no event for a pipe becoming empty, so it is polled at an interval within these
/// bounds.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The input of one pipe or socket.
pub struct Input {
    port: &'static Port,
    number: RawFd,
    /// A duplicate of the command's end, for `FIONREAD`.
    command_end: OwnedFd,
    /// How many bytes of the current `Input` message have been written. `None` once reported.
    written: Mutex<Option<usize>>,
}

impl Input {
    pub fn start(
        port: &'static Port,
        number: RawFd,
        init_end: OwnedFd,
        command_end: &OwnedFd,
    ) -> io::Result<Arc<Self>> {
        ioctl_fionbio(&init_end, true)?;
        // One of these applies, to a pipe or to a socket. A larger buffer saves round trips.
        _ = rustix::pipe::fcntl_setpipe_size(&init_end, MAX_CHUNK);
        _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&init_end, 2 * MAX_CHUNK);
        let input = Arc::new(Self {
            port,
            number,
            command_end: command_end.try_clone()?,
            written: Mutex::default(),
        });
        let (feeder, messages) = (input.clone(), port.subscribe(Topic::Input(number)));
        thread::Builder::new().spawn(move || feeder.feed(&init_end, &messages))?;
        Ok(input)
    }

    /// Tells the host how much of the current `Input` message the command has read.
    pub fn report(&self) {
        let mut written = self.written.lock();
        if let Some(written) = written.take() {
            let taken = written.saturating_sub(self.unread()) as u32;
            _ = self.port.send(&ToHost::InputConsumed(self.number, taken));
        }
    }

    /// Delivers input until it ends, then shuts a socket down. A pipe is closed when the thread
    /// exits.
    fn feed(&self, init_end: &OwnedFd, messages: &Receiver<ToGuest>) {
        while let Ok(ToGuest::Input(_, bytes)) = messages.recv()
            && self.deliver(init_end, &bytes).is_ok()
        {
            self.report();
        }
        _ = shutdown(init_end, Shutdown::Write);
    }

    /// Writes `bytes`, and waits until the command has read them all.
    fn deliver(&self, init_end: &OwnedFd, bytes: &[u8]) -> Result<(), Errno> {
        let mut done = 0;
        loop {
            let mut written = self.written.lock();
            done += rustix::io::write(init_end, &bytes[done..])?;
            *written = Some(done);
            drop(written);
            let began = Instant::now();
            while self.unread() > 0 {
                thread::sleep((began.elapsed() / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
            }
            if done == bytes.len() {
                return Ok(());
            }
        }
    }

    fn unread(&self) -> usize {
        ioctl_fionread(&self.command_end).unwrap_or(0) as usize
    }
}

/// Writes stdin to the terminal. The host cannot unread keystrokes, so they count as read at once.
pub fn feed_terminal(port: &'static Port, mut master: &'static File) -> io::Result<()> {
    let messages = port.subscribe(Topic::Input(0));
    let feed = move || {
        while let Ok(ToGuest::Input(_, keys)) = messages.recv()
            && master.write_all(&keys).is_ok()
        {
            _ = port.send(&ToHost::InputConsumed(0, keys.len() as u32));
        }
        if let Ok(modes) = tcgetattr(master) {
            _ = master.write_all(&[modes.special_codes[SpecialCodeIndex::VEOF]]);
        }
    };
    thread::Builder::new().spawn(feed).map(drop)
}

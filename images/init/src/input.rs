//! Offers the host's input to the command, and reports how much of it the command has read.
//!
//! The host takes only that much from its own descriptor, so the rest is there for the next reader.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use protocol::{CHUNK, ToGuest, ToHost};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread};
use rustix::net::{Shutdown, shutdown};
use rustix::termios::{SpecialCodeIndex, tcgetattr};

use crate::port::{Port, Topic};

/// Linux tells nobody that a pipe has run empty. These bound the time between two looks.
const SHORTEST_WAIT: Duration = Duration::from_micros(100);
const LONGEST_WAIT: Duration = Duration::from_millis(250);

/// The input of one pipe or socket.
pub struct Input {
    port: &'static Port,
    number: RawFd,
    /// A copy of the command's end, which knows what is unread.
    theirs: OwnedFd,
    /// How much of the host's last `Input` has been written, until that is reported.
    written: Mutex<Option<usize>>,
}

impl Input {
    pub fn start(
        port: &'static Port,
        number: RawFd,
        ours: OwnedFd,
        theirs: &OwnedFd,
    ) -> io::Result<Arc<Self>> {
        ioctl_fionbio(&ours, true)?;
        // Whichever applies saves round trips.
        _ = rustix::pipe::fcntl_setpipe_size(&ours, CHUNK);
        _ = rustix::net::sockopt::set_socket_send_buffer_size_force(&ours, 2 * CHUNK);
        let input =
            Arc::new(Self { port, number, theirs: theirs.try_clone()?, written: Mutex::default() });
        let (own, messages) = (input.clone(), port.subscribe(Topic::Input(number)));
        thread::Builder::new().spawn(move || own.feed(&ours, &messages))?;
        Ok(input)
    }

    /// Tells the host what has been read of its last `Input`.
    pub fn report(&self) {
        let mut written = self.written.lock();
        if let Some(written) = written.take() {
            let taken = written.saturating_sub(self.unread()) as u32;
            _ = self.port.send(&ToHost::InputTaken(self.number, taken));
        }
    }

    /// A pipe ends as `ours` is dropped afterwards.
    fn feed(&self, ours: &OwnedFd, messages: &Receiver<ToGuest>) {
        while let Ok(ToGuest::Input(_, bytes)) = messages.recv()
            && self.deliver(ours, &bytes).is_ok()
        {
            self.report();
        }
        _ = shutdown(ours, Shutdown::Write);
    }

    /// Returns when the command has read them all.
    fn deliver(&self, ours: &OwnedFd, bytes: &[u8]) -> Result<(), Errno> {
        let mut done = 0;
        loop {
            let mut written = self.written.lock();
            done += rustix::io::write(ours, &bytes[done..])?;
            *written = Some(done);
            drop(written);
            let began = Instant::now();
            while self.unread() > 0 {
                thread::sleep((began.elapsed() / 4).clamp(SHORTEST_WAIT, LONGEST_WAIT));
            }
            if done == bytes.len() {
                return Ok(());
            }
        }
    }

    fn unread(&self) -> usize {
        ioctl_fionread(&self.theirs).unwrap_or(0) as usize
    }
}

/// Types stdin on the terminal. The host cannot put keys back, so they count as read at once.
pub fn type_on(port: &'static Port, mut master: &'static File) -> io::Result<()> {
    let messages = port.subscribe(Topic::Input(0));
    let feed = move || {
        while let Ok(ToGuest::Input(_, keys)) = messages.recv()
            && master.write_all(&keys).is_ok()
        {
            _ = port.send(&ToHost::InputTaken(0, keys.len() as u32));
        }
        if let Ok(modes) = tcgetattr(master) {
            _ = master.write_all(&[modes.special_codes[SpecialCodeIndex::VEOF]]);
        }
    };
    thread::Builder::new().spawn(feed).map(drop)
}

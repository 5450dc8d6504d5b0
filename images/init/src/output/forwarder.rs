//! Sends what the command writes to an inherited pipe or socket, no faster than the host takes it.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use protocol::{CHUNK, Stream, ToGuest, ToHost};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use crate::port::{Port, Topic};

pub struct Forwarder {
    /// The thread closes it when the host's reader has gone, which is how a pipe's writer learns that.
    source: Weak<Source>,
    thread: JoinHandle<()>,
}

struct Source {
    ours: OwnedFd,
    is_finishing: AtomicBool,
}

impl Forwarder {
    pub fn start(port: &'static Port, number: RawFd, ours: OwnedFd) -> io::Result<Self> {
        let own = Arc::new(Source { ours, is_finishing: false.into() });
        let (source, answers) = (Arc::downgrade(&own), port.subscribe(Topic::Output(number)));
        let thread = thread::Builder::new().spawn(move || own.forward(port, number, &answers))?;
        Ok(Self { source, thread })
    }

    /// Call this when no process is left. Returns when the host has written all.
    pub fn finish(self) {
        if let Some(source) = self.source.upgrade() {
            source.is_finishing.store(true, Ordering::SeqCst);
            // A socket does not end by itself, since its `Input` holds the command's end.
            _ = shutdown(&source.ours, Shutdown::Read);
        }
        self.thread.join().expect("a panic aborts");
    }
}

impl Source {
    fn forward(&self, port: &Port, number: RawFd, answers: &Receiver<ToGuest>) {
        let mut buffer = vec![0; CHUNK];
        while let Some(length) = self.read(&mut buffer) {
            _ = port.send(&ToHost::Output(Stream::Descriptor(number), buffer[..length].into()));
            if !matches!(answers.recv(), Ok(ToGuest::OutputTaken(_))) {
                _ = shutdown(&self.ours, Shutdown::Read);
                return;
            }
        }
        // The caller may go on using a socket that the command has not shut down.
        if !self.is_finishing.load(Ordering::SeqCst) {
            _ = port.send(&ToHost::OutputEnded(number));
        }
    }

    /// `None` at the end. A datagram may be empty.
    fn read(&self, buffer: &mut [u8]) -> Option<usize> {
        loop {
            let mut ours = [PollFd::new(&self.ours, PollFlags::IN | PollFlags::RDHUP)];
            _ = poll(&mut ours, None);
            let has_ended = ours[0].revents().intersects(PollFlags::HUP | PollFlags::RDHUP);
            match rustix::io::read(&self.ours, &mut *buffer) {
                Ok(0) | Err(Errno::AGAIN) if has_ended => return None,
                Ok(length) => return Some(length),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => return None,
            }
        }
    }
}

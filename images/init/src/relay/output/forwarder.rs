//! Forwards what the command writes to an inherited pipe or socket, no faster than the host writes
//! it out.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use protocol::{MAX_CHUNK, Stream, ToGuest, ToHost};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use crate::port::{Port, Topic};

pub struct Forwarder {
    /// Weak, so that the descriptor closes when the thread exits. That is how a pipe's writer
    /// learns that the host's reader is gone.
    source: Weak<Source>,
    thread: JoinHandle<()>,
}

struct Source {
    init_end: OwnedFd,
    is_finishing: AtomicBool,
}

impl Forwarder {
    pub fn start(port: &'static Port, number: RawFd, init_end: OwnedFd) -> io::Result<Self> {
        let shared = Arc::new(Source { init_end, is_finishing: false.into() });
        let (source, acks) = (Arc::downgrade(&shared), port.subscribe(Topic::Output(number)));
        let thread = thread::Builder::new().spawn(move || shared.forward(port, number, &acks))?;
        Ok(Self { source, thread })
    }

    /// Waits until the host has written everything. Call this when no process is left.
    pub fn finish(self) {
        if let Some(source) = self.source.upgrade() {
            source.is_finishing.store(true, Ordering::SeqCst);
            // A socket never reaches EOF by itself, since its `Input` holds the command's end open.
            _ = shutdown(&source.init_end, Shutdown::Read);
        }
        self.thread.join().expect("a panic aborts");
    }
}

impl Source {
    fn forward(&self, port: &Port, number: RawFd, acks: &Receiver<ToGuest>) {
        let mut buffer = vec![0; MAX_CHUNK];
        while let Some(length) = self.read(&mut buffer) {
            _ = port.send(&ToHost::Output(Stream::Descriptor(number), buffer[..length].into()));
            if !matches!(acks.recv(), Ok(ToGuest::OutputWritten(_))) {
                _ = shutdown(&self.init_end, Shutdown::Read);
                return;
            }
        }
        // Report EOF only if the command caused it: ptvmm's caller may keep using the socket.
        if !self.is_finishing.load(Ordering::SeqCst) {
            _ = port.send(&ToHost::OutputEnded(number));
        }
    }

    /// Returns `None` at EOF. A length of 0 is an empty datagram.
    fn read(&self, buffer: &mut [u8]) -> Option<usize> {
        loop {
            let mut init_end = [PollFd::new(&self.init_end, PollFlags::IN | PollFlags::RDHUP)];
            _ = poll(&mut init_end, None);
            let has_ended = init_end[0].revents().intersects(PollFlags::HUP | PollFlags::RDHUP);
            match rustix::io::read(&self.init_end, &mut *buffer) {
                Ok(0) | Err(Errno::AGAIN) if has_ended => return None,
                Ok(length) => return Some(length),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => return None,
            }
        }
    }
}

//! Frames on a stream socket, each after its length as four big-endian bytes.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use vm_memory::bitmap::BitmapSlice;

use super::filter::{Filter, Verdict};
use super::{MAX_FRAME, PLAIN_HEADER};
use crate::buffers::Buffers;

const LENGTH_SIZE: usize = 4;

pub struct Stream {
    socket: UnixStream,
    pub filter: Filter,
    has_warned: bool,
    /// What the socket has yet to take of one frame.
    unsent: Vec<u8>,
    /// What has been read lies in `inbox[start..end]`.
    inbox: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Stream {
    pub fn new(socket: UnixStream) -> Self {
        Self {
            socket,
            filter: Filter::default(),
            has_warned: false,
            unsent: Vec::new(),
            inbox: vec![0; 4 * MAX_FRAME].into(),
            start: 0,
            end: 0,
        }
    }

    /// Says whether another frame can be sent. If not, the socket is full, and an event will follow.
    pub fn flush(&mut self) -> bool {
        while !self.unsent.is_empty() {
            match send(&self.socket, &self.unsent, SendFlags::NOSIGNAL) {
                Ok(count) => _ = self.unsent.drain(..count),
                Err(Errno::AGAIN) => return false,
                Err(Errno::INTR) => {}
                Err(_) => self.unsent.clear(),
            }
        }
        true
    }

    /// Must be followed by a [`flush`](Self::flush).
    pub fn send<B: BitmapSlice>(&mut self, frame: &mut Buffers<B>) {
        frame.split_off_front(PLAIN_HEADER.len());
        self.unsent.extend((frame.len() as u32).to_be_bytes());
        self.unsent.resize(LENGTH_SIZE + frame.len(), 0);
        frame.read(&mut self.unsent[LENGTH_SIZE..]);
        let verdict = self.filter.judge(&self.unsent[LENGTH_SIZE..]);
        if verdict != Verdict::Pass {
            self.unsent.clear();
        }
        if let Verdict::LinkLocal(to) = verdict
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("the guest may not reach {to}; --net user,link-local=on would let it");
        }
    }

    /// Gives the bytes written, unless no frame waits. One that does not fit is lost.
    pub fn receive<B: BitmapSlice>(&mut self, room: &mut Buffers<B>) -> Option<usize> {
        loop {
            let waiting = &self.inbox[self.start..self.end];
            let frame = waiting
                .split_first_chunk::<LENGTH_SIZE>()
                .and_then(|(length, rest)| rest.get(..u32::from_be_bytes(*length) as usize));
            if let Some(frame) = frame {
                self.start += LENGTH_SIZE + frame.len();
                let fits = PLAIN_HEADER.len() + frame.len() <= room.len();
                return Some(if fits { room.write(&PLAIN_HEADER) + room.write(frame) } else { 0 });
            }
            self.inbox.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            self.end += self.socket.read(&mut self.inbox[self.end..]).ok().filter(|&it| it > 0)?;
        }
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

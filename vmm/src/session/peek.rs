//! Peeks at a pipe, a socket or a file, and consumes the bytes later.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, SeekFrom};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use rustix::pipe::{SpliceFlags, tee};

/// A descriptor that can be read without consuming its bytes.
pub struct Peekable {
    fd: Arc<OwnedFd>,
    kind: Kind,
}

enum Kind {
    /// With a second pipe for `tee` to copy into.
    Pipe(PipeReader, PipeWriter),
    Socket,
    File,
}

impl Peekable {
    /// `None` if `fd` is of another kind.
    pub fn new(fd: Arc<OwnedFd>) -> io::Result<Option<Self>> {
        let kind = match FileType::from_raw_mode(rustix::fs::fstat(&fd)?.st_mode) {
            FileType::Fifo => io::pipe().map(|(reader, writer)| Kind::Pipe(reader, writer))?,
            FileType::Socket => Kind::Socket,
            FileType::RegularFile if rustix::fs::tell(&fd).is_ok() => Kind::File,
            _ => return Ok(None),
        };
        Ok(Some(Self { fd, kind }))
    }

    /// Waits for bytes. `None` at the end, or if they cannot be read. A datagram may be empty.
    pub fn peek(&self, buffer: &mut [u8]) -> Option<usize> {
        let fd = self.fd.as_fd();
        loop {
            let mut polled = [PollFd::new(&fd, PollFlags::IN | PollFlags::RDHUP)];
            _ = poll(&mut polled, None);
            let has_ended = polled[0].revents().intersects(PollFlags::HUP | PollFlags::RDHUP);
            let peeked = match &self.kind {
                Kind::Pipe(reader, writer) => tee(fd, writer, buffer.len(), SpliceFlags::NONBLOCK)
                    .and_then(|count| rustix::io::read(reader, &mut buffer[..count])),
                Kind::Socket => {
                    recv(fd, &mut *buffer, RecvFlags::PEEK | RecvFlags::DONTWAIT).map(|it| it.0)
                }
                Kind::File => {
                    rustix::fs::tell(fd).and_then(|at| rustix::io::pread(fd, &mut *buffer, at))
                }
            };
            match peeked {
                Ok(0) if has_ended || !matches!(self.kind, Kind::Socket) => return None,
                Ok(count) => return Some(count),
                Err(Errno::AGAIN | Errno::INTR) if !has_ended => {}
                Err(_) => return None,
            }
        }
    }

    /// Discards `count` bytes. Never blocks, even if another reader has taken them.
    pub fn consume(&self, count: usize) {
        let fd = self.fd.as_fd();
        let has_any = || poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default()));
        match self.kind {
            Kind::File => _ = rustix::fs::seek(fd, SeekFrom::Current(count as i64)),
            Kind::Socket => _ = recv(fd, &mut vec![0; count], RecvFlags::DONTWAIT),
            Kind::Pipe(..) if has_any() == Ok(1) => _ = rustix::io::read(fd, &mut vec![0; count]),
            Kind::Pipe(..) => {}
        }
    }
}

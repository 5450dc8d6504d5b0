//! Writes the command's output to one of ptvmm's descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};

use protocol::{Stream, ToGuest};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::link::Link;
use super::{Error, host, spawn};

/// For an inherited pipe or socket. It has a thread, so that a slow reader holds up nothing else.
pub struct Writer(SyncSender<Option<Vec<u8>>>);

impl Writer {
    pub fn start(link: &Arc<Link>, number: RawFd, fd: Arc<OwnedFd>) -> io::Result<Self> {
        let ((sender, queued), link) = (mpsc::sync_channel::<Option<Vec<u8>>>(1), link.clone());
        spawn("descriptor", move || {
            for bytes in queued {
                let Some(bytes) = bytes else {
                    // A pipe ends as it is dropped.
                    _ = shutdown(&fd, Shutdown::Write);
                    return;
                };
                if !pass_on(&link, Stream::Descriptor(number), fd.as_fd(), &bytes) {
                    return;
                }
                link.send(&ToGuest::OutputWritten(number));
            }
        })?;
        Ok(Self(sender))
    }

    /// `None` is the end. The guest must have had its answer to the last.
    pub fn write(&self, bytes: Option<Vec<u8>>) -> Result<(), Error> {
        self.0.try_send(bytes).map_err(|_| Error::Protocol)
    }
}

/// Says whether the stream takes more. If not, the guest has been told.
pub fn pass_on(link: &Link, stream: Stream, fd: BorrowedFd, bytes: &[u8]) -> bool {
    match write_all(fd, bytes) {
        Ok(()) => return true,
        // The reader has gone, or the terminal has hung up.
        Err(Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED | Errno::NOTCONN) => {}
        Err(_) if stream == Stream::Terminal => {}
        // The command's own write has succeeded, so only we can report this.
        Err(error) => link.fail(host("write the command's output")(error.into())),
    }
    link.send(&ToGuest::OutputClosed(stream));
    false
}

/// Waits even if whoever shares the descriptor has made it non-blocking.
fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    loop {
        match rustix::io::write(fd, bytes) {
            Ok(count) if count == bytes.len() => return Ok(()),
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
    }
}

//! Writes the command's output to one of ptvmm's descriptors.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};

use protocol::{Stream, ToGuest};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::channel::Channel;
use super::spawn;
use crate::error::Error;

/// Writes to an inherited pipe or socket on its own thread, so that a slow reader blocks nothing
/// else.
pub struct Writer(SyncSender<Option<Vec<u8>>>);

impl Writer {
    pub fn start(channel: &Arc<Channel>, number: RawFd, fd: Arc<OwnedFd>) -> io::Result<Self> {
        let ((sender, queued), channel) =
            (mpsc::sync_channel::<Option<Vec<u8>>>(1), channel.clone());
        spawn("descriptor", move || {
            for bytes in queued {
                let Some(bytes) = bytes else {
                    // A socket needs the shutdown. A pipe is closed when `fd` is dropped.
                    _ = shutdown(&fd, Shutdown::Write);
                    return;
                };
                if !forward(&channel, Stream::Descriptor(number), fd.as_fd(), &bytes) {
                    return;
                }
                channel.send(&ToGuest::OutputWritten(number));
            }
        })?;
        Ok(Self(sender))
    }

    /// Queues a chunk, or end of file for `None`. The guest must wait for the previous chunk's
    /// acknowledgement.
    pub fn write(&self, bytes: Option<Vec<u8>>) -> Result<(), Error> {
        self.0.try_send(bytes).map_err(|_| Error::Protocol)
    }
}

/// Writes `bytes`, and returns whether the stream is still open. If not, it tells the guest.
pub fn forward(channel: &Channel, stream: Stream, fd: BorrowedFd, bytes: &[u8]) -> bool {
    match write_all(fd, bytes) {
        Ok(()) => return true,
        // The reader has gone, or the terminal has hung up.
        Err(Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED | Errno::NOTCONN) => {}
        Err(_) if stream == Stream::Terminal => {}
        // The command's own write has already succeeded, so ptvmm must report the error.
        Err(error) => channel.fail(Error::host("write the command's output")(error.into())),
    }
    channel.send(&ToGuest::OutputClosed(stream));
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

//! Sends the command its input, no faster than it reads.
//!
//! The guest gets a copy of what is next on a pipe, a socket or a file. Only what the command has
//! read is then taken from it, so the rest is there for whoever reads next.

use std::io::{self, IsTerminal};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};

use protocol::{MAX_CHUNK, ToGuest};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::stdin;

use super::keys::{CTRL_C, Keys};
use super::link::Link;
use super::source::Source;
use super::{spawn, terminal};
use crate::shutdown::{Cause, PowerdownRequest};

pub type Chunks = Box<dyn Iterator<Item = Vec<u8>> + Send>;

/// The input of one descriptor.
pub struct Reader {
    /// Absent where bytes cannot be put back.
    source: Option<Arc<Source>>,
    /// How many bytes the guest has yet to answer for.
    offered: Arc<AtomicUsize>,
    may_send: SyncSender<()>,
}

impl Reader {
    /// For a stdin that is no [`Source`], such as a terminal.
    pub fn start_on_stdin(link: &Arc<Link>, is_raw: bool) -> io::Result<Self> {
        // While the guest boots, Ctrl-C has no command to interrupt.
        let (booting, powerdown) = (link.clone(), link.powerdown().clone());
        let chunks =
            if is_raw { keys(move || !booting.has_started(), powerdown)? } else { bytes() };
        Self::sending(link, 0, chunks, None)
    }

    pub fn start(link: &Arc<Link>, number: RawFd, source: Source) -> io::Result<Self> {
        let source = Arc::new(source);
        let (own, mut buffer) = (source.clone(), vec![0; MAX_CHUNK]);
        let chunks =
            std::iter::from_fn(move || own.peek(&mut buffer).map(|it| buffer[..it].into()));
        Self::sending(link, number, Box::new(chunks), Some(source))
    }

    /// The command has read `count` bytes of what it was offered.
    pub fn take(&self, count: usize) {
        let offered = self.offered.swap(0, Ordering::SeqCst);
        // Taking nothing would drop a datagram, which is right only for an empty one.
        if count > 0 || offered == 0 {
            self.source.iter().for_each(|source| source.consume(count.min(offered)));
        }
        _ = self.may_send.try_send(());
    }

    fn sending(
        link: &Arc<Link>,
        number: RawFd,
        mut chunks: Chunks,
        source: Option<Arc<Source>>,
    ) -> io::Result<Self> {
        let ((may_send, permits), offered) = (mpsc::sync_channel(1), Arc::<AtomicUsize>::default());
        let (link, own) = (link.clone(), offered.clone());
        spawn("input", move || {
            link.await_start();
            for () in std::iter::once(()).chain(permits) {
                let Some(chunk) = chunks.next() else {
                    return link.send(&ToGuest::InputEnded(number));
                };
                own.store(chunk.len(), Ordering::SeqCst);
                link.send(&ToGuest::Input(number, chunk));
            }
        })?;
        Ok(Self { source, offered, may_send })
    }
}

/// Stdin as it is, read only when asked for.
pub fn bytes() -> Chunks {
    // Reading the terminal would stop a background job, whether or not the guest wants input.
    let may_read = || !stdin().is_terminal() || terminal::is_foreground();
    Box::new(std::iter::from_fn(move || may_read().then(read_chunk).flatten()))
}

/// What is typed on a raw terminal. It has a reader of its own, so that Ctrl-A x stops the
/// guest even when that takes nothing.
pub fn keys(
    ctrl_c_quits: impl Fn() -> bool + Send + 'static,
    powerdown: PowerdownRequest,
) -> io::Result<Chunks> {
    let (typed, queued) = mpsc::channel();
    spawn("keys", move || {
        let mut keys = Keys::default();
        while let Some(chunk) = read_chunk() {
            match keys.filter(&chunk) {
                Ok(chunk) if !(chunk.contains(&CTRL_C) && ctrl_c_quits()) => _ = typed.send(chunk),
                _ => powerdown.request(Cause::Keys),
            }
        }
        // A raw terminal has no end of file, unless it is gone.
        powerdown.request(Cause::Signal(libc::SIGHUP));
    })?;
    Ok(Box::new(queued.into_iter()))
}

/// `None` at the end of stdin, or if it cannot be read.
fn read_chunk() -> Option<Vec<u8>> {
    let mut bytes = [0; 32 * 1024];
    loop {
        match rustix::io::read(stdin(), &mut bytes) {
            Ok(count @ 1..) => return Some(bytes[..count].to_vec()),
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None),
            Err(Errno::INTR) => {}
            Ok(0) | Err(_) => return None,
        }
    }
}

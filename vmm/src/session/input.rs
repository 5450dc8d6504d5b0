//! Sends stdin to the guest, no faster than the command takes it.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};

use protocol::{CHUNK, INPUT_WINDOW, ToGuest};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::stdin;

use super::keys::{CTRL_C, Keys};
use super::link::Link;
use super::{spawn, terminal};

/// The status after Ctrl-A x: that of a command ended by Ctrl-C.
const QUIT_STATUS: u8 = 130;

pub type Chunks = Box<dyn Iterator<Item = Vec<u8>> + Send>;

/// Permits to send one `Input` each. However many a guest grants, only a window's worth are kept.
pub struct Window(SyncSender<()>);

impl Window {
    pub fn open(&self) {
        (0..INPUT_WINDOW).for_each(|_| self.release());
    }

    pub fn release(&self) {
        _ = self.0.try_send(());
    }
}

/// Nothing is sent until the window opens.
pub fn start(link: Arc<Link>, is_raw: bool) -> io::Result<Window> {
    let (window, permits) = mpsc::sync_channel(INPUT_WINDOW);
    let (booting, quitting) = (link.clone(), link.clone());
    let mut chunks = if is_raw {
        // While the guest boots, Ctrl-C has no command to interrupt.
        keys(move || !booting.has_started(), move |status| quitting.abort(Ok(status)))?
    } else {
        bytes()
    };
    spawn("stdin", move || {
        for () in permits {
            match chunks.next() {
                Some(chunk) => link.send(&ToGuest::Input(chunk)),
                None => return link.send(&ToGuest::InputEnded),
            }
        }
    })?;
    Ok(Window(window))
}

/// Stdin as it is, read only when asked for.
pub fn bytes() -> Chunks {
    // Reading the terminal would stop a background job, whether or not the guest wants input.
    let may_read = || !stdin().is_terminal() || terminal::is_foreground();
    Box::new(std::iter::from_fn(move || may_read().then(read_chunk).flatten()))
}

/// What is typed on a raw terminal. It has a reader of its own, so that Ctrl-A x leads to `quit`
/// even when the guest takes nothing.
pub fn keys(
    ctrl_c_quits: impl Fn() -> bool + Send + 'static,
    quit: impl FnOnce(u8) + Send + 'static,
) -> io::Result<Chunks> {
    let (typed, queued) = mpsc::channel();
    spawn("keys", move || {
        let mut keys = Keys::default();
        // A raw terminal has no end of file, unless it is gone.
        while let Some(Ok(chunk)) = read_chunk().map(|chunk| keys.filter(&chunk))
            && !(chunk.contains(&CTRL_C) && ctrl_c_quits())
        {
            _ = typed.send(chunk);
        }
        quit(QUIT_STATUS);
    })?;
    Ok(Box::new(queued.into_iter()))
}

/// `None` at the end of stdin, or if it cannot be read.
fn read_chunk() -> Option<Vec<u8>> {
    let mut bytes = vec![0; CHUNK];
    loop {
        match rustix::io::read(stdin(), &mut bytes) {
            Ok(count @ 1..) => return Some(bytes[..count].to_vec()),
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], None),
            Err(Errno::INTR) => {}
            Ok(0) | Err(_) => return None,
        }
    }
}

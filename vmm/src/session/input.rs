//! Sends stdin to the guest, no faster than the command takes it.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};

use protocol::{CHUNK, INPUT_WINDOW, ToGuest};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::stdin;

use super::keys::{CTRL_C, Keys, Quit};
use super::link::Link;
use super::{spawn, terminal};

/// The status after Ctrl-A x: that of a command ended by Ctrl-C.
const QUIT_STATUS: u8 = 130;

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
    if is_raw {
        // Keys have a reader of their own, so that Ctrl-A x works when the guest takes nothing.
        let (typed, queued) = mpsc::channel();
        let keys_link = link.clone();
        spawn("keys", move || read_keys(&keys_link, &typed))?;
        spawn("stdin", move || {
            for ((), bytes) in permits.iter().zip(queued) {
                link.send(&ToGuest::Input(bytes));
            }
        })?;
    } else {
        spawn("stdin", move || send_stdin(&link, &permits))?;
    }
    Ok(Window(window))
}

fn send_stdin(link: &Link, permits: &Receiver<()>) {
    for () in permits {
        // Reading the terminal would stop a background job, whether or not the command wants input.
        let may_read = !stdin().is_terminal() || terminal::is_foreground();
        match may_read.then(read_chunk).flatten() {
            Some(bytes) => link.send(&ToGuest::Input(bytes)),
            None => return link.send(&ToGuest::InputEnded),
        }
    }
}

fn read_keys(link: &Link, typed: &Sender<Vec<u8>>) {
    let mut keys = Keys::default();
    while let Some(bytes) = read_chunk() {
        match keys.filter(&bytes) {
            // While the guest boots, there is no command to interrupt.
            Ok(bytes) if link.has_started() || !bytes.contains(&CTRL_C) => _ = typed.send(bytes),
            Ok(_) | Err(Quit) => break,
        }
    }
    // A raw terminal has no end of file, unless it is gone.
    link.abort(Ok(QUIT_STATUS));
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

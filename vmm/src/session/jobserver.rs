//! Passes the jobserver tokens of an outer make to the guest, and returns them all in the end.
//!
//! GNU make's manual describes the protocol, under "POSIX Jobserver Interaction".

use std::env;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::RawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use protocol::{TOKEN_HOLD_TIME, ToGuest};
use rustix::event::{PollFd, PollFlags, poll};

use super::channel::Channel;
use super::spawn;

/// How long to wait before the next offer, once the guest has returned a token.
const BACKOFF: Duration = Duration::from_millis(100);

pub struct Jobserver {
    pipe: File,
    /// `None` once the guest has stopped.
    held: Mutex<Option<GuestTokens>>,
}

#[derive(Default)]
struct GuestTokens {
    tokens: Vec<u8>,
    has_returned_any: bool,
}

/// The last value of `--jobserver-auth`, or of its older name. Cargo passes its own to build scripts.
fn address() -> Option<String> {
    ["MAKEFLAGS", "CARGO_MAKEFLAGS"].into_iter().filter_map(env::var_os).find_map(|flags| {
        let flags = flags.to_string_lossy();
        let value = |word: &str| {
            let (name, value) = word.split_once('=')?;
            matches!(name, "--jobserver-auth" | "--jobserver-fds").then(|| value.to_owned())
        };
        flags.split(' ').filter_map(value).next_back()
    })
}

/// Whether this is an end of the jobserver's pipe. make names the numbers even to a command that it
/// does not give them to.
pub fn has_descriptor(number: RawFd) -> bool {
    let Some(address) = address() else { return false };
    let Some((reader, writer)) = address.split_once(',') else { return false };
    let pipe = |end: &str| std::fs::read_link(format!("/proc/self/fd/{end}")).ok();
    [reader, writer].contains(&number.to_string().as_str()) && pipe(reader) == pipe(writer)
}

/// Since make 4.4, the pipe has a name instead.
pub fn fifo() -> Option<PathBuf> {
    let path = PathBuf::from(address()?.strip_prefix("fifo:")?);
    path.metadata().ok()?.file_type().is_fifo().then_some(path)
}

/// Reopens the pipe, so that O_NONBLOCK does not affect other processes.
pub fn open(pipe: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(pipe)
}

impl Jobserver {
    pub fn start(channel: &Arc<Channel>, pipe: File) -> io::Result<Arc<Self>> {
        let jobserver = Arc::new(Self { pipe, held: Mutex::new(Some(GuestTokens::default())) });
        let (shared, channel) = (jobserver.clone(), channel.clone());
        spawn("jobserver", move || _ = shared.offer_tokens(&channel))?;
        Ok(jobserver)
    }

    /// Returns tokens to make, but never more than the guest holds.
    pub fn release(&self, tokens: &[u8]) {
        let Some(held) = &mut *self.held.lock() else { return };
        held.has_returned_any = true;
        for token in tokens.iter().take(held.tokens.len()) {
            let index = held.tokens.iter().position(|it| it == token).unwrap_or(0);
            _ = (&self.pipe).write(&[held.tokens.swap_remove(index)]);
        }
    }

    /// Returns every token, however the guest has ended.
    pub fn close(&self) {
        _ = self.held.lock().take().map(|held| (&self.pipe).write_all(&held.tokens));
    }

    fn offer_tokens(&self, channel: &Channel) -> Option<()> {
        channel.await_start();
        loop {
            _ = poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], None);
            let Some(token) = self.acquire(self.held.lock().as_mut()?) else { continue };
            channel.send(&ToGuest::Token(token));
            thread::sleep(3 * TOKEN_HOLD_TIME);
            let guest_has_enough = std::mem::take(&mut self.held.lock().as_mut()?.has_returned_any);
            if guest_has_enough {
                thread::sleep(BACKOFF);
            }
        }
    }

    fn acquire(&self, held: &mut GuestTokens) -> Option<u8> {
        let mut token = [0];
        (&self.pipe).read_exact(&mut token).ok()?;
        held.tokens.extend(token);
        Some(token[0])
    }
}

//! Lends the tokens of an outer make to the guest, and sees to it that they all come back.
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

use super::link::Link;
use super::spawn;

/// How long the guest goes without an offer once a token has come back.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Jobserver {
    pipe: File,
    /// `None` once the guest has stopped.
    loans: Mutex<Option<Loans>>,
}

#[derive(Default)]
struct Loans {
    tokens: Vec<u8>,
    has_any_come_back: bool,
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

/// Opens the pipe anew, so that only we find it non-blocking.
pub fn open(pipe: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(pipe)
}

impl Jobserver {
    pub fn start(link: &Arc<Link>, pipe: File) -> io::Result<Arc<Self>> {
        let jobserver = Arc::new(Self { pipe, loans: Mutex::new(Some(Loans::default())) });
        let (own, link) = (jobserver.clone(), link.clone());
        spawn("jobserver", move || _ = own.lend(&link))?;
        Ok(jobserver)
    }

    /// Takes back as many as the guest has on loan, whatever it claims.
    pub fn take_back(&self, tokens: &[u8]) {
        let Some(loans) = &mut *self.loans.lock() else { return };
        loans.has_any_come_back = true;
        for token in tokens.iter().take(loans.tokens.len()) {
            let index = loans.tokens.iter().position(|it| it == token).unwrap_or(0);
            _ = (&self.pipe).write(&[loans.tokens.swap_remove(index)]);
        }
    }

    /// Returns every token, however the guest has ended.
    pub fn close(&self) {
        _ = self.loans.lock().take().map(|loans| (&self.pipe).write_all(&loans.tokens));
    }

    fn lend(&self, link: &Link) -> Option<()> {
        link.await_start();
        loop {
            _ = poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], None);
            let Some(token) = self.borrow(self.loans.lock().as_mut()?) else { continue };
            link.send(&ToGuest::Token(token));
            thread::sleep(3 * TOKEN_HOLD_TIME);
            let is_sated = std::mem::take(&mut self.loans.lock().as_mut()?.has_any_come_back);
            if is_sated {
                thread::sleep(PAUSE);
            }
        }
    }

    fn borrow(&self, loans: &mut Loans) -> Option<u8> {
        let mut token = [0];
        (&self.pipe).read_exact(&mut token).ok()?;
        loans.tokens.extend(token);
        Some(token[0])
    }
}

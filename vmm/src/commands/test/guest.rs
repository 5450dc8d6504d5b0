//! One `ptvmm run` with the suite in it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use suite::Message;

use crate::text;

/// Bounds on what a guest can make us keep.
const MAX_LINE: u64 = 16 << 10;
const MAX_LOG: u64 = 16 << 20;

const STOP_LIMIT: Duration = Duration::from_secs(30);

/// Why there is no message.
pub enum Silence {
    Late,
    /// ptvmm has ended, with this status.
    Ended(Option<i32>),
}

pub struct Guest {
    child: Child,
    messages: Receiver<Message>,
    /// ptvmm's stderr, with the kernel's log, and how much of it has been looked at.
    log: File,
    seen: u64,
}

impl Guest {
    pub fn start(command: &mut Command) -> io::Result<Self> {
        let log = tempfile::tempfile()?;
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log.try_clone()?)
            .spawn()?;
        let mut output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (sender, messages) = mpsc::sync_channel(64);
        let guest = Self { child, messages, log, seen: 0 };
        thread::Builder::new().name("suite".into()).spawn(move || {
            let mut line = Vec::new();
            while let Ok(1..) = output.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
                let message =
                    Message::parse(&text::printable(std::mem::take(&mut line).trim_ascii_end()));
                if message.is_some_and(|message| sender.send(message).is_err()) {
                    break;
                }
            }
        })?;
        Ok(guest)
    }

    /// If the guest is gone, the next [`receive`](Self::receive) says so.
    pub fn ask(&mut self, name: &str) {
        _ = self.child.stdin.as_ref().map(|mut stdin| writeln!(stdin, "{name}"));
    }

    pub fn receive(&mut self, deadline: Instant) -> Result<Message, Silence> {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(Silence::Late)?;
        self.messages.recv_timeout(left).map_err(|error| match error {
            RecvTimeoutError::Timeout => Silence::Late,
            RecvTimeoutError::Disconnected => {
                Silence::Ended(self.child.wait().ok().and_then(|it| it.code()))
            }
        })
    }

    /// Lets ptvmm complete its outputs.
    pub fn stop(mut self) {
        if let Ok(None) = self.child.try_wait() {
            _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
            crate::wait::wait_until(STOP_LIMIT, || !matches!(self.child.try_wait(), Ok(None)));
        }
    }

    /// What has been logged since the last call, up to a bound in all. That is all that came before the last message.
    pub fn news(&mut self) -> String {
        let news = self.log_from(self.seen);
        self.seen += news.len() as u64;
        String::from_utf8_lossy(&news).into()
    }

    pub fn whole_log(&self) -> Vec<u8> {
        self.log_from(0)
    }

    fn log_from(&self, offset: u64) -> Vec<u8> {
        let size = self.log.metadata().map_or(0, |it| it.len()).min(MAX_LOG);
        let mut bytes = vec![0; size.saturating_sub(offset) as usize];
        _ = self.log.read_exact_at(&mut bytes, offset);
        bytes
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

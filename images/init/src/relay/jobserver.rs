//! The guest's side of make's jobserver.
//!
//! There is no way to tell that a process is waiting on a pipe. So the host periodically sends a
//! token, and any token that stays in the pipe for [`TOKEN_HOLD_TIME`] goes back to it, whether it was
//! never taken or has been released.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::thread;

use protocol::{TOKEN_HOLD_TIME, ToGuest, ToHost};
use rustix::event::{PollFd, PollFlags, poll};

use crate::port::{Port, Topic};

/// Creates a jobserver pipe, and returns its read and write ends.
pub fn serve_pipe(port: &'static Port) -> io::Result<[OwnedFd; 2]> {
    let (reader, writer) = io::pipe()?;
    serve_fifo(port, format!("/proc/self/fd/{}", reader.as_raw_fd()).as_ref())?;
    Ok([reader.into(), writer.into()])
}

/// Relays tokens through a FIFO. A FIFO on a share has the host's path, but connects only the
/// guest's processes.
pub fn serve_fifo(port: &'static Port, path: &Path) -> io::Result<()> {
    let pipe = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !pipe.metadata()?.file_type().is_fifo() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let (mut pipe, messages) = (&*Box::leak(Box::new(pipe)), port.subscribe(Topic::Tokens));
    thread::Builder::new().spawn(move || {
        while let Ok(ToGuest::Token(token)) = messages.recv() {
            _ = pipe.write(&[token]);
        }
    })?;
    thread::Builder::new().spawn(move || {
        let mut tokens = [0; 4096];
        loop {
            _ = poll(&mut [PollFd::new(&pipe, PollFlags::IN)], None);
            thread::sleep(TOKEN_HOLD_TIME);
            if let Ok(count) = pipe.read(&mut tokens) {
                _ = port.send(&ToHost::Tokens(tokens[..count].into()));
            }
        }
    })?;
    Ok(())
}

//! The system calls for which rustix has no safe form.

#![allow(unsafe_code, reason = "locks on ranges, and the result of `close`")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};

use rustix::io::{Errno, Result};

use super::ranges::{Kind, Span};

/// Takes or gives up an open file description's lock, without waiting.
pub fn set_lock(file: impl AsFd, kind: Option<Kind>, span: Span) -> Result<()> {
    lock_command(file, libc::F_OFD_SETLK, kind, span).map(drop)
}

/// Another's lock that stands in the way.
pub fn find_lock(file: impl AsFd, kind: Kind, span: Span) -> Result<Option<(Kind, Span)>> {
    let found = lock_command(file, libc::F_OFD_GETLK, Some(kind), span)?;
    let last = if found.l_len == 0 { i64::MAX } else { found.l_start + (found.l_len - 1) };
    let span = Span::new(found.l_start as u64, last as u64)?;
    Ok(Kind::from_raw(found.l_type as u32)?.map(|kind| (kind, span)))
}

fn lock_command(
    file: impl AsFd,
    command: i32,
    kind: Option<Kind>,
    span: Span,
) -> Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: Kind::to_raw(kind) as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: span.start as i64,
        l_len: if span.end == Span::WHOLE.end { 0 } else { (span.end - span.start) as i64 },
        l_pid: 0,
    };
    // SAFETY: both commands read and write one `flock`, and no other memory.
    check(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) })?;
    Ok(lock)
}

pub fn close(file: OwnedFd) -> Result<()> {
    // SAFETY: the descriptor was ours, and is not used again.
    check(unsafe { libc::close(file.into_raw_fd()) })
}

fn check(result: i32) -> Result<()> {
    match result {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(()),
    }
}

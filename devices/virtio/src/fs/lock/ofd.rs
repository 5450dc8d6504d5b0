//! Open file description locks on the host, for which rustix has no wrapper.

#![allow(unsafe_code, reason = "`fcntl` with F_OFD_SETLK and F_OFD_GETLK")]

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Result;

use super::ranges::{ByteRange, LockType};
use crate::error::last_errno;

#[repr(i32)]
enum Command {
    Set = libc::F_OFD_SETLK,
    Get = libc::F_OFD_GETLK,
}

/// Takes a lock, or releases it if `kind` is `None`. It never blocks.
pub fn set_lock(file: impl AsFd, kind: Option<LockType>, range: ByteRange) -> Result<()> {
    fcntl_lock(file, Command::Set, kind, range).map(drop)
}

/// Finds a conflicting lock of another open file description or process.
pub fn find_lock(
    file: impl AsFd,
    kind: LockType,
    range: ByteRange,
) -> Result<Option<(LockType, ByteRange)>> {
    let found = fcntl_lock(file, Command::Get, Some(kind), range)?;
    let last = if found.l_len == 0 { i64::MAX } else { found.l_start + (found.l_len - 1) };
    let range = ByteRange::new(found.l_start as u64, last as u64)?;
    Ok(LockType::from_raw(found.l_type as u32)?.map(|kind| (kind, range)))
}

fn fcntl_lock(
    file: impl AsFd,
    command: Command,
    kind: Option<LockType>,
    range: ByteRange,
) -> Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: LockType::to_raw(kind) as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start as i64,
        l_len: if range.end == ByteRange::WHOLE.end { 0 } else { (range.end - range.start) as i64 },
        l_pid: 0,
    };
    // SAFETY: both commands read and write one `flock`, and no other memory.
    match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command as i32, &raw mut lock) } {
        -1 => Err(last_errno()),
        _ => Ok(lock),
    }
}

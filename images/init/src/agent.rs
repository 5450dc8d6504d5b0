//! The guest's side of [the virtio-fs agent](fuse::agent): one thread per share, which flushes and
//! invalidates the guest's caches when the host asks.
#![allow(unsafe_code, reason = "no safe wrapper has the ioctl, or opens a file by its handle")]

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::thread;

use fuse::agent::{Message, NEXT_TASK, answer, task};
use rustix::fs::{Timespec, Timestamps, UTIME_OMIT};

/// Linux's `struct file_handle`, with the payload that FUSE uses.
#[repr(C)]
struct FileHandle {
    len: u32,
    kind: i32,
    nodeid: [u32; 2],
    generation: u32,
}

/// The type of FUSE's file handles: a 64-bit node ID and a generation.
const FILEID_INO64_GEN: i32 = 0x81;

/// Starts the threads. `shares` are the root directories of writable mounts of the shares.
pub fn start(shares: &'static [File]) {
    for share in shares {
        thread::spawn(move || {
            let mut message = Message::default();
            while next_task(share, &mut message).is_ok() {
                let is_yes = run_task(&message, share, shares).unwrap_or(false);
                message.kind = if is_yes { answer::YES } else { answer::NO };
            }
        });
    }
}

/// Tells the host that all data has been written back.
pub fn report_finished(share: &File) {
    // If this fails, the host merely warns about files that are still open.
    _ = next_task(share, &mut Message { kind: answer::FINISHED, ..Message::default() });
}

fn run_task(message: &Message, share: &File, shares: &[File]) -> io::Result<bool> {
    match message.kind {
        // A lock may protect files on any share, so sync them all. The host records write errors.
        task::SYNC => shares.iter().for_each(|share| _ = rustix::fs::syncfs(share)),
        task::CHECK_SIGNAL => return has_signal(message.pid),
        kind => {
            // The host answers these calls without changing its file. Opening invalidates the page
            // cache.
            let access = if kind == task::SET_SIZE { libc::O_WRONLY } else { libc::O_RDONLY };
            let file = open_by_nodeid(share, message.nodeid, access)?;
            if kind == task::SET_SIZE {
                file.set_len(message.size)?;
            }
            if kind != task::DROP_PAGES {
                let times = Timestamps {
                    last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
                    last_modification: Timespec {
                        tv_sec: message.seconds,
                        tv_nsec: message.nanoseconds,
                    },
                };
                rustix::fs::futimens(&file, &times)?;
            }
        }
    }
    Ok(true)
}

/// A thread waits for a FUSE reply in state S until it gets a signal, and in state D after that.
fn has_signal(pid: u32) -> io::Result<bool> {
    let status = fs::read(format!("/proc/{pid}/task/{pid}/stat"))?;
    Ok(status.rsplit(|&byte| byte == b')').next().is_some_and(|rest| rest.starts_with(b" D")))
}

fn next_task(share: &File, message: &mut Message) -> io::Result<()> {
    // SAFETY: the ioctl's number encodes the size of `Message`, and FUSE accesses only that many
    // bytes.
    match unsafe { libc::ioctl(share.as_raw_fd(), NEXT_TASK.into(), &raw mut *message) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

fn open_by_nodeid(share: &File, nodeid: u64, access: i32) -> io::Result<File> {
    let nodeid = [(nodeid >> 32) as u32, nodeid as u32];
    let handle = FileHandle { len: 12, kind: FILEID_INO64_GEN, nodeid, generation: 0 };
    let flags = access | libc::O_CLOEXEC;
    // SAFETY: the call only reads `handle`, whose `len` matches its payload. It returns a new
    // descriptor that nothing else owns.
    unsafe {
        match libc::syscall(
            libc::SYS_open_by_handle_at,
            share.as_raw_fd(),
            &raw const handle,
            flags,
        ) {
            -1 => Err(io::Error::last_os_error()),
            file => Ok(File::from_raw_fd(file as i32)),
        }
    }
}

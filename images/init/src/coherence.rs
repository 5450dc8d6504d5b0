//! The guest's end of [the agent](fuse::agent): a thread for each share, which does to the guest's
//! caches what the host asks.
#![allow(unsafe_code, reason = "no safe wrapper has the ioctl, or opens a file by its handle")]

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::thread;

use fuse::agent::{Message, NEXT_TASK, answer, task};
use rustix::fs::{Timespec, Timestamps, UTIME_OMIT};

/// Linux's `struct file_handle`, with what FUSE puts in it.
#[repr(C)]
struct FileHandle {
    len: u32,
    kind: i32,
    node: [u32; 2],
    generation: u32,
}

/// `FILEID_INO64_GEN`.
const FUSE_HANDLE: i32 = 0x81;

/// `shares` are their roots, on mounts that are writable.
pub fn start(shares: &'static [File]) {
    for share in shares {
        thread::spawn(move || {
            let mut message = Message::default();
            while exchange(share, &mut message).is_ok() {
                let is_yes = carry_out(&message, share, shares).unwrap_or(false);
                message.kind = if is_yes { answer::YES } else { answer::NO };
            }
        });
    }
}

/// Tells the host that no data is left in the guest.
pub fn report_finished(share: &File) {
    // The host would only warn of the files that are open.
    _ = exchange(share, &mut Message { kind: answer::FINISHED, ..Message::default() });
}

fn carry_out(message: &Message, share: &File, shares: &[File]) -> io::Result<bool> {
    match message.kind {
        // The lock may guard files on any share. The host notes a write that fails.
        task::SYNC => shares.iter().for_each(|share| _ = rustix::fs::syncfs(share)),
        task::CHECK_SIGNAL => return has_signal(message.thread),
        kind => {
            // The host answers these calls without changing its file. The open drops the pages.
            let access = if kind == task::SET_SIZE { libc::O_WRONLY } else { libc::O_RDONLY };
            let file = open_node(share, message.node, access)?;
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

/// FUSE waits for an answer in state S until a signal comes, and from then on in state D.
fn has_signal(thread: u32) -> io::Result<bool> {
    let status = fs::read(format!("/proc/{thread}/task/{thread}/stat"))?;
    Ok(status.rsplit(|&byte| byte == b')').next().is_some_and(|rest| rest.starts_with(b" D")))
}

fn exchange(share: &File, message: &mut Message) -> io::Result<()> {
    // SAFETY: the call reads and writes as many bytes as its number says, which is one `Message`.
    match unsafe { libc::ioctl(share.as_raw_fd(), NEXT_TASK.into(), &raw mut *message) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

fn open_node(share: &File, node: u64, access: i32) -> io::Result<File> {
    let node = [(node >> 32) as u32, node as u32];
    let handle = FileHandle { len: 12, kind: FUSE_HANDLE, node, generation: 0 };
    let flags = access | libc::O_CLOEXEC;
    // SAFETY: the call reads the handle, whose length is right, and gives a descriptor that is ours alone.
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

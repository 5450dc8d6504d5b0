//! ptvmm's extension to FUSE: an ioctl on a share's root with which the guest's init polls for
//! tasks.
//!
//! A virtio-fs server cannot send cache invalidations, and gets no FUSE_INTERRUPT. Locks shared
//! with the host need both. So a thread of the init, the *agent*, flushes and invalidates the
//! guest's caches and checks for signals on the server's behalf, with ordinary system calls.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `_IOWR('p', 1, Message)`. Passes in the result of the last task, and blocks until the next one.
pub const NEXT_TASK: u32 = 3 << 30 | (size_of::<Message>() as u32) << 16 | (b'p' as u32) << 8 | 1;

/// The values of [`Message::kind`] that the host sends.
pub mod task {
    /// Write back all dirty pages.
    pub const SYNC: u32 = 1;
    /// Invalidate the file's page cache.
    pub const DROP_PAGES: u32 = 2;
    /// Invalidate its page cache, and set its cached mtime.
    pub const SET_TIME: u32 = 3;
    /// Invalidate its page cache, and set its cached mtime and size.
    pub const SET_SIZE: u32 = 4;
    /// Report whether the thread `pid`, which waits for a lock, has a signal pending.
    pub const CHECK_SIGNAL: u32 = 5;
}

/// The values of [`Message::kind`] that the guest sends.
pub mod answer {
    /// The task failed, or no signal is pending.
    pub const NO: u32 = 0;
    /// The task succeeded, or a signal is pending.
    pub const YES: u32 = 1;
    /// The command has exited and all data is written back. With this the ioctl returns at once.
    pub const FINISHED: u32 = 2;
}

/// The ioctl's argument: an answer on the way in, and a task on the way out.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    pub kind: u32,
    pub pid: u32,
    pub nodeid: u64,
    pub size: u64,
    /// The mtime, with `nanoseconds`.
    pub seconds: i64,
    pub nanoseconds: i64,
}

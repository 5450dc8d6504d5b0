//! ptvmm's own addition: an ioctl on a share's root, with which the guest's init asks for work.
//!
//! virtio-fs lets a server neither reach into the guest's caches nor hear of a signal. Locks need
//! both, so a thread of the init, the agent, does that for it with ordinary system calls.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `_IOWR('p', 1, Message)`. It takes an answer, and waits for the next task.
pub const NEXT_TASK: u32 = 3 << 30 | (size_of::<Message>() as u32) << 16 | (b'p' as u32) << 8 | 1;

/// The values of [`Message::kind`] that the host sends.
pub mod task {
    /// Write back all dirty pages.
    pub const SYNC: u32 = 1;
    /// Drop the node's pages.
    pub const DROP_PAGES: u32 = 2;
    /// Likewise, and take over its time.
    pub const SET_TIME: u32 = 3;
    /// Likewise, and its size.
    pub const SET_SIZE: u32 = 4;
    /// Has a signal come for the thread?
    pub const CHECK_SIGNAL: u32 = 5;
}

/// The values of [`Message::kind`] that the guest sends.
pub mod answer {
    /// The task has failed, or no signal has come.
    pub const NO: u32 = 0;
    pub const YES: u32 = 1;
    /// Not an answer: the command has ended and all is written back. This call does not wait.
    pub const FINISHED: u32 = 2;
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    pub kind: u32,
    pub thread: u32,
    pub node: u64,
    pub size: u64,
    /// The time of modification.
    pub seconds: i64,
    pub nanoseconds: i64,
}

//! The descriptors that the command inherits besides stdio.

use std::os::fd::RawFd;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::Text;

/// One of them.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Descriptor {
    /// The same on both sides.
    pub number: RawFd,
    /// As `F_GETFL` gives them.
    pub flags: u32,
    /// What the command gets.
    pub kind: DescriptorKind,
}

/// What stands in for a descriptor of the host's.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum DescriptorKind {
    /// A duplicate of one with a lower number.
    SameAs(RawFd),
    /// The pseudo-terminal.
    Terminal,
    /// A directory or a device, which the guest has under the same name.
    Path(Text),
    /// An end of a pipe.
    Pipe,
    /// A Unix socket of this `SOCK_` type.
    Socket(u32),
    /// A file on which the host does each [`FileRequest`], with its offset at the start.
    File(u64),
    /// An end of the pipe of make's jobserver.
    Jobserver,
}

/// A system call on an inherited file.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum FileRequest {
    /// This many bytes from this offset.
    Read(u64, u32),
    /// At this offset.
    Write(u64, Vec<u8>),
    /// At the end.
    Append(Vec<u8>),
    /// `fstat`.
    Status,
    /// To this size.
    Truncate(u64),
    /// `fsync`.
    Sync,
    /// `flock`, without waiting.
    Lock(Lock),
    /// The command has left the offset here.
    Seek(u64),
}

/// What `flock` is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Lock {
    /// `LOCK_SH`.
    Shared,
    /// `LOCK_EX`.
    Exclusive,
    /// `LOCK_UN`.
    Release,
}

/// What a [`FileRequest`] gives.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum FileReply {
    /// What has been read.
    Data(Vec<u8>),
    /// How many bytes have been written.
    Written(u32),
    /// Of the file.
    Status {
        /// In bytes.
        size: u64,
        /// The permissions.
        mode: u32,
        /// In seconds since 1970.
        modified: i64,
    },
    /// Nothing.
    Done,
}

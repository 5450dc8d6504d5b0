//! The descriptors that the command inherits besides stdio.

use std::os::fd::RawFd;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::OsBytes;

/// An inherited descriptor.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Descriptor {
    /// Its number, which is the same in host and guest.
    pub number: RawFd,
    /// Its `F_GETFL` flags.
    pub flags: u32,
    /// The kind of file that the command gets.
    pub kind: DescriptorKind,
}

/// How the guest reproduces a host descriptor.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum DescriptorKind {
    /// A duplicate of this lower-numbered descriptor.
    SameAs(RawFd),
    /// The pseudo-terminal.
    Terminal,
    /// A directory or a device, which the guest opens at the same path.
    Path(OsBytes),
    /// An end of a pipe.
    Pipe,
    /// A Unix socket of this `SOCK_` type.
    Socket(u32),
    /// A regular file, with its initial offset. Each access goes to the host as a [`FileRequest`].
    File(u64),
    /// One end of the pipe of make's jobserver.
    Jobserver,
}

/// A system call on an inherited file.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum FileRequest {
    /// `pread`: the offset and the length.
    Read(u64, u32),
    /// `pwrite`: the offset and the data.
    Write(u64, Vec<u8>),
    /// `write` at the end of the file.
    Append(Vec<u8>),
    /// `fstat`.
    Status,
    /// `ftruncate` to this size.
    Truncate(u64),
    /// `fsync`.
    Sync,
    /// `flock`, without waiting.
    Lock(Lock),
    /// `lseek` to the offset at which the command left the file.
    Seek(u64),
}

/// A `flock` operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Lock {
    /// `LOCK_SH`.
    Shared,
    /// `LOCK_EX`.
    Exclusive,
    /// `LOCK_UN`.
    Release,
}

/// The result of a [`FileRequest`].
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum FileReply {
    /// The bytes read.
    Data(Vec<u8>),
    /// The number of bytes written.
    Written(u32),
    /// The result of `fstat`.
    Status {
        /// The size in bytes.
        size: u64,
        /// The permissions.
        mode: u32,
        /// The mtime, in seconds since 1970.
        modified: i64,
    },
    /// Success, with no data.
    Done,
}

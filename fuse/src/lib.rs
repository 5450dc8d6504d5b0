//! The FUSE messages that virtio-fs and the guest's init know, as of protocol 7.31, the first with
//! virtio-fs.

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "Linux's include/uapi/linux/fuse.h describes them")]

pub mod agent;

use bitfield_struct::bitfield;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAJOR: u32 = 7;
pub const MINOR: u32 = 31;

pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const SETXATTR: u32 = 21;
    pub const GETXATTR: u32 = 22;
    pub const LISTXATTR: u32 = 23;
    pub const REMOVEXATTR: u32 = 24;
    pub const FLUSH: u32 = 25;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const GETLK: u32 = 31;
    pub const SETLK: u32 = 32;
    pub const SETLKW: u32 = 33;
    pub const CREATE: u32 = 35;
    pub const INTERRUPT: u32 = 36;
    pub const DESTROY: u32 = 38;
    pub const IOCTL: u32 = 39;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;
    pub const SYNCFS: u32 = 50;
    pub const TMPFILE: u32 = 51;
}

/// In `FsyncIn::flags`.
pub const SYNC_DATA_ONLY: u32 = 1;
/// In `LockIn::flags`: the lock is flock's, not fcntl's.
pub const LOCK_IS_FLOCK: u32 = 1;
/// In `OpenIn::open_flags`: truncation is to clear the set-ID bits.
pub const OPEN_CLEARS_SET_ID: u32 = 1;

#[bitfield(u32)]
pub struct InitFlags {
    pub async_read: bool,
    pub posix_locks: bool,
    __: bool,
    pub atomic_truncate: bool,
    __: bool,
    pub big_writes: bool,
    #[bits(4)]
    __: u8,
    pub flock_locks: bool,
    pub directory_ioctls: bool,
    pub auto_invalidate_data: bool,
    pub readdirplus: bool,
    pub readdirplus_auto: bool,
    __: bool,
    pub writeback_cache: bool,
    __: bool,
    pub parallel_directory_operations: bool,
    #[bits(3)]
    __: u8,
    pub max_pages: bool,
    pub cache_symlinks: bool,
    #[bits(4)]
    __: u8,
    /// `FUSE_HANDLE_KILLPRIV_V2`.
    pub server_clears_set_id: bool,
    #[bits(3)]
    __: u8,
}

/// The flags of a WRITE's [`Transfer`].
#[bitfield(u32)]
pub struct WriteFlags {
    /// The data comes from the page cache, so the program's `write` has succeeded already.
    pub is_write_back: bool,
    __: bool,
    pub clears_set_id: bool,
    #[bits(29)]
    __: u32,
}

/// The flags of an [`OpenOut`].
#[bitfield(u32)]
pub struct OpenFlags {
    pub direct_io: bool,
    /// What the guest has cached of the file is still good.
    pub keep_cache: bool,
    pub nonseekable: bool,
    __: bool,
    /// The file has no position.
    pub stream: bool,
    #[bits(27)]
    __: u32,
}

/// Which fields of a [`SetattrIn`] count.
#[bitfield(u32)]
pub struct Changes {
    pub mode: bool,
    pub uid: bool,
    pub gid: bool,
    pub size: bool,
    pub atime: bool,
    pub mtime: bool,
    __: bool,
    pub atime_is_now: bool,
    pub mtime_is_now: bool,
    #[bits(2)]
    __: u8,
    pub clears_set_id: bool,
    #[bits(20)]
    __: u32,
}

macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

messages! {
    InHeader { len: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, thread: u32, unused: u32 }
    OutHeader { len: u32, error: i32, unique: u64 }

    InitIn { major: u32, minor: u32, max_readahead: u32, flags: u32 }
    InitOut {
        major: u32, minor: u32, max_readahead: u32, flags: u32,
        max_background: u16, congestion_threshold: u16, max_write: u32,
        time_granularity: u32, max_pages: u16, unused: [u16; 17],
    }

    /// The times are those of access, modification and change.
    Attr {
        ino: u64, size: u64, blocks: u64, seconds: [i64; 3], nanoseconds: [u32; 3],
        mode: u32, links: u32, uid: u32, gid: u32, rdev: u32, block_size: u32, flags: u32,
    }
    AttrOut { valid_seconds: u64, valid_nanoseconds: u32, unused: u32, attr: Attr }
    /// Node 0 says that the name does not exist.
    EntryOut {
        node: u64, generation: u64, name_valid_seconds: u64, attr_valid_seconds: u64,
        valid_nanoseconds: [u32; 2], attr: Attr,
    }
    SetattrIn {
        changes: u32, padding: u32, handle: u64, size: u64, lock_owner: u64,
        seconds: [i64; 3], nanoseconds: [u32; 3],
        mode: u32, unused: u32, uid: u32, gid: u32, reserved: u32,
    }
    StatfsOut {
        blocks: u64, free_blocks: u64, available_blocks: u64, files: u64, free_files: u64,
        block_size: u32, max_name_len: u32, fragment_size: u32, unused: [u32; 7],
    }

    BatchForgetIn { count: u32, unused: u32 }
    Forget { node: u64, lookups: u64 }

    MknodIn { mode: u32, rdev: u32, umask: u32, unused: u32 }
    MkdirIn { mode: u32, umask: u32 }
    CreateIn { flags: u32, mode: u32, umask: u32, unused: u32 }
    CreateOut { entry: EntryOut, open: OpenOut }
    Rename2In { new_parent: u64, flags: u32, unused: u32 }

    OpenIn { flags: u32, open_flags: u32 }
    OpenOut { handle: u64, flags: u32, unused: u32 }
    /// The arguments of READ, WRITE, READDIR and READDIRPLUS.
    Transfer {
        handle: u64, offset: u64, size: u32, flags: u32, lock_owner: u64,
        open_flags: u32, unused: u32,
    }
    WriteOut { size: u32, unused: u32 }
    FsyncIn { handle: u64, flags: u32, unused: u32 }
    FallocateIn { handle: u64, offset: u64, len: u64, mode: u32, unused: u32 }
    LseekIn { handle: u64, offset: u64, whence: u32, unused: u32 }
    FlushIn { handle: u64, unused: u64, lock_owner: u64 }

    /// The end is the last byte.
    FileLock { start: u64, end: u64, kind: u32, pid: u32 }
    LockIn { handle: u64, owner: u64, lock: FileLock, flags: u32, unused: u32 }

    /// Followed by the name and the value.
    SetxattrIn { size: u32, flags: u32 }
    /// Begins GETXATTR and LISTXATTR, and answers them if it is 0.
    XattrSize { size: u32, unused: u32 }

    IoctlIn { handle: u64, flags: u32, command: u32, argument: u64, in_size: u32, out_size: u32 }
    IoctlOut { result: i32, flags: u32, unused: [u32; 2] }

    /// Followed by the name, padded to eight bytes.
    Dirent { ino: u64, next_offset: u64, name_len: u32, kind: u32 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_the_sizes_that_linux_expects() {
        macro_rules! check {
            ($($name:ident = $size:expr),*) => { $(assert_eq!(size_of::<$name>(), $size);)* };
        }
        check!(InHeader = 40, OutHeader = 16, InitOut = 64, AttrOut = 104, EntryOut = 128);
        check!(SetattrIn = 88, StatfsOut = 80, Transfer = 40, CreateOut = 144, Dirent = 24);
        check!(FlushIn = 24, LockIn = 48, IoctlIn = 32, IoctlOut = 16);
    }
}

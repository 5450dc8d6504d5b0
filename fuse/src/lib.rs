//! FUSE's wire format at protocol 7.31, the first with virtio-fs. The host's virtio-fs server and
//! the file system in the guest's init both use it.
//!
//! Names mostly follow Linux's `include/uapi/linux/fuse.h`. Only what ptvmm uses is declared.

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

/// In `FsyncIn::flags`: `fdatasync` instead of `fsync`.
pub const FSYNC_FDATASYNC: u32 = 1;
/// In `LockIn::flags`: a `flock` lock, not an `fcntl` one.
pub const LK_FLOCK: u32 = 1;
/// In `OpenIn::open_flags`: `O_TRUNC` must clear the set-user-ID and set-group-ID bits.
pub const OPEN_KILL_SUIDGID: u32 = 1;

/// The features that INIT negotiates.
#[bitfield(u32)]
pub struct InitFlags {
    pub async_read: bool,
    pub posix_locks: bool,
    __: bool,
    pub atomic_o_trunc: bool,
    __: bool,
    pub big_writes: bool,
    #[bits(4)]
    __: u8,
    pub flock_locks: bool,
    pub has_ioctl_dir: bool,
    pub auto_inval_data: bool,
    pub readdirplus: bool,
    pub readdirplus_auto: bool,
    __: bool,
    pub writeback_cache: bool,
    __: bool,
    pub parallel_dirops: bool,
    #[bits(3)]
    __: u8,
    pub max_pages: bool,
    pub cache_symlinks: bool,
    #[bits(4)]
    __: u8,
    /// The server clears the set-ID bits on write and truncate.
    pub handle_killpriv_v2: bool,
    #[bits(3)]
    __: u8,
}

/// `FUSE_WRITE_*`, in the flags of a WRITE's [`ReadWriteIn`].
#[bitfield(u32)]
pub struct WriteFlags {
    /// This is writeback from the page cache, so the program's `write` has already returned.
    pub write_cache: bool,
    __: bool,
    pub kill_suidgid: bool,
    #[bits(29)]
    __: u32,
}

/// `FOPEN_*`, in the flags of an [`OpenOut`].
#[bitfield(u32)]
pub struct OpenFlags {
    pub direct_io: bool,
    /// The kernel may keep its cached pages of the file.
    pub keep_cache: bool,
    pub nonseekable: bool,
    __: bool,
    /// The file has no position.
    pub stream: bool,
    #[bits(27)]
    __: u32,
}

/// `FATTR_*`: which fields of a [`SetattrIn`] are set.
#[bitfield(u32)]
pub struct SetattrValid {
    pub mode: bool,
    pub uid: bool,
    pub gid: bool,
    pub size: bool,
    pub atime: bool,
    pub mtime: bool,
    __: bool,
    pub atime_now: bool,
    pub mtime_now: bool,
    #[bits(2)]
    __: u8,
    pub kill_suidgid: bool,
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
    InHeader {
        len: u32, opcode: u32, unique: u64, nodeid: u64, uid: u32, gid: u32, pid: u32, unused: u32,
    }
    OutHeader { len: u32, error: i32, unique: u64 }

    InitIn { major: u32, minor: u32, max_readahead: u32, flags: u32 }
    InitOut {
        major: u32, minor: u32, max_readahead: u32, flags: u32,
        max_background: u16, congestion_threshold: u16, max_write: u32,
        time_gran: u32, max_pages: u16, unused: [u16; 17],
    }

    /// The times are atime, mtime and ctime, in that order.
    Attr {
        ino: u64, size: u64, blocks: u64, seconds: [i64; 3], nanoseconds: [u32; 3],
        mode: u32, nlink: u32, uid: u32, gid: u32, rdev: u32, blksize: u32, flags: u32,
    }
    AttrOut { attr_valid: u64, attr_valid_nsec: u32, unused: u32, attr: Attr }
    /// A `nodeid` of 0 is a negative entry: the name does not exist.
    EntryOut {
        nodeid: u64, generation: u64, entry_valid: u64, attr_valid: u64,
        entry_valid_nsec: u32, attr_valid_nsec: u32, attr: Attr,
    }
    SetattrIn {
        valid: u32, padding: u32, fh: u64, size: u64, lock_owner: u64,
        seconds: [i64; 3], nanoseconds: [u32; 3],
        mode: u32, unused: u32, uid: u32, gid: u32, reserved: u32,
    }
    StatfsOut {
        blocks: u64, bfree: u64, bavail: u64, files: u64, ffree: u64,
        bsize: u32, namelen: u32, frsize: u32, unused: [u32; 7],
    }

    BatchForgetIn { count: u32, unused: u32 }
    ForgetOne { nodeid: u64, nlookup: u64 }

    MknodIn { mode: u32, rdev: u32, umask: u32, unused: u32 }
    MkdirIn { mode: u32, umask: u32 }
    CreateIn { flags: u32, mode: u32, umask: u32, unused: u32 }
    CreateOut { entry: EntryOut, open: OpenOut }
    Rename2In { newdir: u64, flags: u32, unused: u32 }

    OpenIn { flags: u32, open_flags: u32 }
    OpenOut { fh: u64, flags: u32, unused: u32 }
    /// `fuse_read_in` and `fuse_write_in`, which have the same layout. READDIR uses it too.
    ReadWriteIn {
        fh: u64, offset: u64, size: u32, flags: u32, lock_owner: u64,
        open_flags: u32, unused: u32,
    }
    WriteOut { size: u32, unused: u32 }
    FsyncIn { fh: u64, flags: u32, unused: u32 }
    FallocateIn { fh: u64, offset: u64, len: u64, mode: u32, unused: u32 }
    LseekIn { fh: u64, offset: u64, whence: u32, unused: u32 }
    FlushIn { fh: u64, unused: u64, lock_owner: u64 }

    /// `end` is inclusive.
    FileLock { start: u64, end: u64, kind: u32, pid: u32 }
    LockIn { fh: u64, owner: u64, lock: FileLock, flags: u32, unused: u32 }

    /// Followed by the name and the value.
    SetxattrIn { size: u32, flags: u32 }
    /// `fuse_getxattr_in` and `fuse_getxattr_out`: the size of the caller's buffer, or in reply to
    /// a size of 0, the size that it needs.
    XattrSize { size: u32, unused: u32 }

    IoctlIn { fh: u64, flags: u32, cmd: u32, arg: u64, in_size: u32, out_size: u32 }
    IoctlOut { result: i32, flags: u32, unused: [u32; 2] }

    /// Followed by the name, padded to eight bytes.
    Dirent { ino: u64, off: u64, namelen: u32, kind: u32 }
}

impl OutHeader {
    /// The header of the reply to request `unique`. `errno` is positive, or 0 for success.
    pub fn new(unique: u64, errno: i32, payload_len: usize) -> Self {
        Self { len: (size_of::<Self>() + payload_len) as u32, error: -errno, unique }
    }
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
        check!(SetattrIn = 88, StatfsOut = 80, ReadWriteIn = 40, CreateOut = 144, Dirent = 24);
        check!(FlushIn = 24, LockIn = 48, IoctlIn = 32, IoctlOut = 16);
    }
}

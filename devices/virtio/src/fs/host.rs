//! The few ways in which the server reaches host files. None follows a symbolic link.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub const MAX_NAME_LEN: usize = 255;

/// File systems whose files are controls of the host's kernel, or windows on its processes.
const KERNEL_FILE_SYSTEMS: [u32; 17] = [
    0x0000_9FA0, // proc
    0x6265_6572, // sysfs
    0x0000_1CD1, // devpts
    0x6462_6720, // debugfs
    0x7472_6163, // tracefs
    0x7363_6673, // securityfs
    0x0027_E0EB, // cgroup
    0x6367_7270, // cgroup2
    0xCAFE_4A11, // bpf
    0x6265_6570, // configfs
    0xDE5E_81E4, // efivarfs
    0x6165_676C, // pstore
    0x4249_4E4D, // binfmt_misc
    0x6573_5543, // fusectl
    0xF97C_FF8C, // selinuxfs
    0x6E73_6673, // nsfs
    0x1980_0202, // mqueue
];

/// One step down from a directory: not empty, not `.` or `..`, and without a slash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(CString);

impl Name {
    pub fn new(name: &CStr) -> Result<Self> {
        match name.to_bytes() {
            b"" | b"." | b".." => Err(Errno::INVAL),
            bytes if bytes.contains(&b'/') => Err(Errno::INVAL),
            bytes if bytes.len() > MAX_NAME_LEN => Err(Errno::NAMETOOLONG),
            _ => Ok(Self(name.into())),
        }
    }

    pub fn as_c_str(&self) -> &CStr {
        &self.0
    }
}

/// What tells one file from another. The mount counts, because the guest cannot have one
/// directory in two places, as a bind mount would put it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub device: u64,
    mount: u64,
    pub inode: u64,
    /// The type bits of the mode. An inode's number can come back as another type of file.
    kind: u32,
}

impl Identity {
    pub fn of(status: &Statx) -> Self {
        Self {
            device: fs::makedev(status.stx_dev_major, status.stx_dev_minor),
            mount: status.stx_mnt_id,
            inode: status.stx_ino,
            kind: u32::from(status.stx_mode) & libc::S_IFMT,
        }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.kind)
    }
}

/// Opens a file only to refer to it, which has no effect on a FIFO or a device.
pub fn open_path(directory: impl AsFd, name: &Name) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat(directory, name.as_c_str(), flags, Mode::empty())
}

/// A path to the very file that `file` refers to, for the calls that refuse `O_PATH` descriptors.
/// If that is a symbolic link, the path ends at the link.
pub fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Where the host has `file` now, for a message.
pub fn name_of(file: impl AsFd) -> PathBuf {
    std::fs::read_link(path_of(file)).unwrap_or_else(|_| "a file on a share".into())
}

/// Opens a file whose type has been checked. It does not wait for a lease to be given up.
pub fn reopen(file: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    fs::open(path_of(file), flags | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())
}

pub fn status(file: impl AsFd) -> Result<Statx> {
    statx(file, c"", AtFlags::EMPTY_PATH)
}

pub fn status_at(directory: impl AsFd, name: &Name) -> Result<Statx> {
    statx(directory, name.as_c_str(), AtFlags::empty())
}

fn statx(directory: impl AsFd, name: &CStr, flags: AtFlags) -> Result<Statx> {
    let flags = flags | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    fs::statx(directory, name, flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)
}

/// Recognises the file systems that the guest must not see into.
pub struct KernelFiles {
    /// `statfs` reports devtmpfs as tmpfs, so it goes by its device number. There is only one.
    devtmpfs: Option<u64>,
}

impl KernelFiles {
    pub fn find() -> io::Result<Self> {
        let mounts = std::fs::read("/proc/self/mountinfo")?;
        let devtmpfs = String::from_utf8_lossy(&mounts).lines().find_map(|line| {
            let (mount, _) = line.split_once(" - devtmpfs ")?;
            let (major, minor) = mount.split(' ').nth(2)?.split_once(':')?;
            Some(fs::makedev(major.parse().ok()?, minor.parse().ok()?))
        });
        Ok(Self { devtmpfs })
    }

    pub fn contains(&self, file: impl AsFd, identity: Identity) -> Result<bool> {
        Ok(self.devtmpfs == Some(identity.device)
            || KERNEL_FILE_SYSTEMS.contains(&(fs::fstatfs(file)?.f_type as u32)))
    }
}

/// Raises the soft limit on descriptors to the hard one, if the host lets us.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// The right to hold one descriptor for as long as the guest likes. All shares together get half
/// of the process's limit, so a guest cannot starve the VMM.
pub struct Permit(());

static PERMITS: AtomicU64 = AtomicU64::new(0);

impl Permit {
    pub fn take() -> Result<Self> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
        PERMITS
            .fetch_update(Relaxed, Relaxed, |taken| (taken < limit).then_some(taken + 1))
            .map(|_| Self(()))
            .map_err(|_| Errno::NFILE)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        PERMITS.fetch_sub(1, Relaxed);
    }
}

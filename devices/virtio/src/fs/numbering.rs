//! How the host's numbers for owners and inodes look in the guest.

use std::collections::HashMap;

use fuse::Attr;
use rustix::fs::{Gid, Statx, Uid};
use rustix::io::{Errno, Result};
use rustix::process::{getegid, geteuid};

/// An inode's number keeps this many of its bits. The rest stand for its device and upper bits.
const KEPT_BITS: u32 = 48;

pub struct Numbering {
    uid: u32,
    gid: u32,
    prefixes: HashMap<(u64, u64), u16>,
}

impl Numbering {
    /// Files on `home_device` keep their numbers.
    pub fn new(home_device: u64) -> Self {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        Self { uid, gid, prefixes: [((home_device, 0), 0)].into() }
    }

    /// The guest sees one device, on which tools would take equal numbers for hard links.
    pub fn inode(&mut self, device: u64, inode: u64) -> Result<u64> {
        let key = (device, inode >> KEPT_BITS);
        let prefix = match self.prefixes.get(&key) {
            Some(&prefix) => prefix,
            None => {
                let next = self.prefixes.len().try_into().map_err(|_| Errno::OVERFLOW)?;
                *self.prefixes.entry(key).or_insert(next)
            }
        };
        Ok(u64::from(prefix) << KEPT_BITS | inode & ((1 << KEPT_BITS) - 1))
    }

    pub fn host_uid(&self, uid: u32) -> Option<Uid> {
        to_host(uid, self.uid).map(Uid::from_raw)
    }

    pub fn host_gid(&self, gid: u32) -> Option<Gid> {
        to_host(gid, self.gid).map(Gid::from_raw)
    }

    pub fn attr(&mut self, status: &Statx) -> Result<Attr> {
        let device = rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor);
        let times = [status.stx_atime, status.stx_mtime, status.stx_ctime];
        Ok(Attr {
            ino: self.inode(device, status.stx_ino)?,
            size: status.stx_size,
            blocks: status.stx_blocks,
            seconds: times.map(|time| time.tv_sec),
            nanoseconds: times.map(|time| time.tv_nsec),
            mode: status.stx_mode.into(),
            links: status.stx_nlink,
            uid: to_guest(status.stx_uid, self.uid),
            gid: to_guest(status.stx_gid, self.gid),
            // The kernel's 32-bit encoding is the lower half of the C library's.
            rdev: rustix::fs::makedev(status.stx_rdev_major, status.stx_rdev_minor) as u32,
            block_size: status.stx_blksize,
            flags: 0,
        })
    }
}

/// What the host's root owns stays root's: perf and others refuse files of any third user.
fn to_guest(id: u32, caller: u32) -> u32 {
    if id == caller { 0 } else { id }
}

/// All ones is nobody's ID: to `chown` it means no change.
fn to_host(id: u32, caller: u32) -> Option<u32> {
    (id != u32::MAX).then_some(if id == 0 { caller } else { id })
}

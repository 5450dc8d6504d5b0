//! Lets the guest cache the targets of symbolic links.
//!
//! Linux keeps a target for as long as the inode, and cuts it to the inode's size. The host may give
//! a removed link's number to the next one, within one tick of the clock. So a node ID stands for one
//! target, which is compared whenever the link is used.

use std::ffi::CStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::AsFd;

use rustix::fs::{self, FileType};
use rustix::io::{Errno, Result};

use crate::fs::inode::store::NodeId;
use crate::fs::passthrough::PassthroughFs;

/// The target of the link `name`, and its hash. Hashes keep the memory for an inode small.
pub fn read_target(directory: impl AsFd, name: &CStr) -> Result<(Vec<u8>, u64)> {
    let target = match fs::readlinkat(directory, name, Vec::new()) {
        // The host has just put another kind of file there.
        Err(Errno::INVAL) => Err(Errno::STALE),
        target => target,
    }?
    .into_bytes();
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&target);
    Ok((target, hash))
}

impl PassthroughFs {
    /// Fails with ESTALE if the link has been replaced, so that Linux looks it up again.
    pub fn readlink(&mut self, nodeid: NodeId) -> Result<Vec<u8>> {
        if self.kind(nodeid)? != FileType::Symlink {
            return Err(Errno::INVAL);
        }
        let (target, hash) = read_target(self.file(nodeid)?, c"")?;
        (self.inodes.get(nodeid)?.cached.target == Some(hash)).then_some(target).ok_or(Errno::STALE)
    }
}

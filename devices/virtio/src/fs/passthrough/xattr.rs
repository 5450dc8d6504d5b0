//! Extended attributes. Only the `user.` namespace is passed through, since the others grant
//! privileges on the host.

use std::ffi::CStr;

use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};

use super::PassthroughFs;
use crate::fs::host;
use crate::fs::inode::store::NodeId;

/// Linux's limit on a value, and on a list of names.
pub const MAX_SIZE: usize = 1 << 16;

fn is_user_xattr(name: &[u8]) -> bool {
    name.starts_with(b"user.")
}

pub fn require_user_xattr(name: &CStr) -> Result<()> {
    if is_user_xattr(name.to_bytes()) { Ok(()) } else { Err(Errno::OPNOTSUPP) }
}

impl PassthroughFs {
    pub fn getxattr(&mut self, nodeid: NodeId, name: &CStr) -> Result<Vec<u8>> {
        require_user_xattr(name)?;
        let mut value = Vec::with_capacity(MAX_SIZE);
        let buffer = rustix::buffer::spare_capacity(&mut value);
        fs::getxattr(host::proc_path(&self.file(nodeid)?), name, buffer)?;
        Ok(value)
    }

    /// Each name ends with a null byte.
    pub fn listxattr(&mut self, nodeid: NodeId) -> Result<Vec<u8>> {
        let mut names = Vec::with_capacity(MAX_SIZE);
        if !self.inodes.get(nodeid)?.is_masked {
            let buffer = rustix::buffer::spare_capacity(&mut names);
            fs::listxattr(host::proc_path(&self.file(nodeid)?), buffer)?;
        }
        let names = names.split_inclusive(|&byte| byte == 0);
        Ok(names.filter(|name| is_user_xattr(name)).flatten().copied().collect())
    }

    pub fn setxattr(
        &mut self,
        nodeid: NodeId,
        name: &CStr,
        value: &[u8],
        flags: u32,
    ) -> Result<()> {
        require_user_xattr(name)?;
        let flags = XattrFlags::from_bits_retain(flags);
        fs::setxattr(host::proc_path(&self.file(nodeid)?), name, value, flags)
    }

    pub fn removexattr(&mut self, nodeid: NodeId, name: &CStr) -> Result<()> {
        require_user_xattr(name)?;
        fs::removexattr(host::proc_path(&self.file(nodeid)?), name)
    }
}

//! Extended attributes. Only the `user.` ones cross: the others grant rights, in the host's own terms.

use std::ffi::CStr;

use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};

use super::host;
use super::nodes::NodeId;
use super::share::Share;

/// Linux's limit on a value, and on a list of names.
pub const MAX_SIZE: usize = 1 << 16;

fn crosses(name: &[u8]) -> bool {
    name.starts_with(b"user.")
}

fn require_crossing(name: &CStr) -> Result<()> {
    if crosses(name.to_bytes()) { Ok(()) } else { Err(Errno::OPNOTSUPP) }
}

impl Share {
    pub fn attribute(&mut self, node: NodeId, name: &CStr) -> Result<Vec<u8>> {
        require_crossing(name)?;
        let mut value = Vec::with_capacity(MAX_SIZE);
        let room = rustix::buffer::spare_capacity(&mut value);
        fs::getxattr(host::path_of(&self.file(node)?), name, room)?;
        Ok(value)
    }

    /// Each name ends with a null byte.
    pub fn attribute_names(&mut self, node: NodeId) -> Result<Vec<u8>> {
        let mut names = Vec::with_capacity(MAX_SIZE);
        if !self.nodes.get(node)?.is_sealed {
            let room = rustix::buffer::spare_capacity(&mut names);
            fs::listxattr(host::path_of(&self.file(node)?), room)?;
        }
        let names = names.split_inclusive(|&byte| byte == 0);
        Ok(names.filter(|name| crosses(name)).flatten().copied().collect())
    }

    pub fn set_attribute(
        &mut self,
        node: NodeId,
        name: &CStr,
        value: &[u8],
        flags: u32,
    ) -> Result<()> {
        require_crossing(name)?;
        let flags = XattrFlags::from_bits_retain(flags);
        fs::setxattr(host::path_of(&self.file(node)?), name, value, flags)
    }

    pub fn remove_attribute(&mut self, node: NodeId, name: &CStr) -> Result<()> {
        require_crossing(name)?;
        fs::removexattr(host::path_of(&self.file(node)?), name)
    }
}

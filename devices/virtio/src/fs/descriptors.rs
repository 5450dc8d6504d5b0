//! The descriptors that a share holds: those of open files, and a few recently used ones.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Result;

use super::host::Permit;
use super::nodes::NodeId;

const RECENT: usize = 48;

pub type Descriptor = Arc<OwnedFd>;

/// What a descriptor is good for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Use {
    /// Only to refer to the file, which any descriptor can do.
    Path = 0,
    Read = 1,
    Write = 2,
}

/// Outlives the file's name and permissions, as the guest's own descriptors must.
struct Held {
    descriptor: Descriptor,
    opens: u64,
    _permit: Permit,
}

#[derive(Default)]
pub struct Descriptors {
    held: HashMap<(NodeId, Use), Held>,
    /// The most recently used comes first.
    recent: VecDeque<(NodeId, Use, Descriptor)>,
}

impl Descriptors {
    pub fn find(&mut self, node: NodeId, wanted: Use) -> Option<Descriptor> {
        let suits = |offered| wanted == offered || wanted == Use::Path;
        let mut uses = [Use::Read, Use::Write].into_iter().filter(|&offered| suits(offered));
        if let Some(held) = uses.find_map(|offered| self.held.get(&(node, offered))) {
            return Some(held.descriptor.clone());
        }
        let index = self.recent.iter().position(|entry| entry.0 == node && suits(entry.1))?;
        let entry = self.recent.remove(index)?;
        let descriptor = entry.2.clone();
        self.recent.push_front(entry);
        Some(descriptor)
    }

    pub fn has_writer(&self, node: NodeId) -> bool {
        self.held.contains_key(&(node, Use::Write))
    }

    pub fn cache(&mut self, node: NodeId, offered: Use, descriptor: OwnedFd) -> Descriptor {
        let descriptor = Arc::new(descriptor);
        self.recent.truncate(RECENT - 1);
        self.recent.push_front((node, offered, descriptor.clone()));
        descriptor
    }

    /// Counts one open. However often a file is open, one descriptor serves each use.
    pub fn hold(&mut self, node: NodeId, offered: Use, descriptor: &Descriptor, permit: Permit) {
        let first = || Held { descriptor: descriptor.clone(), opens: 0, _permit: permit };
        self.held.entry((node, offered)).or_insert_with(first).opens += 1;
    }

    pub fn release(&mut self, node: NodeId, offered: Use) {
        match self.held.get_mut(&(node, offered)) {
            Some(Held { opens: opens @ 2.., .. }) => *opens -= 1,
            _ => _ = self.held.remove(&(node, offered)),
        }
    }

    /// Closes everything of a node, which frees its space if it has been deleted.
    pub fn close(&mut self, node: NodeId) {
        self.held.remove(&(node, Use::Read));
        self.held.remove(&(node, Use::Write));
        self.recent.retain(|entry| entry.0 != node);
    }
}

/// Takes what [`Descriptors::hold`] needs for each use, before an open that may have effects.
pub fn reserve(uses: &[Use]) -> Result<Vec<(Use, Permit)>> {
    uses.iter().map(|&wanted| Ok((wanted, Permit::take()?))).collect()
}

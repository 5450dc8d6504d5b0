//! The descriptors that a share holds: those of open files, and a few recently used ones.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use bitfield_struct::bitfield;
use rustix::io::Result;

use super::host::Permit;
use super::nodes::NodeId;

const RECENT: usize = 48;

pub type Descriptor = Arc<OwnedFd>;

/// What a descriptor is good for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Use {
    /// Only to refer to the file, which any descriptor can do.
    Path,
    Read,
    Write,
}

/// What the guest knows an open file by.
#[bitfield(u64)]
pub struct Handle {
    pub reads: bool,
    pub writes: bool,
    pub appends: bool,
    /// Tells the handles apart, since locks end with the one that took them.
    #[bits(61)]
    pub serial: u64,
}

impl Handle {
    pub fn uses(self) -> impl Iterator<Item = Use> {
        self.reads().then_some(Use::Read).into_iter().chain(self.writes().then_some(Use::Write))
    }
}

/// Outlives the file's name and permissions, as the guest's own descriptors must.
struct Held {
    descriptor: Descriptor,
    opens: u64,
    /// How many of those only append.
    appenders: u64,
    _permit: Permit,
}

#[derive(Default)]
pub struct Descriptors {
    held: HashMap<(NodeId, Use), Held>,
    /// The most recently used comes first.
    recent: VecDeque<(NodeId, Use, Descriptor)>,
    last_serial: u64,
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

    /// Whether the guest has the file open for writing, and only ever to append.
    pub fn only_appends(&self, node: NodeId) -> bool {
        self.held.get(&(node, Use::Write)).is_some_and(|held| held.appenders == held.opens)
    }

    pub fn is_open(&self, node: NodeId) -> bool {
        self.held.contains_key(&(node, Use::Read)) || self.has_writer(node)
    }

    /// The files that the guest has open and can read.
    pub fn open_nodes(&self) -> Vec<NodeId> {
        self.held.keys().filter(|key| key.1 == Use::Read).map(|key| key.0).collect()
    }

    pub fn cache(&mut self, node: NodeId, offered: Use, descriptor: OwnedFd) -> Descriptor {
        let descriptor = Arc::new(descriptor);
        self.recent.truncate(RECENT - 1);
        self.recent.push_front((node, offered, descriptor.clone()));
        descriptor
    }

    /// Counts one open. However often a file is open, one descriptor serves each use.
    pub fn hold(
        &mut self,
        node: NodeId,
        handle: Handle,
        descriptor: Descriptor,
        permits: Vec<Permit>,
    ) -> Handle {
        for (offered, _permit) in handle.uses().zip(permits) {
            let first = || Held { descriptor: descriptor.clone(), opens: 0, appenders: 0, _permit };
            let held = self.held.entry((node, offered)).or_insert_with(first);
            held.opens += 1;
            held.appenders += u64::from(handle.appends());
        }
        self.last_serial += 1;
        handle.with_serial(self.last_serial)
    }

    pub fn release(&mut self, node: NodeId, handle: Handle) {
        for offered in handle.uses() {
            match self.held.get_mut(&(node, offered)) {
                Some(Held { opens: opens @ 2.., appenders, .. }) => {
                    *opens -= 1;
                    *appenders = appenders.saturating_sub(handle.appends().into());
                }
                _ => _ = self.held.remove(&(node, offered)),
            }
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
pub fn reserve(handle: Handle) -> Result<Vec<Permit>> {
    handle.uses().map(|_| Permit::take()).collect()
}

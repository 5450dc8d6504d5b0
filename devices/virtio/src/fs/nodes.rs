//! The files that the guest knows, and where each was last seen.
//!
//! A guest remembers far more files than a process may have open, and opening by file handle needs
//! privilege. So a node is a parent and a name, from which a descriptor can be made again.

use std::collections::HashMap;

use rustix::io::{Errno, Result};

use super::coherence::View;
use super::host::{Identity, Name};

/// Never used twice.
pub type NodeId = u64;

pub const ROOT: NodeId = 1;

/// Bounds a guest that never forgets. Linux would need some 4 GiB to remember this many.
const MAX_NODES: usize = 1 << 22;

#[derive(Clone, PartialEq, Eq)]
pub struct Place {
    pub parent: NodeId,
    pub name: Name,
}

pub struct Node {
    pub identity: Identity,
    /// Only the root has none. Following the parents always leads there.
    pub place: Option<Place>,
    /// Set on the mount point of a file system that the guest must not see into.
    pub is_sealed: bool,
    /// Whether the guest may change it. A file that has names of both kinds is two nodes.
    pub is_writable: bool,
    pub view: View,
    lookups: u64,
    children: usize,
}

pub struct Nodes {
    nodes: HashMap<NodeId, Node>,
    by_identity: HashMap<(Identity, bool), NodeId>,
    last_id: NodeId,
}

impl Node {
    pub fn new(identity: Identity, is_sealed: bool, is_writable: bool) -> Self {
        Self {
            identity,
            place: None,
            is_sealed,
            is_writable,
            view: View::default(),
            lookups: 1,
            children: 0,
        }
    }
}

impl Nodes {
    pub fn new(root: Identity, is_writable: bool) -> Self {
        Self {
            nodes: [(ROOT, Node::new(root, false, is_writable))].into(),
            by_identity: [((root, is_writable), ROOT)].into(),
            last_id: ROOT,
        }
    }

    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.nodes.get(&id).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.nodes.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn find(&self, identity: Identity, is_writable: bool) -> Option<NodeId> {
        self.by_identity.get(&(identity, is_writable)).copied()
    }

    /// Counts one lookup of the file that was found at `place`.
    pub fn remember(&mut self, found: Node, place: Place) -> Result<NodeId> {
        if let Some(id) = self.find(found.identity, found.is_writable) {
            self.relocate(id, place)?;
            self.get_mut(id)?.lookups += 1;
            return Ok(id);
        }
        if self.nodes.len() == MAX_NODES {
            return Err(Errno::NOMEM);
        }
        self.get_mut(place.parent)?.children += 1;
        self.last_id += 1;
        self.by_identity.insert((found.identity, found.is_writable), self.last_id);
        self.nodes.insert(self.last_id, Node { place: Some(place), ..found });
        Ok(self.last_id)
    }

    /// Has the next lookup of this identity make a new node. The old one lasts until forgotten.
    pub fn supersede(&mut self, identity: Identity, is_writable: bool) {
        self.by_identity.remove(&(identity, is_writable));
    }

    /// Fails if that would put a directory beneath itself, as moves on the host can make it seem.
    pub fn relocate(&mut self, id: NodeId, place: Place) -> Result<()> {
        let old_parent = self.parent(id).ok_or(Errno::LOOP)?;
        let mut ancestors = std::iter::successors(Some(place.parent), |&id| self.parent(id));
        if place.parent != old_parent && ancestors.any(|ancestor| ancestor == id) {
            return Err(Errno::LOOP);
        }
        self.get_mut(place.parent)?.children += 1;
        self.get_mut(id)?.place = Some(place);
        self.get_mut(old_parent)?.children -= 1;
        self.prune(old_parent);
        Ok(())
    }

    /// Takes back `lookups`, and tells whether the guest is done with the node.
    pub fn forget(&mut self, id: NodeId, lookups: u64) -> bool {
        let Ok(node) = self.get_mut(id) else { return false };
        node.lookups = node.lookups.saturating_sub(lookups);
        let is_forgotten = node.lookups == 0;
        self.prune(id);
        is_forgotten
    }

    fn parent(&self, id: NodeId) -> Option<NodeId> {
        Some(self.nodes.get(&id)?.place.as_ref()?.parent)
    }

    /// Removes the node if nothing needs it, and then the ancestors that only it needed.
    fn prune(&mut self, mut id: NodeId) {
        while let Some(&Node { lookups: 0, children: 0, identity, is_writable, .. }) =
            self.nodes.get(&id)
            && let Some(parent) = self.parent(id)
        {
            self.nodes.remove(&id);
            if self.find(identity, is_writable) == Some(id) {
                self.supersede(identity, is_writable);
            }
            self.nodes.entry(parent).and_modify(|parent| parent.children -= 1);
            id = parent;
        }
    }
}

//! A host directory as the guest finds its way through it.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use fuse::{AttrOut, EntryOut, StatfsOut};
use rustix::fs::{self, FileType, Statx};
use rustix::io::{Errno, Result};

use super::anchors::{Anchor, Anchors};
use super::coherence::Retries;
use super::descriptors::{Descriptor, Descriptors, Use};
use super::host::{self, Identity, KernelFiles, Name};
use super::locks::Locks;
use super::nodes::{Node, NodeId, Nodes, Place};
use super::numbering::Numbering;
use super::pages::SharedPages;
use super::writes::Writes;

/// How the guest keeps up with the host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caching {
    /// It opens files without asking, and trusts what it knows for a minute. It changes nothing,
    /// and its locks are its own.
    Lasting,
    /// It checks each file as it opens it, and trusts all else for a second.
    CloseToOpen,
}

/// The operations are spread by topic over this module and its siblings.
pub struct Share {
    pub caching: Caching,
    pub anchors: Anchors,
    pub nodes: Nodes,
    pub descriptors: Descriptors,
    pub locks: Locks,
    pub numbering: Numbering,
    pub retries: Retries,
    pub shared_pages: SharedPages,
    pub writes: Writes,
    root: Anchor,
    kernel_files: KernelFiles,
}

impl Share {
    /// Nothing is writable yet.
    pub fn new(path: &Path, caching: Caching, kernel_files: KernelFiles) -> io::Result<Self> {
        let root = Anchor::directory(path, &kernel_files)?;
        Ok(Self {
            caching,
            anchors: Anchors::default(),
            nodes: Nodes::new(root.identity, false),
            descriptors: Descriptors::default(),
            locks: Locks::default(),
            numbering: Numbering::new(root.identity.device),
            retries: Retries::default(),
            shared_pages: SharedPages::default(),
            writes: Writes::default(),
            root,
            kernel_files,
        })
    }

    pub fn anchor(&self, directory: &Path) -> io::Result<Anchor> {
        Anchor::directory(directory, &self.kernel_files)
    }

    /// Drops all that a mount has built up.
    pub fn unmount(&mut self) {
        let root = self.root.identity;
        self.nodes = Nodes::new(root, self.anchors.is_writable(root));
        self.descriptors = Descriptors::default();
        self.locks = Locks::default();
        self.shared_pages = SharedPages::default();
    }

    pub fn forget(&mut self, node: NodeId, lookups: u64) {
        if self.nodes.forget(node, lookups) {
            self.descriptors.close(node);
            self.shared_pages.remove(node);
            self.writes.note_closed(node);
        }
    }

    pub fn lookup(&mut self, parent: NodeId, name: Name) -> Result<EntryOut> {
        let &Node { identity, is_sealed, is_writable, .. } = self.nodes.get(parent)?;
        if let Some(graft) = self.anchors.graft(identity, &name) {
            let status = host::status(&graft.descriptor)?;
            return self.enter(Place { parent, name }, &status, false, false);
        }
        if is_sealed {
            return Err(Errno::NOENT);
        }
        let directory = self.directory(parent)?;
        let mut status = host::status_at(&directory, &name)?;
        let mut is_sealed = false;
        if Identity::of(&status).device != identity.device {
            let file = host::open_path(&directory, &name)?;
            status = host::status(&file)?;
            is_sealed = self.kernel_files.contains(&file, Identity::of(&status))?;
        }
        self.enter(Place { parent, name }, &status, is_sealed, is_writable)
    }

    /// Like [`Self::lookup`], but has the guest remember that a name is missing, where it may.
    pub fn lookup_or_absence(&mut self, parent: NodeId, name: Name) -> Result<EntryOut> {
        match self.lookup(parent, name) {
            Err(Errno::NOENT) if !self.nodes.get(parent)?.is_writable => {
                Ok(EntryOut { name_valid_seconds: self.cache_seconds(), ..EntryOut::default() })
            }
            entry => entry,
        }
    }

    /// Introduces the file at `place` to the guest.
    pub fn enter(
        &mut self,
        place: Place,
        status: &Statx,
        is_sealed: bool,
        is_in_writable: bool,
    ) -> Result<EntryOut> {
        let identity = Identity::of(status);
        let is_writable = is_in_writable || self.anchors.is_writable(identity);
        Ok(EntryOut {
            attr: self.numbering.attr(status)?,
            node: self.remember(Node::new(identity, is_sealed, is_writable), place, status)?,
            name_valid_seconds: self.cache_seconds(),
            attr_valid_seconds: self.cache_seconds(),
            ..EntryOut::default()
        })
    }

    pub fn attributes(&mut self, node: NodeId) -> Result<AttrOut> {
        let status = host::status(self.reach(node)?)?;
        let attr = self.numbering.attr(&status)?;
        Ok(AttrOut { valid_seconds: self.cache_seconds(), attr, ..AttrOut::default() })
    }

    pub fn require_writable(&self, node: NodeId) -> Result<()> {
        if self.nodes.get(node)?.is_writable { Ok(()) } else { Err(Errno::ROFS) }
    }

    /// The directory in which the guest is about to make or remove a name.
    pub fn directory_to_change(&mut self, place: &Place) -> Result<Descriptor> {
        self.require_writable(place.parent)?;
        // The name hides the host's own file, as a mount would.
        if self.anchors.graft(self.nodes.get(place.parent)?.identity, &place.name).is_some() {
            return Err(Errno::BUSY);
        }
        self.directory(place.parent)
    }

    pub fn read_link(&mut self, node: NodeId) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self.file(node)?, c"", Vec::new())?.into_bytes())
    }

    pub fn statistics(&mut self, node: NodeId) -> Result<StatfsOut> {
        let host = fs::fstatfs(self.reach(node)?)?;
        Ok(StatfsOut {
            blocks: host.f_blocks,
            free_blocks: host.f_bfree,
            available_blocks: host.f_bavail,
            files: host.f_files,
            free_files: host.f_ffree,
            block_size: host.f_bsize as u32,
            max_name_len: (host.f_namelen as u32).min(host::MAX_NAME_LEN as u32),
            fragment_size: host.f_frsize as u32,
            ..StatfsOut::default()
        })
    }

    /// A descriptor that refers to the node, for any use but to look at its attributes.
    pub fn file(&mut self, node: NodeId) -> Result<Descriptor> {
        if self.nodes.get(node)?.is_sealed {
            return Err(Errno::ACCESS);
        }
        self.reach(node)
    }

    pub fn directory(&mut self, node: NodeId) -> Result<Descriptor> {
        if self.kind(node)? != FileType::Directory {
            return Err(Errno::NOTDIR);
        }
        self.file(node)
    }

    pub fn kind(&self, node: NodeId) -> Result<FileType> {
        Ok(self.nodes.get(node)?.identity.kind())
    }

    /// Walks down from the nearest ancestor that has a descriptor. If the host has moved or
    /// replaced a file on the way, the answer is ESTALE, at which Linux looks the path up afresh.
    fn reach(&mut self, node: NodeId) -> Result<Descriptor> {
        let mut steps = Vec::new();
        let mut nearest = node;
        let mut descriptor = loop {
            let Node { place, identity, .. } = self.nodes.get(nearest)?;
            let anchored = self.anchors.find(*identity);
            match (place, anchored.or_else(|| self.descriptors.find(nearest, Use::Path))) {
                (None, _) => break self.root.descriptor.clone(),
                (_, Some(descriptor)) => break descriptor,
                (Some(place), None) => steps.push(std::mem::replace(&mut nearest, place.parent)),
            }
        };
        for id in steps.into_iter().rev() {
            let step = self.nodes.get(id)?;
            let name = &step.place.as_ref().ok_or(Errno::STALE)?.name;
            let file = match host::open_path(descriptor.as_fd(), name) {
                Err(Errno::NOENT) => Err(Errno::STALE),
                file => file,
            }?;
            if Identity::of(&host::status(&file)?) != step.identity {
                return Err(Errno::STALE);
            }
            descriptor = self.descriptors.cache(id, Use::Path, file);
        }
        Ok(descriptor)
    }

    /// How long the guest may trust a name or an attribute without asking again.
    fn cache_seconds(&self) -> u64 {
        match self.caching {
            Caching::Lasting => 60,
            Caching::CloseToOpen => 1,
        }
    }
}

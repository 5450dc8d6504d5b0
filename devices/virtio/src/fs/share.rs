//! A host directory as the guest finds its way through it.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use fuse::{AttrOut, EntryOut, StatfsOut};
use rustix::fs::{self, FileType, Mode, OFlags, Statx};
use rustix::io::{Errno, Result};

use super::Access;
use super::coherence::Retries;
use super::descriptors::{Descriptor, Descriptors, Use};
use super::host::{self, Identity, KernelFiles, Name};
use super::nodes::{NodeId, Nodes, Place};
use super::numbering::Numbering;

/// The operations are spread by topic over this module and its siblings.
pub struct Share {
    pub access: Access,
    pub nodes: Nodes,
    pub descriptors: Descriptors,
    pub numbering: Numbering,
    pub retries: Retries,
    root: Descriptor,
    root_identity: Identity,
    kernel_files: KernelFiles,
}

impl Share {
    pub fn new(path: &Path, access: Access, kernel_files: KernelFiles) -> io::Result<Self> {
        let root =
            fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let root_identity = Identity::of(&host::status(&root)?);
        if kernel_files.contains(&root, root_identity)? {
            return Err(io::Error::other(
                "its files control the host's kernel; choose an ordinary directory",
            ));
        }
        Ok(Self {
            access,
            nodes: Nodes::new(root_identity),
            descriptors: Descriptors::default(),
            numbering: Numbering::new(root_identity.device),
            retries: Retries::default(),
            root: Arc::new(root),
            root_identity,
            kernel_files,
        })
    }

    /// Drops all that a mount has built up.
    pub fn unmount(&mut self) {
        self.nodes = Nodes::new(self.root_identity);
        self.descriptors = Descriptors::default();
    }

    pub fn forget(&mut self, node: NodeId, lookups: u64) {
        if self.nodes.forget(node, lookups) {
            self.descriptors.close(node);
        }
    }

    pub fn lookup(&mut self, parent: NodeId, name: Name) -> Result<EntryOut> {
        if self.nodes.get(parent)?.is_sealed {
            return Err(Errno::NOENT);
        }
        let directory = self.directory(parent)?;
        let mut status = host::status_at(&directory, &name)?;
        let mut is_sealed = false;
        if Identity::of(&status).device != self.nodes.get(parent)?.identity.device {
            let file = host::open_path(&directory, &name)?;
            status = host::status(&file)?;
            is_sealed = self.kernel_files.contains(&file, Identity::of(&status))?;
        }
        self.enter(Place { parent, name }, &status, is_sealed)
    }

    /// Like [`Self::lookup`], but has the guest remember that a name is missing, where it may.
    pub fn lookup_or_absence(&mut self, parent: NodeId, name: Name) -> Result<EntryOut> {
        match self.lookup(parent, name) {
            Err(Errno::NOENT) if self.access == Access::ReadOnly => {
                Ok(EntryOut { name_valid_seconds: self.cache_seconds(), ..EntryOut::default() })
            }
            entry => entry,
        }
    }

    /// Introduces the file at `place` to the guest.
    pub fn enter(&mut self, place: Place, status: &Statx, is_sealed: bool) -> Result<EntryOut> {
        Ok(EntryOut {
            attr: self.numbering.attr(status)?,
            node: self.remember(place, status, is_sealed)?,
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
            let place = &self.nodes.get(nearest)?.place;
            match (place, self.descriptors.find(nearest, Use::Path)) {
                (None, _) => break self.root.clone(),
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
        match self.access {
            Access::ReadOnly => 60,
            Access::ReadWrite => 1,
        }
    }
}

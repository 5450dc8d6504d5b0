//! The files of a share that are chosen before the guest starts: the tops of its writable parts, and
//! grafts, which appear in a place where the host has something else or nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, Mode, OFlags};

use super::descriptors::Descriptor;
use super::host::{self, Identity, KernelFiles, Name};

/// A file that stays in reach wherever the host moves it.
pub struct Anchor {
    pub descriptor: Descriptor,
    pub identity: Identity,
}

impl Anchor {
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        Ok(Self { identity: Identity::of(&host::status(&file)?), descriptor: Arc::new(file) })
    }

    pub fn directory(path: &Path, kernel_files: &KernelFiles) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let anchor = Self::new(fs::open(path, flags, Mode::empty())?)?;
        if kernel_files.contains(&anchor.descriptor, anchor.identity)? {
            return Err(io::Error::other(
                "its files control the host's kernel; choose an ordinary directory",
            ));
        }
        Ok(anchor)
    }
}

struct Graft {
    parent: Identity,
    name: Name,
    file: Anchor,
}

#[derive(Default)]
pub struct Anchors {
    writable: Vec<Anchor>,
    grafts: Vec<Graft>,
}

impl Anchors {
    pub fn add_writable(&mut self, directory: Anchor) {
        self.writable.push(directory);
    }

    pub fn add_graft(&mut self, parent: Identity, name: Name, file: Anchor) {
        self.grafts.push(Graft { parent, name, file });
    }

    pub fn has_writable(&self) -> bool {
        !self.writable.is_empty()
    }

    /// Whether this is the top of a writable part.
    pub fn is_writable(&self, identity: Identity) -> bool {
        self.writable.iter().any(|anchor| anchor.identity == identity)
    }

    pub fn find(&self, identity: Identity) -> Option<Descriptor> {
        let mut all = self.writable.iter().chain(self.grafts.iter().map(|graft| &graft.file));
        all.find(|anchor| anchor.identity == identity).map(|anchor| anchor.descriptor.clone())
    }

    pub fn graft(&self, parent: Identity, name: &Name) -> Option<&Anchor> {
        let graft = self.grafts.iter().find(|it| it.parent == parent && it.name == *name);
        graft.map(|graft| &graft.file)
    }

    pub fn grafts_in(&self, parent: Identity) -> Vec<(Name, Identity)> {
        let grafts = self.grafts.iter().filter(|graft| graft.parent == parent);
        grafts.map(|graft| (graft.name.clone(), graft.file.identity)).collect()
    }
}

//! The parts of a share that are configured before the guest starts: its writable subtrees, and
//! bind mounts. Both exist only in the server, not in the host's mount table.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{self, Mode, OFlags};

use super::fd_table::SharedFd;
use crate::fs::host::{self, FileId, Name, PseudoFilesystems};

/// A file that is held open, so that it stays reachable if the host renames it.
pub struct PinnedFile {
    pub fd: SharedFd,
    pub file_id: FileId,
}

impl PinnedFile {
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        Ok(Self { file_id: FileId::of(&host::stat(&file)?), fd: Arc::new(file) })
    }

    /// Pins a directory, unless it is on a pseudo file system.
    pub fn directory(path: &Path, pseudo_fs: &PseudoFilesystems) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let pinned = Self::new(fs::open(path, flags, Mode::empty())?)?;
        if pseudo_fs.contains(&pinned.fd, pinned.file_id)? {
            return Err(io::Error::other(
                "its files control the host's kernel; choose an ordinary directory",
            ));
        }
        Ok(pinned)
    }
}

/// Shows `file` as `name` in the directory `parent`, hiding any host file of that name.
struct BindMount {
    parent: FileId,
    name: Name,
    file: PinnedFile,
}

#[derive(Default)]
pub struct MountTable {
    writable: Vec<PinnedFile>,
    binds: Vec<BindMount>,
}

impl MountTable {
    pub fn add_writable(&mut self, directory: PinnedFile) {
        self.writable.push(directory);
    }

    pub fn add_bind(&mut self, parent: FileId, name: Name, file: PinnedFile) {
        self.binds.push(BindMount { parent, name, file });
    }

    pub fn has_writable(&self) -> bool {
        !self.writable.is_empty()
    }

    /// Whether this is the root of a writable subtree.
    pub fn is_writable(&self, file_id: FileId) -> bool {
        self.writable.iter().any(|pinned| pinned.file_id == file_id)
    }

    /// The descriptor of this file, if it is pinned here.
    pub fn find(&self, file_id: FileId) -> Option<SharedFd> {
        let mut all = self.writable.iter().chain(self.binds.iter().map(|bind| &bind.file));
        all.find(|pinned| pinned.file_id == file_id).map(|pinned| pinned.fd.clone())
    }

    pub fn find_bind(&self, parent: FileId, name: &Name) -> Option<&PinnedFile> {
        let bind = self.binds.iter().find(|it| it.parent == parent && it.name == *name);
        bind.map(|bind| &bind.file)
    }

    pub fn binds_in(&self, parent: FileId) -> Vec<(Name, FileId)> {
        let binds = self.binds.iter().filter(|bind| bind.parent == parent);
        binds.map(|bind| (bind.name.clone(), bind.file.file_id)).collect()
    }
}

//! The passthrough file system: carries out FUSE operations on a host directory.
//!
//! This module has the state of a share, LOOKUP and GETATTR. Its children have the other
//! operations.

pub mod file;
pub mod namei;
pub mod readdir;
mod setattr;
pub mod write;
pub mod xattr;

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use fuse::{AttrOut, EntryOut, StatfsOut};
use rustix::fs::{self, FileType, Statx};
use rustix::io::{Errno, Result};

use crate::fs::cache::partial_pages::PartialPages;
use crate::fs::cache::revalidate::EstaleRetries;
use crate::fs::cache::symlink;
use crate::fs::cache::writeback::WritebackStatus;
use crate::fs::host::{self, FileId, Name, PseudoFilesystems};
use crate::fs::inode::fd_table::{FdAccess, FdTable, SharedFd};
use crate::fs::inode::id_map::IdMap;
use crate::fs::inode::mounts::{MountTable, PinnedFile};
use crate::fs::inode::store::{Dentry, Inode, InodeStore, NodeId};
use crate::fs::lock::LockTable;

/// How much the guest may cache, like virtiofsd's `--cache`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CachePolicy {
    /// Read-only. The guest sends no OPEN, caches names and attributes for a minute, and keeps its
    /// locks to itself.
    Always,
    /// The guest revalidates each file when it opens it, and caches names and attributes for a
    /// second.
    CloseToOpen,
}

/// One shared directory. [`cache`](super::cache) and [`lock`](super::lock) add methods to it too.
pub struct PassthroughFs {
    pub cache_policy: CachePolicy,
    pub mounts: MountTable,
    pub inodes: InodeStore,
    pub fds: FdTable,
    pub locks: LockTable,
    pub id_map: IdMap,
    pub estale_retries: EstaleRetries,
    pub partial_pages: PartialPages,
    pub writes: WritebackStatus,
    pub root: PinnedFile,
    pseudo_fs: PseudoFilesystems,
}

impl PassthroughFs {
    /// Creates a share with no writable subtree.
    pub fn new(
        path: &Path,
        cache_policy: CachePolicy,
        pseudo_fs: PseudoFilesystems,
    ) -> io::Result<Self> {
        let root = PinnedFile::directory(path, &pseudo_fs)?;
        Ok(Self {
            cache_policy,
            mounts: MountTable::default(),
            inodes: InodeStore::new(root.file_id, false),
            fds: FdTable::default(),
            locks: LockTable::default(),
            id_map: IdMap::new(root.file_id.device),
            estale_retries: EstaleRetries::default(),
            partial_pages: PartialPages::default(),
            writes: WritebackStatus::default(),
            root,
            pseudo_fs,
        })
    }

    pub fn pin_directory(&self, directory: &Path) -> io::Result<PinnedFile> {
        PinnedFile::directory(directory, &self.pseudo_fs)
    }

    /// Drops all inodes, descriptors and locks.
    pub fn unmount(&mut self) {
        let root = self.root.file_id;
        self.inodes = InodeStore::new(root, self.mounts.is_writable(root));
        self.fds = FdTable::default();
        self.locks = LockTable::default();
        self.partial_pages = PartialPages::default();
    }

    pub fn forget(&mut self, nodeid: NodeId, nlookup: u64) {
        if self.inodes.forget(nodeid, nlookup) {
            self.fds.close(nodeid);
            self.partial_pages.remove(nodeid);
            self.writes.record_close(nodeid);
        }
    }

    pub fn lookup(&mut self, parent: NodeId, name: Name) -> Result<EntryOut> {
        let (status, is_masked, is_in_writable) = self.find_child(parent, &name)?;
        self.make_entry(Dentry { parent, name }, &status, is_masked, is_in_writable)
    }

    /// The status of a name in a directory, whether that is masked, and whether it inherits being writable.
    pub fn find_child(&mut self, parent: NodeId, name: &Name) -> Result<(Statx, bool, bool)> {
        let &Inode { file_id, is_masked, is_writable, .. } = self.inodes.get(parent)?;
        if let Some(bind) = self.mounts.find_bind(file_id, name) {
            return Ok((host::stat(&bind.fd)?, false, false));
        }
        if is_masked {
            return Err(Errno::NOENT);
        }
        let directory = self.directory(parent)?;
        let mut status = host::stat_at(&directory, name)?;
        let mut is_masked = false;
        if FileId::of(&status).device != file_id.device {
            let file = host::open_path(&directory, name)?;
            status = host::stat(&file)?;
            is_masked = self.pseudo_fs.contains(&file, FileId::of(&status))?;
        }
        Ok((status, is_masked, is_writable))
    }

    /// Like [`Self::lookup`], but returns a cacheable negative entry for a name that is missing
    /// from a read-only directory.
    pub fn lookup_or_negative(&mut self, parent: NodeId, name: Name) -> Result<EntryOut> {
        match self.lookup(parent, name) {
            Err(Errno::NOENT) if !self.inodes.get(parent)?.is_writable => {
                Ok(EntryOut { entry_valid: self.timeout_seconds(), ..EntryOut::default() })
            }
            entry => entry,
        }
    }

    /// Counts a lookup of the file at `dentry`, and builds its entry.
    pub fn make_entry(
        &mut self,
        dentry: Dentry,
        status: &Statx,
        is_masked: bool,
        is_in_writable: bool,
    ) -> Result<EntryOut> {
        let file_id = FileId::of(status);
        let is_writable = is_in_writable || self.mounts.is_writable(file_id);
        let mut inode = Inode::new(file_id, is_masked, is_writable);
        let mut attr = self.id_map.attr(status)?;
        if file_id.kind() == FileType::Symlink {
            let (target, hash) =
                symlink::read_target(self.directory(dentry.parent)?, dentry.name.as_c_str())?;
            (attr.size, inode.cached.target) = (target.len() as u64, Some(hash));
        }
        Ok(EntryOut {
            attr,
            nodeid: self.add_lookup(inode, dentry, status)?,
            entry_valid: self.timeout_seconds(),
            attr_valid: self.timeout_seconds(),
            ..EntryOut::default()
        })
    }

    pub fn getattr(&mut self, nodeid: NodeId) -> Result<AttrOut> {
        let status = host::stat(self.resolve(nodeid)?)?;
        let mut attr = self.id_map.attr(&status)?;
        if self.kind(nodeid)? == FileType::Symlink {
            attr.size = self.readlink(nodeid)?.len() as u64;
        }
        Ok(AttrOut { attr_valid: self.timeout_seconds(), attr, ..AttrOut::default() })
    }

    pub fn require_writable(&self, nodeid: NodeId) -> Result<()> {
        if self.inodes.get(nodeid)?.is_writable { Ok(()) } else { Err(Errno::ROFS) }
    }

    /// The parent directory of a name that is about to be created or removed, if that is allowed.
    pub fn writable_parent(&mut self, dentry: &Dentry) -> Result<SharedFd> {
        self.require_writable(dentry.parent)?;
        // As with a real mount point, the name cannot be changed.
        if self.mounts.find_bind(self.inodes.get(dentry.parent)?.file_id, &dentry.name).is_some() {
            return Err(Errno::BUSY);
        }
        self.directory(dentry.parent)
    }

    pub fn statfs(&mut self, nodeid: NodeId) -> Result<StatfsOut> {
        let stats = fs::fstatfs(self.resolve(nodeid)?)?;
        Ok(StatfsOut {
            blocks: stats.f_blocks,
            bfree: stats.f_bfree,
            bavail: stats.f_bavail,
            files: stats.f_files,
            ffree: stats.f_ffree,
            bsize: stats.f_bsize as u32,
            namelen: (stats.f_namelen as u32).min(host::MAX_NAME_LEN as u32),
            frsize: stats.f_frsize as u32,
            ..StatfsOut::default()
        })
    }

    /// A descriptor that refers to the inode. Fails for a masked one, of which only the attributes
    /// may be read.
    pub fn file(&mut self, nodeid: NodeId) -> Result<SharedFd> {
        if self.inodes.get(nodeid)?.is_masked {
            return Err(Errno::ACCESS);
        }
        self.resolve(nodeid)
    }

    pub fn directory(&mut self, nodeid: NodeId) -> Result<SharedFd> {
        if self.kind(nodeid)? != FileType::Directory {
            return Err(Errno::NOTDIR);
        }
        self.file(nodeid)
    }

    pub fn kind(&self, nodeid: NodeId) -> Result<FileType> {
        Ok(self.inodes.get(nodeid)?.file_id.kind())
    }

    /// Finds a descriptor for the inode, reopening it from the nearest ancestor that has one.
    /// Returns ESTALE if the host has renamed or replaced a file on the way, so that Linux looks
    /// the path up again.
    fn resolve(&mut self, nodeid: NodeId) -> Result<SharedFd> {
        let mut steps = Vec::new();
        let mut nearest = nodeid;
        let mut fd = loop {
            let Inode { dentry, file_id, .. } = self.inodes.get(nearest)?;
            let pinned = self.mounts.find(*file_id);
            match (dentry, pinned.or_else(|| self.fds.find(nearest, FdAccess::Path))) {
                (None, _) => break self.root.fd.clone(),
                (_, Some(fd)) => break fd,
                (Some(dentry), None) => steps.push(std::mem::replace(&mut nearest, dentry.parent)),
            }
        };
        for id in steps.into_iter().rev() {
            let step = self.inodes.get(id)?;
            let name = &step.dentry.as_ref().ok_or(Errno::STALE)?.name;
            let file = match host::open_path(fd.as_fd(), name) {
                Err(Errno::NOENT) => Err(Errno::STALE),
                file => file,
            }?;
            if FileId::of(&host::stat(&file)?) != step.file_id {
                return Err(Errno::STALE);
            }
            fd = self.fds.cache(id, FdAccess::Path, file);
        }
        Ok(fd)
    }

    /// How long the guest may cache a name or attributes.
    fn timeout_seconds(&self) -> u64 {
        match self.cache_policy {
            CachePolicy::Always => 60,
            CachePolicy::CloseToOpen => 1,
        }
    }
}

//! Operations that change a directory: CREATE, TMPFILE, MKDIR, MKNOD, SYMLINK, LINK, UNLINK, RMDIR
//! and RENAME.

use std::ffi::CStr;
use std::os::fd::AsFd;

use fuse::{CreateIn, CreateOut, EntryOut};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::PassthroughFs;
use super::file::OpenRequest;
use super::setattr::sanitize_mode;
use crate::fs::host::{self, FileId, Name};
use crate::fs::inode::fd_table::FdAccess;
use crate::fs::inode::store::{Dentry, NodeId};

/// The guest user and group that a request comes from.
#[derive(Clone, Copy)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
}

impl PassthroughFs {
    pub fn create(
        &mut self,
        dentry: Dentry,
        args: CreateIn,
        creds: Credentials,
    ) -> Result<CreateOut> {
        let request = OpenRequest::new(args.flags)?;
        let mode = sanitize_mode(args.mode, FileType::RegularFile);
        // O_EXCL ensures that this never opens an existing symbolic link or FIFO.
        let flags = request.flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let created =
            fs::openat(self.writable_parent(&dentry)?, dentry.name.as_c_str(), flags, mode);
        let (entry, open) = match created {
            Ok(file) => {
                let entry = self.finish_create(dentry, &file, Some(mode), creds)?;
                (entry, self.register_open(entry.nodeid, file, request))
            }
            Err(Errno::EXIST) if args.flags & OFlags::EXCL.bits() == 0 => {
                let entry = self.lookup(dentry.parent, dentry.name)?;
                (entry, self.open_existing(entry.nodeid, request))
            }
            Err(error) => return Err(error),
        };
        Ok(CreateOut { entry, open: open.inspect_err(|_| self.forget(entry.nodeid, 1))? })
    }

    /// Creates an unnamed file, for `O_TMPFILE`.
    pub fn tmpfile(
        &mut self,
        parent: NodeId,
        args: CreateIn,
        creds: Credentials,
    ) -> Result<CreateOut> {
        let request = OpenRequest::new(args.flags)?;
        let mode = sanitize_mode(args.mode, FileType::RegularFile);
        let forbids_link = OFlags::from_bits_retain(args.flags) & OFlags::EXCL;
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC | forbids_link;
        let file = fs::openat(self.directory(parent)?, c".", flags, mode)?;
        // The name is a placeholder. Like a deleted file, this is reached only through its
        // descriptor.
        let dentry = Dentry { parent, name: Name::new(c"(unnamed)")? };
        let entry = self.finish_create(dentry, &file, Some(mode), creds)?;
        let open = self.register_open(entry.nodeid, file, request);
        Ok(CreateOut { entry, open: open.inspect_err(|_| self.forget(entry.nodeid, 1))? })
    }

    pub fn mkdir(&mut self, dentry: Dentry, mode: u32, creds: Credentials) -> Result<EntryOut> {
        let directory = self.writable_parent(&dentry)?;
        let mode = sanitize_mode(mode, FileType::Directory);
        fs::mkdirat(&directory, dentry.name.as_c_str(), mode)?;
        let file = host::open_path(directory, &dentry.name)?;
        self.finish_create(dentry, file, Some(mode), creds)
    }

    pub fn mknod(&mut self, dentry: Dentry, mode: u32, creds: Credentials) -> Result<EntryOut> {
        let kind = FileType::from_raw_mode(mode);
        if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
            return Err(Errno::PERM);
        }
        let directory = self.writable_parent(&dentry)?;
        let mode = sanitize_mode(mode, kind);
        fs::mknodat(&directory, dentry.name.as_c_str(), kind, mode, 0)?;
        let file = host::open_path(directory, &dentry.name)?;
        self.finish_create(dentry, file, Some(mode), creds)
    }

    pub fn symlink(
        &mut self,
        dentry: Dentry,
        target: &CStr,
        creds: Credentials,
    ) -> Result<EntryOut> {
        let directory = self.writable_parent(&dentry)?;
        fs::symlinkat(target, &directory, dentry.name.as_c_str())?;
        let file = host::open_path(directory, &dentry.name)?;
        self.finish_create(dentry, file, None, creds)
    }

    pub fn link(&mut self, nodeid: NodeId, dentry: Dentry) -> Result<EntryOut> {
        self.require_writable(nodeid)?;
        let (file, directory) = (self.file(nodeid)?, self.writable_parent(&dentry)?);
        let name = dentry.name.as_c_str();
        fs::linkat(CWD, host::proc_path(&file), directory, name, AtFlags::SYMLINK_FOLLOW)?;
        self.lookup(dentry.parent, dentry.name)
    }

    pub fn remove(&mut self, dentry: Dentry, flags: AtFlags) -> Result<()> {
        _ = self.cache_fd_before_unlink(&dentry);
        fs::unlinkat(self.writable_parent(&dentry)?, dentry.name.as_c_str(), flags)
    }

    pub fn rename(&mut self, from: Dentry, to: Dentry, flags: u32) -> Result<()> {
        let flags = RenameFlags::from_bits_retain(flags);
        // RENAME_WHITEOUT would create a device node.
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let (source, target) = (self.writable_parent(&from)?, self.writable_parent(&to)?);
        _ = self.cache_fd_before_unlink(&to);
        fs::renameat_with(&source, from.name.as_c_str(), &target, to.name.as_c_str(), flags)?;
        for dentry in [to, from] {
            if let Some(nodeid) = self.nodeid_at(&dentry) {
                // The rename has succeeded. If this fails, the next lookup updates the inode.
                _ = self.inodes.set_dentry(nodeid, dentry);
            }
        }
        Ok(())
    }

    fn nodeid_at(&mut self, dentry: &Dentry) -> Option<NodeId> {
        let status = host::stat_at(self.directory(dentry.parent).ok()?, &dentry.name).ok()?;
        self.inodes.find(FileId::of(&status), true)
    }

    /// Caches a descriptor for a file that is about to be unlinked. The guest will still write its
    /// times back, and would report a failure at the next `syncfs`, or `close` of another link to it.
    /// The descriptor of an open file would not do, since that may be released first.
    fn cache_fd_before_unlink(&mut self, dentry: &Dentry) -> Result<()> {
        let file = host::open_path(self.directory(dentry.parent)?.as_fd(), &dentry.name)?;
        if let Some(nodeid) = self.inodes.find(FileId::of(&host::stat(&file)?), true) {
            self.inodes.set_dentry(nodeid, dentry.clone())?;
            self.fds.cache(nodeid, FdAccess::Path, file);
        }
        Ok(())
    }

    /// Sets a new file's owner and mode, as far as the host permits, and returns its entry.
    fn finish_create(
        &mut self,
        dentry: Dentry,
        file: impl AsFd,
        mode: Option<Mode>,
        creds: Credentials,
    ) -> Result<EntryOut> {
        let mut status = host::stat(&file)?;
        if creds.uid != 0 {
            let (uid, gid) = (self.id_map.host_uid(creds.uid), self.id_map.host_gid(creds.gid));
            _ = fs::chownat(&file, c"", uid, gid, AtFlags::EMPTY_PATH);
            status = host::stat(&file)?;
        }
        // The guest has applied its own umask, so restore the bits that ours has cleared.
        let actual = Mode::from_raw_mode(status.stx_mode.into());
        if let Some(mode) = mode.filter(|&mode| !actual.contains(mode)) {
            _ = fs::chmod(host::proc_path(&file), actual | mode);
            status = host::stat(&file)?;
        }
        self.inodes.unhash(FileId::of(&status), true);
        self.make_entry(dentry, &status, false, true)
    }
}

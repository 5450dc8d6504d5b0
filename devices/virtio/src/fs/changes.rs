//! Making, moving and removing files, and changing their attributes.

use std::ffi::CStr;
use std::os::fd::AsFd;

use fuse::{AttrOut, Changes, CreateIn, CreateOut, EntryOut, SetattrIn};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps};
use rustix::io::{Errno, Result};

use super::contents::Opening;
use super::host::{self, Identity, Name};
use super::nodes::{NodeId, Place};
use super::share::Share;

/// The guest's user on whose behalf a file is made.
#[derive(Clone, Copy)]
pub struct Maker {
    pub uid: u32,
    pub gid: u32,
}

impl Share {
    pub fn create(&mut self, place: Place, args: CreateIn, maker: Maker) -> Result<CreateOut> {
        let opening = Opening::new(args.flags)?;
        let mode = permissions(args.mode, FileType::RegularFile);
        // With O_EXCL, this opens nothing that is there already, be it a link or a FIFO.
        let flags = opening.flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let made =
            fs::openat(self.directory_to_change(&place)?, place.name.as_c_str(), flags, mode);
        let (entry, open) = match made {
            Ok(file) => {
                let entry = self.adopt(place, &file, Some(mode), maker)?;
                (entry, self.hold(entry.node, file, opening))
            }
            Err(Errno::EXIST) if args.flags & OFlags::EXCL.bits() == 0 => {
                let entry = self.lookup(place.parent, place.name)?;
                (entry, self.open_existing(entry.node, opening))
            }
            Err(error) => return Err(error),
        };
        Ok(CreateOut { entry, open: open.inspect_err(|_| self.forget(entry.node, 1))? })
    }

    /// Makes a file that has no name, for `O_TMPFILE`.
    pub fn create_unnamed(
        &mut self,
        parent: NodeId,
        args: CreateIn,
        maker: Maker,
    ) -> Result<CreateOut> {
        let opening = Opening::new(args.flags)?;
        let mode = permissions(args.mode, FileType::RegularFile);
        let stays_unnamed = OFlags::from_bits_retain(args.flags) & OFlags::EXCL;
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC | stays_unnamed;
        let file = fs::openat(self.directory(parent)?, c".", flags, mode)?;
        // Like a deleted file, it is reached only through its descriptor.
        let place = Place { parent, name: Name::new(c"(unnamed)")? };
        let entry = self.adopt(place, &file, Some(mode), maker)?;
        let open = self.hold(entry.node, file, opening);
        Ok(CreateOut { entry, open: open.inspect_err(|_| self.forget(entry.node, 1))? })
    }

    pub fn make_directory(&mut self, place: Place, mode: u32, maker: Maker) -> Result<EntryOut> {
        let directory = self.directory_to_change(&place)?;
        let mode = permissions(mode, FileType::Directory);
        fs::mkdirat(&directory, place.name.as_c_str(), mode)?;
        let file = host::open_path(directory, &place.name)?;
        self.adopt(place, file, Some(mode), maker)
    }

    pub fn make_node(&mut self, place: Place, mode: u32, maker: Maker) -> Result<EntryOut> {
        let kind = FileType::from_raw_mode(mode);
        if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
            return Err(Errno::PERM);
        }
        let directory = self.directory_to_change(&place)?;
        let mode = permissions(mode, kind);
        fs::mknodat(&directory, place.name.as_c_str(), kind, mode, 0)?;
        let file = host::open_path(directory, &place.name)?;
        self.adopt(place, file, Some(mode), maker)
    }

    pub fn make_symlink(&mut self, place: Place, target: &CStr, maker: Maker) -> Result<EntryOut> {
        let directory = self.directory_to_change(&place)?;
        fs::symlinkat(target, &directory, place.name.as_c_str())?;
        let file = host::open_path(directory, &place.name)?;
        self.adopt(place, file, None, maker)
    }

    pub fn link(&mut self, node: NodeId, place: Place) -> Result<EntryOut> {
        self.require_writable(node)?;
        let (file, directory) = (self.file(node)?, self.directory_to_change(&place)?);
        let name = place.name.as_c_str();
        fs::linkat(CWD, host::path_of(&file), directory, name, AtFlags::SYMLINK_FOLLOW)?;
        self.lookup(place.parent, place.name)
    }

    pub fn remove(&mut self, place: Place, flags: AtFlags) -> Result<()> {
        self.keep_in_reach(&place);
        fs::unlinkat(self.directory_to_change(&place)?, place.name.as_c_str(), flags)
    }

    pub fn rename(&mut self, from: Place, to: Place, flags: u32) -> Result<()> {
        let flags = RenameFlags::from_bits_retain(flags);
        // The other flag would leave a device node behind.
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let (source, target) = (self.directory_to_change(&from)?, self.directory_to_change(&to)?);
        self.keep_in_reach(&to);
        fs::renameat_with(&source, from.name.as_c_str(), &target, to.name.as_c_str(), flags)?;
        for place in [to, from] {
            if let Some(node) = self.node_at(&place) {
                // The rename is done. A node that cannot follow is found again by its next lookup.
                _ = self.nodes.relocate(node, place);
            }
        }
        Ok(())
    }

    pub fn set_attributes(&mut self, node: NodeId, new: SetattrIn) -> Result<AttrOut> {
        self.modify(node, |share| share.apply(node, new))?;
        self.attributes(node)
    }

    fn apply(&mut self, node: NodeId, new: SetattrIn) -> Result<()> {
        let changes = Changes::from(new.changes);
        let file = self.file(node)?;
        if changes.uid() || changes.gid() {
            let uid = self.numbering.host_uid(new.uid).filter(|_| changes.uid());
            let gid = self.numbering.host_gid(new.gid).filter(|_| changes.gid());
            fs::chownat(&file, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if changes.size() {
            self.truncate(node, new.size)?;
            if changes.clears_set_id() {
                self.clear_set_id(node)?;
            }
        }
        if changes.mode() {
            match self.kind(node)? {
                FileType::Symlink => return Err(Errno::OPNOTSUPP),
                kind => fs::chmod(host::path_of(&file), permissions(new.mode, kind))?,
            }
        }
        // After a link or a rename, the guest writes back the time that it has. The host's may be
        // newer.
        let is_echo = !changes.atime()
            && !changes.size()
            && self.nodes.get(node)?.view.has_mtime(new.seconds[1], new.nanoseconds[1]);
        if (changes.atime() || changes.mtime()) && !is_echo {
            set_times(&host::path_of(&file), new)?;
        }
        Ok(())
    }

    /// For a guest's user who may not keep these bits. The host does it by itself, unless we are root.
    pub fn clear_set_id(&mut self, node: NodeId) -> Result<()> {
        let file = self.file(node)?;
        let mode = Mode::from_raw_mode(host::status(&file)?.stx_mode.into());
        let group = if mode.contains(Mode::XGRP) { Mode::SGID } else { Mode::empty() };
        if mode.intersects(Mode::SUID | group) {
            _ = fs::chmod(host::path_of(&file), mode - Mode::SUID - group);
        }
        Ok(())
    }

    fn node_at(&mut self, place: &Place) -> Option<NodeId> {
        let status = host::status_at(self.directory(place.parent).ok()?, &place.name).ok()?;
        self.nodes.find(Identity::of(&status), true)
    }

    /// Caches a descriptor for a file that is about to lose its name. The guest will write back
    /// its times, and would report a failure to whoever next closes another link to it.
    fn keep_in_reach(&mut self, place: &Place) {
        if let Some(node) = self.node_at(place) {
            _ = self.nodes.relocate(node, place.clone()).and_then(|()| self.file(node));
        }
    }

    /// Finishes a new file and introduces it. Both touches are left out where the host refuses.
    fn adopt(
        &mut self,
        place: Place,
        file: impl AsFd,
        mode: Option<Mode>,
        maker: Maker,
    ) -> Result<EntryOut> {
        let mut status = host::status(&file)?;
        if maker.uid != 0 {
            let (uid, gid) =
                (self.numbering.host_uid(maker.uid), self.numbering.host_gid(maker.gid));
            _ = fs::chownat(&file, c"", uid, gid, AtFlags::EMPTY_PATH);
            status = host::status(&file)?;
        }
        // The guest has applied its umask. Ours is not to apply as well.
        let actual = Mode::from_raw_mode(status.stx_mode.into());
        if let Some(mode) = mode.filter(|&mode| !actual.contains(mode)) {
            _ = fs::chmod(host::path_of(&file), actual | mode);
            status = host::status(&file)?;
        }
        self.nodes.supersede(Identity::of(&status), true);
        self.enter(place, &status, false, true)
    }
}

fn set_times(path: &str, new: SetattrIn) -> Result<()> {
    let changes = Changes::from(new.changes);
    let set = |[atime, mtime]: [Timespec; 2]| {
        let times = Timestamps { last_access: atime, last_modification: mtime };
        fs::utimensat(CWD, path, &times, AtFlags::empty())
    };
    let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
    let time = |index: usize, is_set, is_now| match (is_set, is_now) {
        (false, _) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        (true, true) => now,
        _ => Timespec { tv_sec: new.seconds[index], tv_nsec: new.nanoseconds[index].into() },
    };
    let atime = time(0, changes.atime(), changes.atime_is_now());
    match set([atime, time(1, changes.mtime(), changes.mtime_is_now())]) {
        // Only a file's owner may name a time, yet the guest names one for each write and `touch`.
        Err(Errno::PERM) if changes.atime_is_now() => set([now; 2]),
        Err(Errno::PERM) if !changes.atime() => Ok(()),
        outcome => outcome,
    }
}

/// A guest may not leave programs on the host that run with the caller's rights for anyone.
fn permissions(mode: u32, kind: FileType) -> Mode {
    let mode = Mode::from_raw_mode(mode);
    if kind == FileType::Directory { mode } else { mode - Mode::SUID - Mode::SGID }
}

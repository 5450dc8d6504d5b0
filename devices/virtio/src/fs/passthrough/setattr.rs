//! SETATTR: changes to a file's owner, size, mode and times.

use fuse::{AttrOut, SetattrIn, SetattrValid};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, Timespec, Timestamps};
use rustix::io::{Errno, Result};

use super::PassthroughFs;
use crate::fs::host;
use crate::fs::inode::store::NodeId;

impl PassthroughFs {
    pub fn setattr(&mut self, nodeid: NodeId, new: SetattrIn) -> Result<AttrOut> {
        self.modify(nodeid, |share| share.apply_setattr(nodeid, new))?;
        self.getattr(nodeid)
    }

    fn apply_setattr(&mut self, nodeid: NodeId, new: SetattrIn) -> Result<()> {
        let valid = SetattrValid::from(new.valid);
        let file = self.file(nodeid)?;
        if valid.uid() || valid.gid() {
            let uid = self.id_map.host_uid(new.uid).filter(|_| valid.uid());
            let gid = self.id_map.host_gid(new.gid).filter(|_| valid.gid());
            fs::chownat(&file, c"", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if valid.size() {
            self.truncate(nodeid, new.size)?;
            if valid.kill_suidgid() {
                self.kill_suidgid(nodeid)?;
            }
        }
        if valid.mode() {
            match self.kind(nodeid)? {
                FileType::Symlink => return Err(Errno::OPNOTSUPP),
                kind => fs::chmod(host::proc_path(&file), sanitize_mode(new.mode, kind))?,
            }
        }
        // After a link or a rename, Linux writes its cached mtime back unchanged. Ignore that,
        // since the host's may be newer.
        let is_unchanged_mtime = !valid.atime()
            && !valid.size()
            && self.inodes.get(nodeid)?.cached.has_mtime(new.seconds[1], new.nanoseconds[1]);
        if (valid.atime() || valid.mtime()) && !is_unchanged_mtime {
            set_times(&host::proc_path(&file), new)?;
        }
        Ok(())
    }

    /// Clears the set-ID bits after a write by an unprivileged guest user. The host's kernel does
    /// so itself, unless ptvmm runs as root.
    pub fn kill_suidgid(&mut self, nodeid: NodeId) -> Result<()> {
        let file = self.file(nodeid)?;
        let mode = Mode::from_raw_mode(host::stat(&file)?.stx_mode.into());
        let group = if mode.contains(Mode::XGRP) { Mode::SGID } else { Mode::empty() };
        if mode.intersects(Mode::SUID | group) {
            _ = fs::chmod(host::proc_path(&file), mode - Mode::SUID - group);
        }
        Ok(())
    }
}

fn set_times(path: &str, new: SetattrIn) -> Result<()> {
    let valid = SetattrValid::from(new.valid);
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
    let atime = time(0, valid.atime(), valid.atime_now());
    match set([atime, time(1, valid.mtime(), valid.mtime_now())]) {
        // Only a file's owner may set explicit times, but the guest sends them for every write and
        // `touch`.
        Err(Errno::PERM) if valid.atime_now() => set([now; 2]),
        Err(Errno::PERM) if !valid.atime() => Ok(()),
        outcome => outcome,
    }
}

/// Strips the set-ID bits from all but directories, so that a guest cannot leave a program on the
/// host that gives other users the caller's privileges.
pub fn sanitize_mode(mode: u32, kind: FileType) -> Mode {
    let mode = Mode::from_raw_mode(mode);
    if kind == FileType::Directory { mode } else { mode - Mode::SUID - Mode::SGID }
}

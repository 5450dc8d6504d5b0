//! Close-to-open consistency: revalidates the guest's cached view of a file at LOOKUP and OPEN.
//!
//! With a writeback cache, Linux trusts only its own size and times for a regular file, and
//! virtio-fs has no invalidation message. So a file that the host has changed gets a new node ID,
//! for which the guest has nothing cached. A file that stays open is refreshed by [the
//! agent](super::agent) instead.

use std::collections::VecDeque;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::fs::host::{self, FileId};
use crate::fs::inode::store::{Dentry, Inode, NodeId};
use crate::fs::passthrough::write::AppendGap;
use crate::fs::passthrough::{CachePolicy, PassthroughFs};

/// Twice the longest tick of the coarse clock that Linux uses for file times.
const CLOCK_TICK: Duration = Duration::from_millis(20);

const MAX_RETRIES: usize = 256;

/// Seconds and nanoseconds.
type Time = (i64, u32);

fn mtime_of(status: &Statx) -> Time {
    (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec)
}

/// The attributes that the guest has cached for a file.
#[derive(Default, Serialize, Deserialize, Clone, Debug)]
pub struct GuestCache {
    /// The host's mtime at the guest's lookup or last change. `None` unless the guest trusts its
    /// own attributes, as it does for regular files under a writeback cache.
    mtime: Option<Time>,
    /// The guest's idea of the size, not counting data that is still in its dirty pages.
    size: u64,
    /// The ctime at the last open, if it was old enough to be reliable.
    ctime: Option<Duration>,
    /// The hash of a [symbolic link](super::symlink)'s target.
    pub target: Option<u64>,
    /// Whether there has been a write since the last FLUSH.
    pub is_written: bool,
    pub gaps: Vec<AppendGap>,
}

impl GuestCache {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn set_size(&mut self, size: u64) {
        self.size = size;
        self.gaps = Vec::new();
    }

    pub fn extend_to(&mut self, end: u64) {
        self.size = self.size.max(end);
    }

    pub fn has_mtime(&self, seconds: i64, nanoseconds: u32) -> bool {
        self.mtime == Some((seconds, nanoseconds))
    }

    pub fn set_mtime(&mut self, seconds: i64, nanoseconds: u32) {
        self.mtime = Some((seconds, nanoseconds));
    }

    /// Whether the host has changed the size or the mtime without the guest knowing.
    pub fn differs_from(&self, status: &Statx) -> bool {
        self.mtime.is_some_and(|mtime| mtime != mtime_of(status) || self.size != status.stx_size)
    }

    /// Records the ctime, and returns whether the pages cached since the last call are still valid.
    /// A ctime within the current clock tick proves nothing, since the next change may get the same
    /// one.
    pub fn revalidate_pages(&mut self, status: &Statx) -> bool {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        let ctime = u64::try_from(status.stx_ctime.tv_sec)
            .ok()
            .map(|seconds| Duration::new(seconds, status.stx_ctime.tv_nsec))
            .filter(|&ctime| now.saturating_sub(ctime) > CLOCK_TICK);
        std::mem::replace(&mut self.ctime, ctime) == ctime && ctime.is_some()
    }
}

/// The guest threads whose OPEN has failed with ESTALE, and which are about to retry it.
#[derive(Default)]
pub struct EstaleRetries(VecDeque<u32>);

impl EstaleRetries {
    /// Removes the thread, and returns whether it was retrying.
    pub fn end(&mut self, pid: u32) -> bool {
        self.0.iter().position(|&it| it == pid).and_then(|at| self.0.remove(at)).is_some()
    }

    fn begin(&mut self, pid: u32) {
        self.0.truncate(MAX_RETRIES - 1);
        self.0.push_front(pid);
    }
}

impl PassthroughFs {
    /// Counts one lookup of a file. It gets a new node ID if the guest's cache of the old one is
    /// stale.
    pub fn add_lookup(
        &mut self,
        mut found: Inode,
        dentry: Dentry,
        status: &Statx,
    ) -> Result<NodeId> {
        let known = self.inodes.find(found.file_id, found.is_writable);
        let has_other_target = |nodeid| {
            self.inodes.get(nodeid).is_ok_and(|it| it.cached.target != found.cached.target)
        };
        if known.is_some_and(|nodeid| self.is_stale(nodeid, status) || has_other_target(nodeid)) {
            self.inodes.unhash(found.file_id, found.is_writable);
        }
        if self.cache_policy == CachePolicy::CloseToOpen
            && found.file_id.kind() == FileType::RegularFile
        {
            (found.cached.mtime, found.cached.size) = (Some(mtime_of(status)), status.stx_size);
        }
        self.inodes.add_lookup(found, dentry)
    }

    /// Fails an OPEN with ESTALE if the host has changed, removed or replaced the file. Linux then
    /// looks the path up again and retries once. The retry always passes, or a file that the host
    /// keeps writing could never be opened, nor a deleted one through `/proc`.
    pub fn revalidate_open(&mut self, nodeid: NodeId, pid: u32) -> Result<()> {
        if self.estale_retries.end(pid)
            || self.stat_by_name(nodeid).is_some_and(|status| !self.is_stale(nodeid, &status))
        {
            return Ok(());
        }
        self.estale_retries.begin(pid);
        Err(Errno::STALE)
    }

    /// Runs a change that the guest has asked for, and records the resulting mtime so that it is
    /// not mistaken for a change by the host.
    pub fn modify<T>(
        &mut self,
        nodeid: NodeId,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let file = self.file(nodeid)?;
        let before = mtime_of(&host::stat(&file)?);
        let outcome = change(self);
        let cached = &mut self.inodes.get_mut(nodeid)?.cached;
        if cached.mtime == Some(before) {
            cached.mtime = Some(mtime_of(&host::stat(&file)?));
        }
        outcome
    }

    /// Stats the file by its parent and name. `None` if that name no longer refers to it.
    pub fn stat_by_name(&mut self, nodeid: NodeId) -> Option<Statx> {
        let Inode { file_id, dentry, .. } = self.inodes.get(nodeid).ok()?;
        let (file_id, dentry) = (*file_id, dentry.clone());
        let status = match (self.mounts.find(file_id), dentry) {
            (None, Some(dentry)) => {
                host::stat_at(self.directory(dentry.parent).ok()?, &dentry.name)
            }
            _ => host::stat(self.file(nodeid).ok()?),
        };
        status.ok().filter(|status| FileId::of(status) == file_id)
    }

    /// A file that the guest has open for writing is never stale, since the guest may hold dirty
    /// pages of it.
    fn is_stale(&self, nodeid: NodeId, status: &Statx) -> bool {
        self.inodes.get(nodeid).is_ok_and(|inode| inode.cached.differs_from(status))
            && !self.fds.has_writer(nodeid)
    }
}

//! Keeps the guest's caches of a writable share true to the host: close-to-open consistency.
//!
//! With a write-back cache, Linux believes only its own size and times of a regular file, and
//! virtio-fs has no way to tell it better. So a file that the host has changed becomes a new node,
//! of which the guest knows nothing yet.

use std::collections::VecDeque;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::Access;
use super::host::{self, Identity};
use super::nodes::{NodeId, Place};
use super::share::Share;

/// Twice the longest tick of the clock with which Linux stamps files.
const CLOCK_TICK: Duration = Duration::from_millis(20);

const MAX_RETRIES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    size: u64,
    mtime: (i64, u32),
}

impl Stamp {
    fn of(status: &Statx) -> Self {
        Self { size: status.stx_size, mtime: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec) }
    }
}

/// What the guest knows of a file.
#[derive(Default)]
pub struct View {
    /// The file as the guest found it or has made it, if the guest keeps that to itself.
    stamp: Option<Stamp>,
    /// The time of the file's last change as of its last open.
    ctime: Option<Duration>,
}

impl View {
    pub fn has_mtime(&self, seconds: i64, nanoseconds: u32) -> bool {
        self.stamp.is_some_and(|stamp| stamp.mtime == (seconds, nanoseconds))
    }

    /// Notes an open, and tells whether the pages cached since the last one are still good. A time
    /// that has only just passed proves nothing, since the next change may get the same.
    pub fn keeps_pages(&mut self, status: &Statx) -> bool {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        let ctime = u64::try_from(status.stx_ctime.tv_sec)
            .ok()
            .map(|seconds| Duration::new(seconds, status.stx_ctime.tv_nsec))
            .filter(|&ctime| now.saturating_sub(ctime) > CLOCK_TICK);
        std::mem::replace(&mut self.ctime, ctime) == ctime && ctime.is_some()
    }
}

/// The guest's threads that have been told to look a file up again.
#[derive(Default)]
pub struct Retries(VecDeque<u32>);

impl Share {
    /// Counts one lookup of a file, under a new node if the old one is outdated.
    pub fn remember(&mut self, place: Place, status: &Statx, is_sealed: bool) -> Result<NodeId> {
        let identity = Identity::of(status);
        if self.nodes.find(identity).is_some_and(|node| self.is_outdated(node, status)) {
            self.nodes.supersede(identity);
        }
        let node = self.nodes.remember(identity, place, is_sealed)?;
        if self.access == Access::ReadWrite && identity.kind() == FileType::RegularFile {
            self.nodes.get_mut(node)?.view.stamp.get_or_insert(Stamp::of(status));
        }
        Ok(node)
    }

    /// Refuses to open an outdated node, at which Linux looks the path up and tries once more.
    /// That try is let through, or a file that the host keeps writing could never be opened.
    pub fn require_current(&mut self, node: NodeId, thread: u32) -> Result<()> {
        if let Some(index) = self.retries.0.iter().position(|&told| told == thread) {
            self.retries.0.remove(index);
            return Ok(());
        }
        let status = host::status(self.file(node)?)?;
        if !self.is_outdated(node, &status) {
            return Ok(());
        }
        self.retries.0.truncate(MAX_RETRIES - 1);
        self.retries.0.push_front(thread);
        Err(Errno::STALE)
    }

    /// Makes a change for the guest, which therefore does not outdate the node.
    pub fn modify<T>(
        &mut self,
        node: NodeId,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let file = self.file(node)?;
        let before = Stamp::of(&host::status(&file)?);
        let outcome = change(self);
        let view = &mut self.nodes.get_mut(node)?.view;
        if view.stamp == Some(before) {
            view.stamp = Some(Stamp::of(&host::status(&file)?));
        }
        outcome
    }

    /// A file that the guest has open for writing stays as it is: some of it may be only there.
    fn is_outdated(&self, node: NodeId, status: &Statx) -> bool {
        let stamp = self.nodes.get(node).ok().and_then(|node| node.view.stamp);
        stamp.is_some_and(|stamp| stamp != Stamp::of(status)) && !self.descriptors.has_writer(node)
    }
}

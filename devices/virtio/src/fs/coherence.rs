//! Keeps the guest's caches true to the host as it opens files: close-to-open consistency.
//!
//! With a write-back cache, Linux believes only its own size and times of a regular file, and
//! virtio-fs has no way to tell it better. So a file that the host has changed becomes a new node,
//! of which the guest knows nothing yet. A file that stays open needs [the agent](super::agent).

use std::collections::VecDeque;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::host::{self, Identity};
use super::nodes::{Node, NodeId, Place};
use super::share::{Caching, Share};
use super::writing::Gap;

/// Twice the longest tick of the clock with which Linux stamps files.
const CLOCK_TICK: Duration = Duration::from_millis(20);

const MAX_RETRIES: usize = 256;

/// Seconds and nanoseconds.
type Time = (i64, u32);

fn mtime_of(status: &Statx) -> Time {
    (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec)
}

/// What the guest knows of a file.
#[derive(Default)]
pub struct View {
    /// As the guest found it or has made it, if the guest keeps that to itself.
    mtime: Option<Time>,
    /// The guest's size, less what is still in its dirty pages.
    size: u64,
    /// The time of the file's last change as of its last open.
    ctime: Option<Duration>,
    /// Whether the host has taken data since it last was asked for errors.
    pub is_written: bool,
    pub gaps: Vec<Gap>,
}

impl View {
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

    /// Whether the host has changed the file unknown to the guest.
    pub fn differs_from(&self, status: &Statx) -> bool {
        self.mtime.is_some_and(|mtime| mtime != mtime_of(status) || self.size != status.stx_size)
    }

    /// Tells whether the pages cached since the last call are still good. A time that has only just
    /// passed proves nothing, since the next change may get the same.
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

impl Retries {
    /// Tells whether the thread is on its second try, which ends with this request.
    pub fn end(&mut self, thread: u32) -> bool {
        self.0.iter().position(|&told| told == thread).and_then(|at| self.0.remove(at)).is_some()
    }

    fn begin(&mut self, thread: u32) {
        self.0.truncate(MAX_RETRIES - 1);
        self.0.push_front(thread);
    }
}

impl Share {
    /// Counts one lookup of a file, under a new node if the old one is outdated.
    pub fn remember(&mut self, mut found: Node, place: Place, status: &Statx) -> Result<NodeId> {
        let known = self.nodes.find(found.identity, found.is_writable);
        if known.is_some_and(|node| self.is_outdated(node, status)) {
            self.nodes.supersede(found.identity, found.is_writable);
        }
        if self.caching == Caching::CloseToOpen && found.identity.kind() == FileType::RegularFile {
            (found.view.mtime, found.view.size) = (Some(mtime_of(status)), status.stx_size);
        }
        self.nodes.remember(found, place)
    }

    /// Refuses to open a node that is outdated, or that the host has removed or replaced. Linux then
    /// looks the path up and tries once more. That try is let through, or a file that the host keeps
    /// writing could never be opened, nor a deleted one through `/proc`.
    pub fn require_current(&mut self, node: NodeId, thread: u32) -> Result<()> {
        if self.retries.end(thread)
            || self.status_by_name(node).is_some_and(|status| !self.is_outdated(node, &status))
        {
            return Ok(());
        }
        self.retries.begin(thread);
        Err(Errno::STALE)
    }

    /// Makes a change for the guest, whose new time therefore does not outdate the node.
    pub fn modify<T>(
        &mut self,
        node: NodeId,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let file = self.file(node)?;
        let before = mtime_of(&host::status(&file)?);
        let outcome = change(self);
        let view = &mut self.nodes.get_mut(node)?.view;
        if view.mtime == Some(before) {
            view.mtime = Some(mtime_of(&host::status(&file)?));
        }
        outcome
    }

    /// The file's status, if the name by which the guest knows it still leads to it.
    fn status_by_name(&mut self, node: NodeId) -> Option<Statx> {
        let Node { identity, place, .. } = self.nodes.get(node).ok()?;
        let (identity, place) = (*identity, place.clone());
        let status = match (self.anchors.find(identity), place) {
            (None, Some(place)) => host::status_at(self.directory(place.parent).ok()?, &place.name),
            _ => host::status(self.file(node).ok()?),
        };
        status.ok().filter(|status| Identity::of(status) == identity)
    }

    /// A file that the guest has open for writing stays as it is: some of it may be only there.
    fn is_outdated(&self, node: NodeId, status: &Statx) -> bool {
        self.nodes.get(node).is_ok_and(|node| node.view.differs_from(status))
            && !self.descriptors.has_writer(node)
    }
}

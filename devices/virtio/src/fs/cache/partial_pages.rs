//! Pages of which the guest has locked only a part.
//!
//! The guest writes back whole pages, but a host process may be changing the rest of the page under
//! its own lock. So the server keeps a copy of what the guest read, and writes only the bytes that
//! differ from it.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;

use rustix::io::Result;

use crate::fs::inode::store::NodeId;
use crate::fs::lock::ranges::ByteRange;
use crate::fs::passthrough::write::require_progress;

const PAGE: u64 = 4096;
/// Pages beyond this limit are written back whole.
const MAX_PAGES: usize = 4096;

/// The copies, by file and page offset. A page that the guest has not read yet has an empty copy.
#[derive(Default)]
pub struct PartialPages(HashMap<NodeId, BTreeMap<u64, Vec<u8>>>);

impl PartialPages {
    /// Tracks the pages at the edges of a new lock on a file of `size` bytes. Returns whether any
    /// is new, in which case the guest must read it again.
    pub fn add(&mut self, nodeid: NodeId, range: ByteRange, size: u64) -> bool {
        let mut is_new = false;
        for edge in [range.start, range.end].into_iter().filter(|edge| edge % PAGE != 0) {
            let page = edge - edge % PAGE;
            if page < size && self.0.values().map(BTreeMap::len).sum::<usize>() < MAX_PAGES {
                self.0.entry(nodeid).or_default().entry(page).or_insert_with(|| {
                    is_new = true;
                    Vec::new()
                });
            }
        }
        is_new
    }

    pub fn has_any(&self, nodeid: NodeId) -> bool {
        self.0.contains_key(&nodeid)
    }

    pub fn remove(&mut self, nodeid: NodeId) {
        self.0.remove(&nodeid);
    }

    /// Discards the copies, after the guest has changed the file other than by writeback.
    pub fn discard_contents(&mut self, nodeid: NodeId) {
        self.0.get_mut(&nodeid).into_iter().flat_map(BTreeMap::values_mut).for_each(Vec::clear);
    }

    /// Records that the guest's page cache holds `bytes` at `offset`.
    pub fn record_contents(&mut self, nodeid: NodeId, offset: u64, bytes: &[u8]) {
        let Some(pages) = self.0.get_mut(&nodeid) else { return };
        for (&page, copy) in pages.range_mut(offset..offset.saturating_add(bytes.len() as u64)) {
            let rest = &bytes[(page - offset) as usize..];
            *copy = rest[..rest.len().min(PAGE as usize)].into();
        }
    }

    /// Writes those of `bytes` that differ from the copies, or that have no copy.
    pub fn write(
        &mut self,
        nodeid: NodeId,
        file: &OwnedFd,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let mut is_changed = vec![true; bytes.len()];
        let end = offset.saturating_add(bytes.len() as u64);
        for (&page, copy) in self.0.get(&nodeid).into_iter().flat_map(|it| it.range(offset..end)) {
            for (at, old) in ((page - offset) as usize..bytes.len()).zip(copy) {
                is_changed[at] = bytes[at] != *old;
            }
        }
        let mut at = 0;
        for run in is_changed.chunk_by(bool::eq) {
            let end = at + run.len();
            while run[0] && at < end {
                at += require_progress(rustix::io::pwrite(
                    file,
                    &bytes[at..end],
                    offset + at as u64,
                )?)?;
            }
            at = end;
        }
        self.record_contents(nodeid, offset, bytes);
        Ok(())
    }
}

//! Pages of which the guest has locked only a part.
//!
//! It writes back whole pages, while the host may be changing the rest under a lock of its own. So
//! what the guest has read of such a page is kept, and only the bytes that differ from it are written.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;

use rustix::io::Result;

use super::nodes::NodeId;
use super::ranges::Span;
use super::writing::require_progress;

const PAGE: u64 = 4096;
/// Further pages are written whole.
const MAX_PAGES: usize = 4096;

/// Each page by its offset. One that the guest has yet to read is empty.
#[derive(Default)]
pub struct SharedPages(HashMap<NodeId, BTreeMap<u64, Vec<u8>>>);

impl SharedPages {
    /// Notes a lock on a file of `size` bytes. Says whether the guest must read a page again.
    pub fn add(&mut self, node: NodeId, span: Span, size: u64) -> bool {
        let mut is_new = false;
        for edge in [span.start, span.end].into_iter().filter(|edge| edge % PAGE != 0) {
            let page = edge - edge % PAGE;
            if page < size && self.0.values().map(BTreeMap::len).sum::<usize>() < MAX_PAGES {
                self.0.entry(node).or_default().entry(page).or_insert_with(|| {
                    is_new = true;
                    Vec::new()
                });
            }
        }
        is_new
    }

    pub fn has_any(&self, node: NodeId) -> bool {
        self.0.contains_key(&node)
    }

    pub fn remove(&mut self, node: NodeId) {
        self.0.remove(&node);
    }

    /// For when the guest has changed the file in another way than through its pages.
    pub fn forget_contents(&mut self, node: NodeId) {
        self.0.get_mut(&node).into_iter().flat_map(BTreeMap::values_mut).for_each(Vec::clear);
    }

    /// Notes that the guest has `bytes` at `offset`.
    pub fn note(&mut self, node: NodeId, offset: u64, bytes: &[u8]) {
        let Some(pages) = self.0.get_mut(&node) else { return };
        for (&page, known) in pages.range_mut(offset..offset.saturating_add(bytes.len() as u64)) {
            let rest = &bytes[(page - offset) as usize..];
            *known = rest[..rest.len().min(PAGE as usize)].into();
        }
    }

    /// Writes those of `bytes` that the guest may have changed.
    pub fn write(&mut self, node: NodeId, file: &OwnedFd, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut is_changed = vec![true; bytes.len()];
        let end = offset.saturating_add(bytes.len() as u64);
        for (&page, known) in self.0.get(&node).into_iter().flat_map(|it| it.range(offset..end)) {
            for (at, old) in ((page - offset) as usize..bytes.len()).zip(known) {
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
        self.note(node, offset, bytes);
        Ok(())
    }
}

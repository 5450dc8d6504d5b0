//! Tracks a code page as decoders see it, and turns changes to it into patches.

use std::ops::Range;
use std::sync::Arc;

use super::event::{CodePage, PAGE, Patch};
use crate::format::PAGE_TAIL;

/// Changes closer than this share a patch, since a second record would cost more.
const MERGED_GAP: usize = 128;

/// A long unchanged prefix gets a mapping of its own, which ends on this alignment.
const ALIGNMENT: usize = 32;

#[derive(Clone)]
pub struct PageVersion {
    pub page: Arc<CodePage>,
    patched: Option<Box<Patched>>,
}

#[derive(Clone)]
struct Patched {
    bytes: Box<[u8]>,
    /// The end offset of each patch's mapping, ascending. The rest of the page is still mapped from
    /// the original.
    ends: Vec<u16>,
}

impl PageVersion {
    pub fn new(page: Arc<CodePage>) -> Self {
        Self { page, patched: None }
    }

    /// The page's current bytes, followed by its tail.
    pub fn bytes(&self) -> &[u8] {
        self.patched.as_ref().map_or(&self.page.bytes, |it| &it.bytes)
    }

    /// Whether the page is backed by a file, and unpatched.
    pub fn is_in_file(&self) -> bool {
        self.patched.is_none() && self.page.file.is_some()
    }

    /// The byte ranges in which `new` differs.
    pub fn changed_ranges(&self, new: &[u8]) -> Vec<Range<usize>> {
        let mut changed_ranges: Vec<Range<usize>> = Vec::new();
        let lines = self.bytes().chunks(ALIGNMENT).zip(new.chunks(ALIGNMENT)).enumerate();
        for (line, (old, new)) in lines.filter(|(_, (old, new))| old != new) {
            let differing = old.iter().zip(new).enumerate().filter(|(_, (old, new))| old != new);
            for at in differing.map(|(at, _)| line * ALIGNMENT + at) {
                match changed_ranges.last_mut() {
                    Some(last) if at - last.end < MERGED_GAP => last.end = at + 1,
                    _ => changed_ranges.push(at..at + 1),
                }
            }
        }
        changed_ranges
    }

    /// Updates a kernel page to `new`, and returns a patch for each TEXT_POKE record.
    pub fn text_poke(&mut self, new: &[u8]) -> Vec<Patch> {
        let patch = |range: Range<usize>| Patch { bytes: new[range.clone()].into(), range };
        let patches: Vec<_> = self.changed_ranges(new).into_iter().map(patch).collect();
        patches.iter().for_each(|patch| self.apply(patch));
        patches
    }

    /// Updates a user page to `new`, and returns the ranges that need new mappings.
    ///
    /// A decoder reads an instruction from the mapping in which it starts, so each range begins one
    /// maximal instruction before its change. perf also caches the distance from a file offset to
    /// the next branch within one mapping, so the mapping in which a range begins is replaced from
    /// its start.
    pub fn remap(&mut self, new: &[u8]) -> Vec<Patch> {
        let mut patches = Vec::new();
        for change in self.changed_ranges(new) {
            let (first, end) = (change.start.saturating_sub(PAGE_TAIL - 1), change.end.min(PAGE));
            if first >= end {
                continue;
            }
            let ends = self.patched.iter().flat_map(|it| &it.ends).map(|&it| usize::from(it));
            let start = ends.take_while(|&it| it <= first).last().unwrap_or(0);
            let split =
                if first - start > 2 * ALIGNMENT { first - first % ALIGNMENT } else { start };
            for range in [start..split, split..end].into_iter().filter(|it| !it.is_empty()) {
                let patch = Patch { bytes: new[range.start..range.end + PAGE_TAIL].into(), range };
                self.apply(&patch);
                patches.push(patch);
            }
        }
        patches
    }

    pub fn apply(&mut self, Patch { range, bytes }: &Patch) {
        let first = || Box::new(Patched { bytes: self.page.bytes.clone(), ends: Vec::new() });
        let patched = self.patched.get_or_insert_with(first);
        patched.bytes[range.start..][..bytes.len()].copy_from_slice(bytes);
        let [from, to] = [range.start, range.end]
            .map(|at| patched.ends.partition_point(|&it| usize::from(it) <= at));
        patched.ends.splice(from..to, [range.end as u16]);
    }

    /// The patches that currently overlay the original user page.
    pub fn mappings(&self) -> impl Iterator<Item = Patch> {
        let ends = self.patched.iter().flat_map(|it| &it.ends).map(|&it| usize::from(it));
        std::iter::once(0).chain(ends.clone()).zip(ends).map(|(start, end)| Patch {
            bytes: self.bytes()[start..end + PAGE_TAIL].into(),
            range: start..end,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blank() -> PageVersion {
        PageVersion::new(CodePage { id: 1, bytes: [0; PAGE + PAGE_TAIL].into(), file: None }.into())
    }

    /// Models perf: it reads an instruction from the newest mapping that holds its first byte, and
    /// caches what it has read for as long as that mapping exists.
    #[test]
    fn decoder_sees_patched_bytes_from_every_offset() {
        let mut random = fastrand::Rng::with_seed(19);
        let (mut version, mut code) = (blank(), vec![0; PAGE + PAGE_TAIL]);
        let first = Arc::new(Patch { range: 0..PAGE, bytes: code.clone().into() });
        let mut mapped = vec![first; PAGE];
        for _ in 0..300 {
            for _ in 0..random.usize(1..4) {
                let start = random.usize(..code.len());
                code[start..]
                    .iter_mut()
                    .take(random.usize(1..40))
                    .for_each(|it| *it = random.u8(..));
            }
            for patch in version.remap(&code) {
                let (range, patch) = (patch.range.clone(), Arc::new(patch));
                let is_cut =
                    range.start > 0 && Arc::ptr_eq(&mapped[range.start - 1], &mapped[range.start]);
                assert!(!is_cut, "a mapping has lost its end, and kept its start");
                mapped[range].fill(patch);
            }
            for (at, patch) in mapped.iter().enumerate() {
                assert_eq!(
                    patch.bytes[at - patch.range.start..][..PAGE_TAIL - 1],
                    code[at..][..PAGE_TAIL - 1]
                );
            }
        }
    }

    #[test]
    fn small_changes_make_small_patches_anywhere_in_a_page() {
        for offset in [0, 100, 2049, PAGE - 4] {
            let (mut version, mut code) = (blank(), vec![0; PAGE + PAGE_TAIL]);
            let rewrite = |value: u32| {
                code[offset..][..4].copy_from_slice(&value.to_le_bytes());
                version.remap(&code).iter().map(|it| it.bytes.len()).sum::<usize>()
            };
            let total: usize = (1..=1000).map(rewrite).sum();
            assert!(total < PAGE + 1000 * 80, "{offset}: {total}");
        }
    }
}

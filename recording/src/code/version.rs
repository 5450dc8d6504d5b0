//! A page of code as decoders have been told of it, and what they must be told when it changes.

use std::ops::Range;
use std::sync::Arc;

use crate::format::TAIL;
use crate::note::{PAGE, Page, Patch};

/// Changes that lie closer than a record is long share one.
const MERGED_GAP: usize = 128;

/// A long stretch of unchanged bytes is mapped apart from the change after it, up to such a boundary.
const ALIGNMENT: usize = 32;

#[derive(Clone)]
pub struct Version {
    pub page: Arc<Page>,
    patched: Option<Box<Patched>>,
}

#[derive(Clone)]
struct Patched {
    bytes: Box<[u8]>,
    /// Where each of its mappings ends, in order. What follows the last is mapped from the first version.
    ends: Vec<u16>,
}

impl Version {
    pub fn new(page: Arc<Page>) -> Self {
        Self { page, patched: None }
    }

    /// With the tail.
    pub fn bytes(&self) -> &[u8] {
        self.patched.as_ref().map_or(&self.page.bytes, |it| &it.bytes)
    }

    /// Whether all of it is still as in its file.
    pub fn is_in_file(&self) -> bool {
        self.patched.is_none() && self.page.file.is_some()
    }

    /// The parts in which `new` differs.
    pub fn changes(&self, new: &[u8]) -> Vec<Range<usize>> {
        let mut changes: Vec<Range<usize>> = Vec::new();
        let lines = self.bytes().chunks(ALIGNMENT).zip(new.chunks(ALIGNMENT)).enumerate();
        for (line, (old, new)) in lines.filter(|(_, (old, new))| old != new) {
            let differing = old.iter().zip(new).enumerate().filter(|(_, (old, new))| old != new);
            for at in differing.map(|(at, _)| line * ALIGNMENT + at) {
                match changes.last_mut() {
                    Some(last) if at - last.end < MERGED_GAP => last.end = at + 1,
                    _ => changes.push(at..at + 1),
                }
            }
        }
        changes
    }

    /// Takes the kernel's `new` bytes, and gives a TEXT_POKE's worth for each change.
    pub fn poke(&mut self, new: &[u8]) -> Vec<Patch> {
        let patch = |range: Range<usize>| Patch { bytes: new[range.clone()].into(), range };
        let patches: Vec<_> = self.changes(new).into_iter().map(patch).collect();
        patches.iter().for_each(|patch| self.apply(patch));
        patches
    }

    /// Takes the `new` bytes of user code, and gives the parts that must be mapped anew.
    ///
    /// An instruction is read where it starts, so each part begins an instruction's length before its change.
    /// perf also remembers how far it is from an offset in a file to the next branch, as long as both lie in one
    /// mapping. So the mapping in which a part begins is replaced from its start.
    pub fn remap(&mut self, new: &[u8]) -> Vec<Patch> {
        let mut patches = Vec::new();
        for change in self.changes(new) {
            let (first, end) = (change.start.saturating_sub(TAIL - 1), change.end.min(PAGE));
            if first >= end {
                continue;
            }
            let ends = self.patched.iter().flat_map(|it| &it.ends).map(|&it| usize::from(it));
            let start = ends.take_while(|&it| it <= first).last().unwrap_or(0);
            let cut = if first - start > 2 * ALIGNMENT { first - first % ALIGNMENT } else { start };
            for range in [start..cut, cut..end].into_iter().filter(|it| !it.is_empty()) {
                let patch = Patch { bytes: new[range.start..range.end + TAIL].into(), range };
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

    /// The parts of user code that are mapped apart from the first version.
    pub fn mappings(&self) -> impl Iterator<Item = Patch> {
        let ends = self.patched.iter().flat_map(|it| &it.ends).map(|&it| usize::from(it));
        std::iter::once(0).chain(ends.clone()).zip(ends).map(|(start, end)| Patch {
            bytes: self.bytes()[start..end + TAIL].into(),
            range: start..end,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blank() -> Version {
        Version::new(Page { id: 1, bytes: [0; PAGE + TAIL].into(), file: None }.into())
    }

    /// As perf reads: from the newest mapping that holds an instruction's first byte, and what it has
    /// once read in a mapping that still stands must not change.
    #[test]
    fn a_decoder_sees_the_new_bytes_from_every_offset() {
        let mut random = fastrand::Rng::with_seed(19);
        let (mut version, mut code) = (blank(), vec![0; PAGE + TAIL]);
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
                    patch.bytes[at - patch.range.start..][..TAIL - 1],
                    code[at..][..TAIL - 1]
                );
            }
        }
    }

    #[test]
    fn rewriting_a_few_bytes_costs_a_few_bytes_anywhere_in_a_page() {
        for place in [0, 100, 2049, PAGE - 4] {
            let (mut version, mut code) = (blank(), vec![0; PAGE + TAIL]);
            let rewrite = |value: u32| {
                code[place..][..4].copy_from_slice(&value.to_le_bytes());
                version.remap(&code).iter().map(|it| it.bytes.len()).sum::<usize>()
            };
            let total: usize = (1..=1000).map(rewrite).sum();
            assert!(total < PAGE + 1000 * 80, "{place}: {total}");
        }
    }
}

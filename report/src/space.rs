//! An address space through time: the newest mapping of any address at any moment, in logarithmic time.
//!
//! Mappings cut each other into pieces, each of which has one range of addresses and one of time.
//! A piece is filed under the smallest aligned power of two that holds its addresses. All pieces
//! there hold its middle, so they follow one another in time, and a binary search finds the one.

use std::collections::BTreeMap;
use std::ops::Range;

/// What addresses are mapped to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Nothing,
    /// Whatever the process with this pid had there at the time that stands in `bias`.
    Parent(u32),
    /// The object with this number. An address plus `bias` is an offset in it.
    Object(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    pub first: u64,
    pub last: u64,
    pub backing: Backing,
    pub bias: u64,
}

impl Mapping {
    pub const fn of_everything(backing: Backing, bias: u64) -> Self {
        Self { first: 0, last: u64::MAX, backing, bias }
    }

    /// `None` if it would be empty.
    pub fn of_object(address: u64, len: u64, object: u32, offset: u64) -> Option<Self> {
        let (last, bias) =
            (address.saturating_add(len.checked_sub(1)?), offset.wrapping_sub(address));
        Some(Self { first: address, last, backing: Backing::Object(object), bias })
    }

    /// The power of two under which it is filed.
    fn level(&self) -> u32 {
        u64::BITS - (self.first ^ self.last).leading_zeros()
    }
}

struct Piece {
    mapping: Mapping,
    generations: Range<u32>,
}

impl Piece {
    fn key(&self, level: u32) -> (u64, u32) {
        (self.mapping.first.unbounded_shr(level), self.generations.start)
    }
}

#[derive(Default)]
pub struct Space {
    changes: Vec<(u64, Mapping)>,
    /// When each generation but the first began.
    times: Vec<u64>,
    /// By level, in the order of their keys.
    pieces: BTreeMap<u32, Vec<Piece>>,
}

impl Space {
    /// Of those with one time, the last holds.
    pub fn add(&mut self, time: u64, mapping: Mapping) {
        self.changes.push((time, mapping));
    }

    /// Must follow the last [`add`](Self::add).
    pub fn complete(&mut self) {
        let mut changes = std::mem::take(&mut self.changes);
        if !changes.is_sorted_by_key(|change| change.0) {
            changes.sort_by_key(|change| change.0);
        }
        // By their first addresses, with their first generations.
        let mut current = BTreeMap::from([(0, (Mapping::of_everything(Backing::Nothing, 0), 0))]);
        for (time, new) in changes {
            if self.times.last() != Some(&time) {
                self.times.push(time);
            }
            let now = self.times.len() as u32;
            while let Some((_, &(old, since))) =
                current.range(..=new.last).next_back().filter(|it| it.1.0.last >= new.first)
            {
                current.remove(&old.first);
                self.file(old, since..now);
                if old.first < new.first {
                    current.insert(old.first, (Mapping { last: new.first - 1, ..old }, now));
                }
                if old.last > new.last {
                    current.insert(new.last + 1, (Mapping { first: new.last + 1, ..old }, now));
                }
            }
            current.insert(new.first, (new, now));
        }
        current.into_values().for_each(|(mapping, since)| self.file(mapping, since..u32::MAX));
        for (&level, pieces) in &mut self.pieces {
            pieces.sort_unstable_by_key(|piece| piece.key(level));
            pieces.shrink_to_fit();
        }
    }

    fn file(&mut self, mapping: Mapping, generations: Range<u32>) {
        if !generations.is_empty() && mapping.backing != Backing::Nothing {
            self.pieces.entry(mapping.level()).or_default().push(Piece { mapping, generations });
        }
    }

    /// The times at which it changes.
    pub fn times(&self) -> &[u64] {
        &self.times
    }

    /// What is left at `time` of the mapping that then holds `address`, on either side of that.
    pub fn find(&self, address: u64, time: u64) -> Option<Mapping> {
        let generation = self.times.partition_point(|&it| it <= time) as u32;
        self.pieces.iter().rev().find_map(|(&level, pieces)| {
            let key = (address.unbounded_shr(level), generation);
            let Piece { mapping, generations } =
                pieces[..pieces.partition_point(|it| it.key(level) <= key)].last()?;
            let holds = (mapping.first..=mapping.last).contains(&address);
            (holds && generations.contains(&generation)).then_some(*mapping)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_has_the_newest_mapping_that_holds_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for base in [0, 0x7F00, u64::MAX - 299].repeat(10) {
            let changes: Vec<_> = (0..40)
                .map(|object| {
                    let (address, longest) = (base + rng.u64(..300), 2 << rng.u32(..8));
                    let mapping = match rng.u8(..20) {
                        0 => Some(Mapping::of_everything(Backing::Nothing, 0)),
                        _ => Mapping::of_object(address, rng.u64(1..longest), object, 0),
                    };
                    (rng.u64(1..30), mapping.unwrap())
                })
                .collect();
            let mut space = Space::default();
            changes.iter().for_each(|&(time, mapping)| space.add(time, mapping));
            space.complete();
            let newest = |address, time| {
                let holders = changes.iter().filter(|(since, it)| {
                    *since <= time && (it.first..=it.last).contains(&address)
                });
                holders.max_by_key(|it| it.0).map_or(Backing::Nothing, |it| it.1.backing)
            };
            for (address, time) in (base..=base + 299).flat_map(|it| (0..31).map(move |t| (it, t)))
            {
                let found = space.find(address, time);
                let expected = newest(address, time);
                assert_eq!(found.map_or(Backing::Nothing, |it| it.backing), expected);
                let mut ends = found.into_iter().flat_map(|it| [it.first, it.last]);
                assert!(ends.all(|end| newest(end, time) == expected));
            }
        }
    }
}

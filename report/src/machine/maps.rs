//! An address space over time, with look-up by address and time in logarithmic time.
//!
//! Later mappings cut earlier ones into fragments, each with one range of addresses and one of
//! time. A fragment is indexed under the smallest aligned power-of-two range that holds its
//! addresses. All fragments there contain that range's midpoint, so they cannot overlap in time,
//! and a binary search finds the right one.

use std::collections::BTreeMap;
use std::ops::Range;

/// What addresses are mapped to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Nothing,
    /// Inherited at a fork: whatever this pid had mapped at the time stored in `bias`.
    Parent(u32),
    /// The DSO with this number. An address plus `bias` is an offset in it.
    Dso(u32),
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
    pub fn of_dso(address: u64, len: u64, dso: u32, offset: u64) -> Option<Self> {
        let (last, bias) =
            (address.saturating_add(len.checked_sub(1)?), offset.wrapping_sub(address));
        Some(Self { first: address, last, backing: Backing::Dso(dso), bias })
    }

    /// The log2 of the aligned range under which it is indexed.
    fn level(&self) -> u32 {
        u64::BITS - (self.first ^ self.last).leading_zeros()
    }
}

struct Fragment {
    mapping: Mapping,
    generations: Range<u32>,
}

impl Fragment {
    fn key(&self, level: u32) -> (u64, u32) {
        (self.mapping.first.unbounded_shr(level), self.generations.start)
    }
}

#[derive(Default)]
pub struct Maps {
    changes: Vec<(u64, Mapping)>,
    /// When each generation but the first began.
    times: Vec<u64>,
    /// By level, in the order of their keys.
    fragments: BTreeMap<u32, Vec<Fragment>>,
}

impl Maps {
    /// Adds a mapping. Of several with the same time, the last wins.
    pub fn add(&mut self, time: u64, mapping: Mapping) {
        self.changes.push((time, mapping));
    }

    /// Builds the index. Call it after the last [`add`](Self::add).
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
                self.index_fragment(old, since..now);
                if old.first < new.first {
                    current.insert(old.first, (Mapping { last: new.first - 1, ..old }, now));
                }
                if old.last > new.last {
                    current.insert(new.last + 1, (Mapping { first: new.last + 1, ..old }, now));
                }
            }
            current.insert(new.first, (new, now));
        }
        current
            .into_values()
            .for_each(|(mapping, since)| self.index_fragment(mapping, since..u32::MAX));
        for (&level, fragments) in &mut self.fragments {
            fragments.sort_unstable_by_key(|fragment| fragment.key(level));
            fragments.shrink_to_fit();
        }
    }

    fn index_fragment(&mut self, mapping: Mapping, generations: Range<u32>) {
        if !generations.is_empty() && mapping.backing != Backing::Nothing {
            self.fragments
                .entry(mapping.level())
                .or_default()
                .push(Fragment { mapping, generations });
        }
    }

    /// The times at which it changes.
    pub fn times(&self) -> &[u64] {
        &self.times
    }

    /// The fragment that holds `address` at `time`.
    pub fn find(&self, address: u64, time: u64) -> Option<Mapping> {
        let generation = self.times.partition_point(|&it| it <= time) as u32;
        self.fragments.iter().rev().find_map(|(&level, fragments)| {
            let key = (address.unbounded_shr(level), generation);
            let Fragment { mapping, generations } =
                fragments[..fragments.partition_point(|it| it.key(level) <= key)].last()?;
            let holds = (mapping.first..=mapping.last).contains(&address);
            (holds && generations.contains(&generation)).then_some(*mapping)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookup_returns_the_newest_mapping_of_an_address() {
        let mut rng = fastrand::Rng::with_seed(1);
        for base in [0, 0x7F00, u64::MAX - 299].repeat(10) {
            let changes: Vec<_> = (0..40)
                .map(|dso| {
                    let (address, longest) = (base + rng.u64(..300), 2 << rng.u32(..8));
                    let mapping = match rng.u8(..20) {
                        0 => Some(Mapping::of_everything(Backing::Nothing, 0)),
                        _ => Mapping::of_dso(address, rng.u64(1..longest), dso, 0),
                    };
                    (rng.u64(1..30), mapping.unwrap())
                })
                .collect();
            let mut maps = Maps::default();
            changes.iter().for_each(|&(time, mapping)| maps.add(time, mapping));
            maps.complete();
            let newest = |address, time| {
                let holders = changes.iter().filter(|(since, it)| {
                    *since <= time && (it.first..=it.last).contains(&address)
                });
                holders.max_by_key(|it| it.0).map_or(Backing::Nothing, |it| it.1.backing)
            };
            for (address, time) in (base..=base + 299).flat_map(|it| (0..31).map(move |t| (it, t)))
            {
                let found = maps.find(address, time);
                let expected = newest(address, time);
                assert_eq!(found.map_or(Backing::Nothing, |it| it.backing), expected);
                let mut ends = found.into_iter().flat_map(|it| [it.first, it.last]);
                assert!(ends.all(|end| newest(end, time) == expected));
            }
        }
    }
}

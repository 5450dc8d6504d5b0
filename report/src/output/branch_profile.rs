//! Writes one binary's branches and the ranges between them, as if from an LBR that had missed
//! nothing: for perf2bolt, and for llvm-profgen.

use std::collections::BTreeMap;
use std::io::{self, Write};

use object::elf::PF_X;
use object::{Object, ObjectSegment, ReadCache, SegmentFlags};
use x86::PAGE_SIZE;

use crate::decode::functions::Site;
use crate::decode::profile::{FallThrough, Profile};
use crate::machine::symbols::{address_of, plt_ranges, segments};
use crate::machine::{Machine, dso_finder};

/// Addresses are those at which the binary was linked.
#[derive(Default)]
pub struct BranchProfile {
    /// From a branch's target to the next branch that was taken, and whether a return led there.
    ranges: BTreeMap<(u64, u64, bool), u64>,
    /// `None` is outside the binary.
    branches: BTreeMap<[Option<u64>; 2], u64>,
    /// The page at which its code begins.
    base: u64,
}

impl BranchProfile {
    /// `None` if the DSO is no ELF file.
    pub fn of(dso: u32, machine: &Machine, sites: &[Site], profile: &Profile) -> Option<Self> {
        let cache =
            ReadCache::new(dso_finder::open(machine.dsos[dso as usize].file(&machine.finder)?)?);
        let file = object::File::parse(&cache).ok()?;
        let is_code =
            |flags| matches!(flags, SegmentFlags::Elf { p_flags, .. } if p_flags.0 & PF_X.0 != 0);
        let base = file.segments().find(|it| is_code(it.flags()))?.address() & !(PAGE_SIZE - 1);
        let (segments, mut new) = (segments(&file), Self { base, ..Self::default() });
        // BOLT does not disassemble a PLT, and would warn of its ranges.
        let plts = plt_ranges(&file);
        let is_in_plt = |address| plts.iter().any(|it| it.contains(&address));
        let address = |site: u32| {
            address_of(&segments, Some(sites[site as usize]).filter(|it| it.dso == dso)?.offset?)
        };
        for (&FallThrough { first, last, target, follows_return }, count) in &profile.fall_throughs
        {
            let block = profile.blocks[last as usize];
            let branch = address(last)
                .map(|it| it.wrapping_add((block.size - u16::from(block.branch_size)).into()));
            if let Some((first, branch)) = address(first).zip(branch).filter(|it| !is_in_plt(it.0))
            {
                *new.ranges.entry((first, branch, follows_return)).or_default() += count;
            }
            *new.branches.entry([branch, address(target)]).or_default() += count;
        }
        new.branches.remove(&[None, None]);
        Some(new)
    }

    /// BOLT's pre-aggregated format. A trace does not show mispredictions.
    pub fn write_for_bolt(&self, out: &mut dyn Write) -> io::Result<()> {
        for (ends, count) in &self.branches {
            let [from, to] = ends.map(|it| it.map_or("X:0".into(), |it| format!("{it:x}")));
            writeln!(out, "B {from} {to} {count} 0")?;
        }
        self.ranges.iter().try_for_each(|(&(first, last, follows_return), count)| {
            writeln!(out, "{} {first:x} {last:x} {count}", if follows_return { 'f' } else { 'F' })
        })
    }

    /// llvm-profgen's unsymbolized profile, whose addresses count from the base.
    pub fn write_for_llvm(&self, out: &mut dyn Write) -> io::Result<()> {
        let (mut ranges, offset) =
            (BTreeMap::<_, u64>::new(), |it: u64| it.wrapping_sub(self.base));
        self.ranges
            .iter()
            .for_each(|(it, count)| *ranges.entry([it.0, it.1].map(offset)).or_default() += count);
        writeln!(out, "{}", ranges.len())?;
        ranges
            .iter()
            .try_for_each(|([first, last], count)| writeln!(out, "{first:x}-{last:x}:{count}"))?;
        let branches: Vec<_> =
            self.branches.iter().filter_map(|(it, count)| Some((it[0]?, it[1]?, count))).collect();
        writeln!(out, "{}", branches.len())?;
        branches.into_iter().try_for_each(|(from, to, count)| {
            writeln!(out, "{:x}->{:x}:{count}", offset(from), offset(to))
        })
    }
}

//! The kernel's ORC unwind tables.
//!
//! The numbers of registers and entry types differ between Linux versions, so they are inferred
//! from how the entries use them.

use crate::{Linux, Memory};

const ENTRY_SIZE: usize = 6;

/// The register or address to which an offset is relative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Sp,
    Bp,
    /// The caller's SP.
    PreviousSp,
    /// The word at SP, after a switch of stacks.
    SpIndirect,
    /// The word at BP plus the offset, in a realigned stack.
    BpIndirect,
}

/// What lies at the caller's SP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    Call,
    /// A whole `struct pt_regs`.
    Registers,
    /// Only the IRET frame.
    Interrupt,
}

/// How to find the caller from one address.
#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    pub kind: FrameKind,
    pub sp_base: Option<Base>,
    pub sp_offset: i64,
    pub bp_base: Option<Base>,
    pub bp_offset: i64,
}

#[derive(Clone, Copy)]
struct Entry {
    sp_offset: i16,
    bp_offset: i16,
    sp_reg: u8,
    bp_reg: u8,
    /// The entry's type, in the low two or three bits.
    kind: u8,
}

impl Entry {
    fn new(&[sp0, sp1, bp0, bp1, regs, kind]: &[u8; ENTRY_SIZE]) -> Self {
        let [sp_offset, bp_offset] = [[sp0, sp1], [bp0, bp1]].map(i16::from_le_bytes);
        Self { sp_offset, bp_offset, sp_reg: regs & 0xF, bp_reg: regs >> 4, kind: kind & 7 }
    }
}

/// What the numbers in the entries mean.
struct Numbering {
    bases: [Option<Base>; 16],
    call: u8,
}

impl Numbering {
    /// Gives each role the most common number among the entries that must have that role. Register
    /// 0 is "undefined".
    fn infer(entries: &[[u8; ENTRY_SIZE]]) -> Option<Self> {
        let most_common = |number: &dyn Fn(Entry) -> Option<u8>| {
            let mut counts = [0u32; 16];
            let numbers = entries.iter().map(Entry::new).filter_map(number);
            numbers.for_each(|it| counts[usize::from(it)] += 1);
            (0..16u8).zip(counts).filter(|it| it.1 > 0).max_by_key(|it| it.1).map(|it| it.0)
        };
        let mut bases = [None; 16];
        type Register = fn(Entry) -> Option<u8>;
        let roles: [(Base, Register); 5] = [
            // The start of a function.
            (Base::Sp, |it| (it.sp_offset == 8).then_some(it.sp_reg)),
            (Base::PreviousSp, |it| (it.bp_offset < 0).then_some(it.bp_reg)),
            // After `push %rbp; mov %rsp, %rbp`.
            (Base::Bp, |it| (it.sp_offset == 16 && it.bp_offset == -16).then_some(it.sp_reg)),
            (Base::SpIndirect, |it| (it.sp_offset > 0).then_some(it.sp_reg)),
            (Base::BpIndirect, |it| (it.sp_offset < 0).then_some(it.sp_reg)),
        ];
        for (base, register) in roles {
            let is_free = |&it: &u8| it != 0 && bases[usize::from(it)].is_none();
            if let Some(number) = most_common(&|it| register(it).filter(is_free)) {
                bases[usize::from(number)] = Some(base);
            }
        }
        let is_start = |it: Entry| bases[usize::from(it.sp_reg)] == Some(Base::Sp);
        let call = most_common(&|it| (is_start(it) && it.sp_offset == 8).then_some(it.kind))?;
        Some(Self { bases, call })
    }

    fn rule(&self, entry: Entry) -> Option<Rule> {
        // Where a call is type 0, there are only three types, and the third bit is a flag.
        let kind =
            if self.call == 0 { entry.kind & 3 } else { entry.kind.checked_sub(self.call)? };
        let kinds = [FrameKind::Call, FrameKind::Registers, FrameKind::Interrupt];
        Some(Rule {
            kind: *kinds.get(usize::from(kind))?,
            sp_base: self.bases[usize::from(entry.sp_reg)],
            sp_offset: entry.sp_offset.into(),
            bp_base: self.bases[usize::from(entry.bp_reg)],
            bp_offset: entry.bp_offset.into(),
        })
    }
}

/// The location of the ORC tables in guest memory.
pub struct Orc {
    addresses: u64,
    entries: u64,
    count: u64,
    numbering: Numbering,
}

impl Orc {
    /// `None` unless the tables give the right rule for the start of a function.
    pub fn find(linux: &Linux) -> Option<Self> {
        let entries = linux.section("__start_orc_unwind", "__stop_orc_unwind")?;
        let entries = entries.as_chunks().0;
        let orc = Self {
            addresses: linux.symbol("__start_orc_unwind_ip")?,
            entries: linux.symbol("__start_orc_unwind")?,
            count: entries.len() as u64,
            numbering: Numbering::infer(entries)?,
        };
        let start = orc.rule(linux, linux.symbol("schedule")?)?;
        ((start.kind, start.sp_base, start.sp_offset) == (FrameKind::Call, Some(Base::Sp), 8))
            .then_some(orc)
    }

    pub fn rule(&self, memory: &impl Memory, ip: u64) -> Option<Rule> {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low.midpoint(high);
            let at = self.addresses.wrapping_add(4 * middle);
            let start = at.wrapping_add_signed(i32::from_le_bytes(memory.bytes(at)?).into());
            (low, high) = if start <= ip { (middle + 1, high) } else { (low, middle) };
        }
        let entry = self.entries.wrapping_add(low.checked_sub(1)? * ENTRY_SIZE as u64);
        self.numbering.rule(Entry::new(&memory.bytes(entry)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The numbers are those of Linux 6.1 and of 7.3, and some that no kernel has had.
    #[test]
    fn any_numbering_is_inferred() {
        for (numbers, call) in [([5, 4, 1, 9, 8], 0), ([3, 4, 8, 9, 10], 2), ([15, 1, 2, 7, 6], 3)]
        {
            let [sp, bp, previous, sp_indirect, bp_indirect] = numbers;
            let uses: [(usize, u8, i16, u8, i16, u8); 8] = [
                (90, sp, 8, 0, 0, call),
                (80, sp, 16, previous, -16, call),
                (99, 0, 0, 0, 0, 0),
                (9, bp, 16, previous, -16, call),
                (3, sp_indirect, 16, previous, -16, call),
                (2, bp_indirect, -8, bp, 0, call),
                (5, sp, 0, 0, 0, call + 1),
                (5, sp, 8, 0, 0, call + 2),
            ];
            let entries = uses.iter().flat_map(|&(count, sp_reg, sp, bp_reg, bp, kind)| {
                let ([sp0, sp1], [bp0, bp1]) = (sp.to_le_bytes(), bp.to_le_bytes());
                vec![[sp0, sp1, bp0, bp1, sp_reg | bp_reg << 4, kind]; count]
            });
            let numbering = Numbering::infer(&entries.collect::<Vec<_>>()).unwrap();
            let bases = [Base::Sp, Base::Bp, Base::PreviousSp, Base::SpIndirect, Base::BpIndirect];
            assert_eq!(numbers.map(|it| numbering.bases[usize::from(it)]), bases.map(Some));
            assert_eq!(numbering.call, call);
        }
    }
}

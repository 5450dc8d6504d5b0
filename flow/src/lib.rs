//! Flow: what a vCPU did. Sources produce it, and know nothing of the sinks that encode it.

#![forbid(unsafe_code)]

pub mod ledger;

use x86::{CodeSize, VcpuState};
use zerocopy::{Immutable, IntoBytes};

use crate::ledger::Cause;

/// A stretch of execution in one context: near branches, then the event that ended it.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// The near branches since the previous batch, oldest first. From a host that defers TIPs they are in
    /// the order of its packets, after an empty record, and may cross privilege levels.
    pub branches: &'a [Branch],
    /// What happened after the last of them.
    pub end: Event,
    /// The guest's TSC at `end`. The previous batch gives the time at the start.
    pub tsc: u64,
}

/// A page in which the software CPU is about to run code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MappedCode {
    /// Its linear address.
    pub address: u64,
    /// Its physical address.
    pub frame: u64,
    /// Under one version, a vCPU runs only bytes that the page held when that was first reported.
    /// No two pages or vCPUs share one.
    pub version: u64,
}

/// Where a vCPU is, and all the state that a trace filter tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceContext {
    /// The linear address of the next instruction.
    pub ip: u64,
    /// The privilege level.
    pub cpl: u8,
    /// The width of the code.
    pub code_size: CodeSize,
    /// The root of the address space.
    pub cr3: u64,
    /// The base of the code segment, which `ip` includes.
    pub code_base: u32,
}

impl TraceContext {
    /// In 64-bit code, at privilege level 3 or, if the address is in the upper half, 0.
    pub const fn flat(ip: u64, cr3: u64) -> Self {
        let cpl = if (ip as i64) < 0 { 0 } else { 3 };
        Self { ip, cpl, code_size: CodeSize::Bits64, cr3, code_base: 0 }
    }

    /// The context of the next instruction of a vCPU in `state`.
    #[inline]
    pub fn of(state: &VcpuState) -> Self {
        let (code_size, cpl, cr3) = (state.code_size(), state.cpl(), state.cr3);
        let code_base = if code_size == CodeSize::Bits64 { 0 } else { state.cs.base as u32 };
        Self { ip: state.code_address(state.rip), cpl, code_size, cr3, code_base }
    }
}

/// What a trace shows of a processor in VMX operation. In flow, a VM entry is a [`FarJump`](Event::FarJump) and
/// a VM exit an [`Interrupt`](Event::Interrupt).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Nesting {
    /// The physical address of the current VMCS.
    pub vmcs: Option<u64>,
    /// It runs that VMCS's guest: the SDM's non-root operation.
    pub is_nested: bool,
    /// What that guest sees added to the TSC.
    pub tsc_offset: u64,
}

/// What ends a [`Batch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Only time has passed. The instruction at this linear address has not run yet.
    At(u64),
    /// A far transfer other than a far CALL or RET ran: JMP, IRET, SYSCALL, SYSRET and the like.
    FarJump(TraceContext),
    /// A far CALL or RET ran.
    FarCallOrReturn(TraceContext),
    /// An interrupt or exception was delivered. INT n, INT3 and INTO count as such.
    Interrupt {
        /// The first instruction that did not complete, or the INT instruction itself.
        from: u64,
        /// The handler.
        to: TraceContext,
    },
    /// A MOV to CR3 ran. The context is that of the instruction after it.
    Cr3(TraceContext),
    /// A MOV to CR3 loaded this value, at an address that the source cannot tell.
    Cr3Somewhere(u64),
    /// A PTWRITE ran.
    PtWrite {
        /// The instruction's linear address.
        ip: u64,
        /// Its length.
        len: u8,
        /// Its operand.
        value: u64,
        /// The operand has eight bytes, not four.
        wide: bool,
    },
    /// What the vCPU did after these branches was lost, until the batch's time.
    Gap {
        /// Why.
        cause: Cause,
        /// Where it is now.
        to: TraceContext,
    },
}

impl Event {
    /// Where the vCPU is after the event, if more than its address may have changed.
    #[inline]
    pub const fn destination(&self) -> Option<&TraceContext> {
        match self {
            Self::At(_) | Self::Cr3Somewhere(_) | Self::PtWrite { .. } => None,
            Self::FarJump(to)
            | Self::FarCallOrReturn(to)
            | Self::Interrupt { to, .. }
            | Self::Cr3(to)
            | Self::Gap { to, .. } => Some(to),
        }
    }
}

impl Batch<'_> {
    /// How many instructions retired in it, or 0 if the source cannot tell.
    #[inline]
    pub fn instructions(&self) -> u64 {
        self.branches.iter().map(|record| u64::from(record.instructions())).sum()
    }
}

/// How a [`Branch`] record ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// With its conditional branches. The address means nothing, unless the demand is for
    /// [`Detail::Targets`].
    Conditional = 0,
    /// With a near CALL, and the address is its return address. A direct CALL to the next
    /// instruction is not recorded. An indirect CALL is a `Call` followed by a `Jump`.
    Call = 1,
    /// With a near RET to the address.
    Return = 2,
    /// With an indirect near transfer to the address.
    Jump = 3,
}

/// Up to seven conditional branches, then at most one other near branch.
///
/// Translated code appends these with two plain stores, so the layout is fixed: the address in bits
/// 47:0, the [`Outcomes`] in bits 55:48, the [`Kind`] in bits 57:56 and a count of instructions in
/// bits 63:58. A record may hold nothing but that count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(transparent)]
pub struct Branch(u64);

impl Branch {
    /// The byte offset of the [`tag`](Self::tag) in a record.
    pub const TAG_OFFSET: usize = 6;

    /// The most instructions that one record counts.
    pub const MAX_INSTRUCTIONS: u8 = 63;

    /// A record for `outcomes`, followed by a branch of `kind`.
    pub const fn new(outcomes: Outcomes, kind: Kind, address: u64) -> Self {
        Self::tagged(Self::tag(outcomes, kind, 0), address)
    }

    /// A record with this [`tag`](Self::tag).
    #[inline]
    pub const fn tagged(tag: u16, address: u64) -> Self {
        Self((tag as u64) << 48 | address & ((1 << 48) - 1))
    }

    /// The part of a record that is known when its code is translated.
    pub const fn tag(outcomes: Outcomes, kind: Kind, instructions: u8) -> u16 {
        (instructions as u16) << 10 | (kind as u16) << 8 | outcomes.0 as u16
    }

    /// This record, counting `instructions`.
    pub const fn with_instructions(self, instructions: u8) -> Self {
        Self(self.0 & ((1 << 58) - 1) | (instructions as u64) << 58)
    }

    /// How many instructions retired since the previous record, or 0 if the source cannot tell.
    #[inline]
    pub const fn instructions(self) -> u8 {
        (self.0 >> 58) as u8
    }

    /// The conditional branches, which come first.
    #[inline]
    pub const fn outcomes(self) -> Outcomes {
        Outcomes((self.0 >> 48) as u8)
    }

    /// The branch after them.
    #[inline]
    pub const fn kind(self) -> Kind {
        match self.0 >> 56 & 3 {
            0 => Kind::Conditional,
            1 => Kind::Call,
            2 => Kind::Return,
            _ => Kind::Jump,
        }
    }

    /// The linear address whose meaning the kind gives.
    #[inline]
    pub const fn address(self) -> u64 {
        x86::canonical(self.0)
    }

    /// Whether the record ends with a direct JMP, or gives the target of a direct CALL. Only for
    /// [`Detail::Targets`].
    #[inline]
    pub const fn ends_with_direct_jump(self) -> bool {
        matches!(self.kind(), Kind::Conditional)
            && self.address() != 0
            && self.outcomes().bits() & 1 == 0
    }

    /// All ones for a return or a jump, and else zero.
    #[inline]
    pub const fn indirect_mask(self) -> u64 {
        ((self.0 << 6) as i64 >> 63) as u64
    }

    /// How many values [`shape`](Self::shape) has.
    pub const SHAPES: usize = 1 << 10;

    /// The kind and the outcomes, as an index for tables.
    #[inline]
    pub const fn shape(self) -> usize {
        (self.0 >> 48) as usize % Self::SHAPES
    }

    /// A record of this [`shape`](Self::shape), with no address.
    pub const fn with_shape(shape: usize) -> Self {
        Self((shape as u64) << 48)
    }
}

/// Whether each of up to seven conditional branches was taken: a 1, then a bit each, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcomes(u8);

impl Outcomes {
    /// No branches.
    pub const NONE: Self = Self(1);
    /// The most that one value holds.
    pub const CAPACITY: u32 = 7;

    /// Those of a short TNT packet.
    pub const fn from_tnt(bits: u8) -> Self {
        Self(bits)
    }

    /// These outcomes and one more. There must be room for it.
    pub const fn then(self, taken: bool) -> Self {
        debug_assert!(self.count() < Self::CAPACITY);
        Self(self.0 << 1 | taken as u8)
    }

    /// These outcomes without the newest. There must be one.
    pub const fn without_last(self) -> Self {
        Self(self.0 >> 1)
    }

    /// The number of branches.
    #[inline]
    pub const fn count(self) -> u32 {
        (self.0 | 1).ilog2()
    }

    /// The outcomes, with the newest in bit 0 and 1 for taken.
    #[inline]
    pub const fn bits(self) -> u8 {
        self.0 & !(1 << self.count())
    }
}

/// How much of its control flow a source reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Nothing at all.
    Off,
    /// Every batch.
    Branches,
    /// Every batch, with the target of every taken branch, which address filters need. Each taken
    /// direct branch then ends a [`Kind::Conditional`] record whose address is its target: a
    /// conditional one as the last of the outcomes, a JMP after outcomes that are not taken, and a
    /// CALL in a record after its own. In all other records of that kind the address is 0.
    Targets,
}

/// What the sinks want of a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// What to report.
    pub detail: Detail,
    /// How many bytes of trace fit before a sink must act, say by raising a PMI. A source keeps its
    /// next batch short enough for that to be prompt.
    pub room: u64,
    /// The most instructions that the next batch may hold, at least 1.
    pub instructions: u64,
}

impl Demand {
    /// No flow.
    pub const OFF: Self = Self::new(Detail::Off);

    /// Batches of any length.
    pub const fn new(detail: Detail) -> Self {
        Self { detail, room: u64::MAX, instructions: u64::MAX }
    }

    /// Whether no sink wants flow.
    #[inline]
    pub const fn is_off(self) -> bool {
        matches!(self.detail, Detail::Off)
    }

    /// The demand that serves two sinks.
    #[inline]
    pub fn and(self, other: Self) -> Self {
        Self {
            detail: self.detail.max(other.detail),
            room: self.room.min(other.room),
            instructions: self.instructions.min(other.instructions),
        }
    }
}

//! Where translated code finds everything: the host's registers, and the frame at its RSP.

use flow::Branch;
use iced_x86::Register;
use x86::Rflags;

use super::code_cache::BlockTable;
use super::tlb::Tlb;

/// The frame starts this far above RSP, and 16 bytes into a cache line. That makes the low six
/// bits of RSP 12, so `shrx r, r, rsp` divides by the page size and leaves the flags alone.
pub const RSP_BIAS: usize = 4;

/// Where the next log record goes: a negative offset from the log's end, until the slice is over.
pub const LOG_POSITION: Register = Register::R13;

/// The most records in one slice.
pub const LOG_RECORDS: usize = 2048;

/// The position is tested on entry to a block or a step, each of which adds a few records at most.
const LOG_SLACK: usize = 8;

/// The most groups of accesses in one block that share a TLB check.
pub const SHARED_CHECKS: usize = 8;

/// The most pages that can hold translations at once.
pub const BLOCK_TABLES: usize = 16384;

/// Where a guest register is kept while translated code runs. RCX, R14 and R15 are scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Host(Register),
    /// At this offset in the frame.
    Frame(usize),
}

impl Home {
    /// The number of the general register that is kept here. A scratch register has none.
    pub fn gpr(self) -> Option<u8> {
        HOMES.iter().position(|&home| home == self).map(|number| number as u8)
    }

    /// That register's bit in a set of registers.
    pub fn bit(self) -> u16 {
        self.gpr().map_or(0, |number| 1 << number)
    }
}

/// The homes of the general registers. The switch moves them accordingly.
pub const HOMES: [Home; 16] = {
    const fn spill(index: usize) -> Home {
        Home::Frame(std::mem::offset_of!(Frame, spills) + 8 * index)
    }
    use {Home::Host, Register::*};
    #[rustfmt::skip]
    let homes = [
        Host(RAX), Host(R9), Host(RDX), Host(RBX), Host(R8), Host(RBP), Host(RSI), Host(RDI),
        Host(R10), spill(0), spill(1), spill(2), Host(R11), Host(R12), spill(3), spill(4),
    ];
    homes
};

/// All the data that translated code touches, guest RAM aside. All zeroes are a valid value.
///
/// The busiest fields come first, where a one-byte displacement reaches them.
#[repr(C)]
pub struct Frame {
    pub spills: [u64; 5],
    /// Where the switch back to Rust starts. ECX names the site that asks for it.
    pub exit: u64,
    /// Holds a value across a TLB check.
    pub temporary: u64,
    pub fs_base: u64,
    pub gs_base: u64,
    /// Operands for PEXT: the bits of an address that choose its TLB slot, and the sign.
    pub masks: [u64; 2],
    pub shared_addends: [u64; SHARED_CHECKS],
    /// The site of the last branch that went to the lookup routine.
    pub branch_site: u64,
    pub flags: SplitFlags,
    /// Nonzero at the index of each set of [`Xfeatures`](crate::fpu::Xfeatures) that is not all in the host's registers.
    pub missing_xfeatures: [u8; 8],
    /// Nonzero if STI must leave translated code, because an interrupt may be waiting.
    pub interrupt_window: u32,
    pub x87_instruction: u64,
    pub x87_operand: u64,
    /// The scratch registers, on the way in and out.
    pub r14: u64,
    pub r15: u64,
    pub log_position: i64,
    /// The index of the slice's first record.
    pub log_start: usize,
    pub host: HostState,
    /// Holds a copy of an operand that is not contiguous RAM.
    pub bounce: [u8; 128],
    pub log: [Branch; LOG_RECORDS + LOG_SLACK],
    pub tlbs: [Tlb; 2],
    pub tables: [BlockTable; BLOCK_TABLES],
}

/// What the switch keeps for its way back.
#[repr(C)]
pub struct HostState {
    pub rsp: u64,
    pub gpr: u64,
    pub fpu: u64,
    pub loaded_xfeatures: u64,
    pub mxcsr: u32,
}

/// RFLAGS as a sum of parts, so that plain stores can change one flag.
#[repr(C)]
pub struct SplitFlags {
    pub interrupt: u32,
    pub direction: u32,
    pub alignment_check: u32,
    pub others: u32,
    /// The status flags, which live in the host's RFLAGS: OF in the low byte, then LAHF's byte.
    pub status: [u8; 2],
}

impl SplitFlags {
    pub const INTERRUPT: u32 = Rflags::from_bits(0).with_interrupt(true).into_bits() as u32;
    pub const DIRECTION: u32 = Rflags::from_bits(0).with_direction(true).into_bits() as u32;
    pub const ALIGNMENT_CHECK: u32 =
        Rflags::from_bits(0).with_alignment_check(true).into_bits() as u32;

    #[inline]
    pub fn split(flags: Rflags) -> Self {
        let bits = (flags.into_bits() & !Rflags::STATUS) as u32;
        Self {
            interrupt: bits & Self::INTERRUPT,
            direction: bits & Self::DIRECTION,
            alignment_check: bits & Self::ALIGNMENT_CHECK,
            others: bits & !(Self::INTERRUPT | Self::DIRECTION | Self::ALIGNMENT_CHECK),
            status: [flags.overflow().into(), flags.into_bits() as u8],
        }
    }

    #[inline]
    pub fn join(&self) -> Rflags {
        let control = self.interrupt | self.direction | self.alignment_check | self.others;
        Rflags::from_bits(control.into())
            .merge(self.status[1].into(), Rflags::STATUS)
            .with_overflow(self.status[0] != 0)
    }
}

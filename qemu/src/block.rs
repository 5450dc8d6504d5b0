//! What is known of a block or an instruction when QEMU translates it.
//!
//! Each fits the one word that QEMU passes to a callback, so translating allocates nothing. Neither
//! holds a whole address, because QEMU runs one translation wherever its page is mapped.

use bitfield_struct::bitfield;
use flow::{Branch, Kind, Outcomes};
use x86::{CodeSize, PAGE_SIZE};

/// Declares an enum that a bitfield can hold. An unused value reads as the first variant.
macro_rules! packed_enum {
    ($(#[$about:meta])* $name:ident { $first:ident, $($(#[$note:meta])* $variant:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $first, $($(#[$note])* $variant,)* }

        impl $name {
            const fn into_bits(self) -> u8 {
                self as u8
            }

            #[inline]
            const fn from_bits(bits: u8) -> Self {
                match bits {
                    $(_ if bits == Self::$variant as u8 => Self::$variant,)*
                    _ => Self::$first,
                }
            }
        }
    };
}

packed_enum! {
    /// What the last instruction of a block does. No other is a branch.
    Ending {
        FallThrough,
        Conditional,
        /// A direct CALL of the next instruction counts as one too.
        Jump,
        Call,
        IndirectJump,
        IndirectCall,
        Return,
        MovToCr3,
        /// INT n and the like, which QEMU reports as an exception at that instruction.
        Int,
        FarJump,
        FarCallOrReturn,
        /// The return from system management mode.
        Rsm,
    }
}

impl Ending {
    /// Whether the code alone says where it may lead.
    pub fn is_direct(self) -> bool {
        matches!(self, Self::FallThrough | Self::Conditional | Self::Jump | Self::Call)
    }

    /// The kind of its first record.
    pub fn kind(self) -> Kind {
        match self {
            Self::Call | Self::IndirectCall => Kind::Call,
            Self::IndirectJump => Kind::Jump,
            Self::Return => Kind::Return,
            _ => Kind::Conditional,
        }
    }

    pub fn outcomes(self, is_taken: bool) -> Outcomes {
        if self == Self::Conditional { Outcomes::NONE.then(is_taken) } else { Outcomes::NONE }
    }

    fn is_near(self) -> bool {
        self.is_direct() || matches!(self, Self::IndirectJump | Self::IndirectCall | Self::Return)
    }
}

packed_enum! {
    /// The instructions at which the plugin acts.
    Opcode {
        Cpuid,
        Rdmsr,
        Wrmsr,
        Rdpmc,
        /// Or RDTSCP.
        Rdtsc,
        Hlt,
    }
}

/// The state for which a block was translated, and in which alone it runs.
#[bitfield(u8)]
#[derive(PartialEq, Eq)]
pub struct Mode {
    #[bits(2)]
    pub cpl: u8,
    pub is_64_bit: bool,
    is_16_bit: bool,
    #[bits(4)]
    __: u8,
}

impl Mode {
    pub fn of((cpl, size): (u8, CodeSize)) -> Self {
        let mode = Self::new().with_cpl(cpl).with_is_64_bit(size == CodeSize::Bits64);
        mode.with_is_16_bit(size == CodeSize::Bits16)
    }

    pub fn code_size(self) -> CodeSize {
        match (self.is_64_bit(), self.is_16_bit()) {
            (true, _) => CodeSize::Bits64,
            (_, true) => CodeSize::Bits16,
            _ => CodeSize::Bits32,
        }
    }
}

/// A translation block.
#[bitfield(u64)]
pub struct Block {
    /// The low bits of a direct branch's displacement, and else 0.
    #[bits(14)]
    displacement: u64,
    /// 64-bit code that ends with a near branch or none.
    pub is_simple: bool,
    /// Such a block that makes a single record.
    pub is_plain: bool,
    #[bits(13)]
    pub size: u64,
    /// Its last instruction sets [`last_length`](crate::api::Slot::last_length).
    ///
    /// QEMU leaves a block in the middle, and unannounced, to run an access to a device or an
    /// unaligned atomic one by itself. That must be told from a branch back into the block.
    pub marks_last: bool,
    #[bits(4)]
    pub mode: Mode,
    #[bits(4)]
    pub ending: Ending,
    #[bits(10)]
    pub instructions: u16,
    /// The [tag](Branch::tag) of a plain block's record, if it takes no conditional branch, at the same place.
    pub tag: u16,
}

impl Block {
    /// Displacements are compared modulo this.
    pub const DISPLACEMENTS: u64 = 1 << Self::DISPLACEMENT_BITS;
    pub const MAX_SIZE: u64 = (1 << Self::SIZE_BITS) - 1;
    pub const SIZE_SHIFT: i32 = Self::SIZE_OFFSET as i32;

    /// The rest must have been set. `displacement` is that of a direct branch, and else 0.
    pub fn with_branch(self, displacement: u64) -> Self {
        let (ending, size) = (self.ending(), self.size());
        let looks_inside = size.wrapping_add(displacement) % Self::DISPLACEMENTS < size;
        let is_simple = self.mode().is_64_bit() && ending.is_near();
        let is_plain = is_simple && self.extra_records() == 0 && ending != Ending::IndirectCall;
        let counted = if is_plain { self.instructions() as u8 } else { 0 };
        self.with_displacement(displacement % Self::DISPLACEMENTS)
            .with_marks_last(self.instructions() > 1 && (looks_inside || !ending.is_direct()))
            .with_is_simple(is_simple)
            .with_is_plain(is_plain)
            .with_tag(Branch::tag(ending.outcomes(false), ending.kind(), counted))
    }

    /// How many records it takes only to count its instructions.
    #[inline]
    pub fn extra_records(self) -> usize {
        usize::from(self.instructions().saturating_sub(1) / u16::from(Branch::MAX_INSTRUCTIONS))
    }

    /// Whether its direct branch can lead `distance` bytes beyond its end.
    pub fn can_branch_by(self, distance: u64) -> bool {
        distance % Self::DISPLACEMENTS == self.displacement()
    }
}

/// An instruction with one of the [`Opcode`]s.
#[bitfield(u64)]
pub struct Instruction {
    /// Where in its page it begins.
    #[bits(12)]
    pub offset: u64,
    #[bits(4)]
    pub mode: Mode,
    #[bits(4)]
    pub length: u64,
    #[bits(4)]
    pub opcode: Opcode,
    #[bits(40)]
    __: u64,
}

impl Instruction {
    pub fn can_be_at(self, address: u64) -> bool {
        address % PAGE_SIZE == self.offset()
    }

    /// Its address, given any other in the same page.
    pub fn address_near(self, other: u64) -> u64 {
        other - other % PAGE_SIZE + self.offset()
    }
}

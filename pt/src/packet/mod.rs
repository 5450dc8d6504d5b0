//! The packets that the encoder writes (SDM vol. 3, "Trace Packets and Data Types").

mod read;
mod write;

pub use read::{Reader, whole_prefix};
pub(crate) use write::{Tnt, Writer};
use x86::CodeSize;

/// The byte that means nothing, and may stand between any two packets.
pub const PAD: u8 = 0;

/// One packet, with its address decompressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    /// Padding.
    Pad,
    /// A point from which a decoder can start. The status follows, up to [`Packet::PsbEnd`].
    Psb,
    /// The end of that status.
    PsbEnd,
    /// Conditional branches and compressed returns: a 1, then a bit each, oldest first.
    Tnt(u8),
    /// The target of a transfer.
    Tip(u64),
    /// Branch tracing resumes at this address.
    TipPge(u64),
    /// Branch tracing pauses.
    TipPgd,
    /// The address at which the next packet, or the status around this one, applies.
    Fup(u64),
    /// The width of the code at the next address.
    ModeExec(CodeSize),
    /// CR3, without bits 4:0.
    Pip(u64),
    /// Bits 55:0 of the TSC.
    Tsc(u64),
    /// The crystal clock at the time of the preceding [`Packet::Tsc`].
    Tma {
        /// Bits 15:0 of its count.
        crystal: u16,
        /// The TSC ticks since it last ticked.
        fast_counter: u16,
    },
    /// Eight bits of the crystal clock's count, which have just changed.
    Mtc(u8),
    /// The ratio of the core clock to the bus clock.
    Cbr(u8),
}

/// The bytes with which packets start.
mod opcode {
    pub const EXTENDED: u8 = 0x02;
    pub const TSC: u8 = 0x19;
    pub const MTC: u8 = 0x59;
    pub const MODE: u8 = 0x99;

    // After `EXTENDED`.
    pub const CBR: u8 = 0x03;
    pub const PSB_END: u8 = 0x23;
    pub const PIP: u8 = 0x43;
    pub const TMA: u8 = 0x73;
    pub const PSB: u8 = 0x82;

    // In bits 4:0, below the form of the address.
    pub const TIP_PGD: u8 = 0x01;
    pub const TIP: u8 = 0x0D;
    pub const TIP_PGE: u8 = 0x11;
    pub const FUP: u8 = 0x1D;

    /// Half of a PSB.
    pub const PSB_HALF: u64 = 0x0001_0001_0001_0001 * u16::from_le_bytes([EXTENDED, PSB]) as u64;
}

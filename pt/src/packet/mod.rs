//! Packets (SDM vol. 3, "Trace Packets and Data Types").

mod mutate;
mod read;
mod scan;
mod time;
mod write;

pub use mutate::{Mutation, Mutator};
pub use read::{ReadError, Reader, decodable_prefix, find_psb};
pub use time::Rates;
pub(crate) use time::TscTracker;
pub(crate) use write::{Results, Tnt, Writer};
use x86::CodeSize;

/// The byte that means nothing, and may stand between any two packets.
pub const PAD: u8 = 0;

/// The bytes of a PSB, which no run of other packets can make.
pub const PSB: [u8; 16] = ((1 << 64 | 1) * opcode::PSB_HALF as u128).to_le_bytes();

/// No packet is longer.
pub const MAX_LEN: usize = PSB.len();

/// One packet, with its address decompressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packet {
    /// Padding.
    Pad,
    /// A point from which a decoder can start. The processor's state follows, up to [`Packet::PsbEnd`]: a PSB+.
    Psb,
    /// The end of a PSB+.
    PsbEnd,
    /// Up to six conditional branches and compressed returns: a 1, then a bit each, oldest first.
    Tnt(u8),
    /// Up to 47 of them, in the same form.
    LongTnt(u64),
    /// The target of a transfer.
    Tip(u64),
    /// Branch tracing resumes at this address.
    TipPge(u64),
    /// A TIP, or a TIP.PGE that `enables`, whose address is suppressed. No processor writes one.
    TipWithoutIp {
        /// It is a TIP.PGE.
        enables: bool,
    },
    /// Branch tracing pauses, at a transfer to this address if the filters let it be known.
    TipPgd(Option<u64>),
    /// The address at which the next packet, or the PSB+ around this one, applies.
    Fup(u64),
    /// A FUP whose address the filters hide.
    FupWithoutIp,
    /// The width of the code at the next address.
    ModeExec(CodeSize),
    /// A transaction begins or ends at the next FUP.
    ModeTsx {
        /// The code that follows is transactional.
        inside: bool,
        /// The transaction was aborted, and a TIP follows the FUP.
        aborted: bool,
    },
    /// The address space.
    Pip {
        /// CR3, without bits 4:0.
        cr3: u64,
        /// The processor runs a guest: VMX non-root operation.
        non_root: bool,
    },
    /// The physical address of the current VMCS.
    Vmcs(u64),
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
    /// The core's cycles since the last such packet.
    Cyc(u64),
    /// The ratio of the core clock to the bus clock.
    Cbr(u8),
    /// The processor dropped packets here.
    Overflow,
    /// A branch into a stop range ended the trace.
    TraceStop,
    /// The operand of a PTWRITE.
    PtWrite {
        /// The operand.
        value: u64,
        /// It has eight bytes, not four.
        wide: bool,
        /// A FUP with the instruction's address follows.
        fup: bool,
    },
    /// A packet that says nothing of control flow.
    Other {
        /// Its [name](Self::name).
        name: &'static str,
        /// A FUP follows that belongs to it.
        fup: bool,
    },
}

impl Packet {
    /// What libipt's `ptdump` calls the packet.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Pad => "pad",
            Self::Psb => "psb",
            Self::PsbEnd => "psbend",
            Self::Tnt(_) => "tnt.8",
            Self::LongTnt(_) => "tnt.64",
            Self::Tip(_) | Self::TipWithoutIp { enables: false } => "tip",
            Self::TipPge(_) | Self::TipWithoutIp { enables: true } => "tip.pge",
            Self::TipPgd(_) => "tip.pgd",
            Self::Fup(_) | Self::FupWithoutIp => "fup",
            Self::ModeExec(_) => "mode.exec",
            Self::ModeTsx { .. } => "mode.tsx",
            Self::Pip { .. } => "pip",
            Self::Vmcs(_) => "vmcs",
            Self::Tsc(_) => "tsc",
            Self::Tma { .. } => "tma",
            Self::Mtc(_) => "mtc",
            Self::Cyc(_) => "cyc",
            Self::Cbr(_) => "cbr",
            Self::Overflow => "ovf",
            Self::TraceStop => "stop",
            Self::PtWrite { .. } => "ptw",
            Self::Other { name, .. } => name,
        }
    }
}

/// The bytes with which packets start.
pub(crate) mod opcode {
    pub const EXTENDED: u8 = 0x02;
    pub const TSC: u8 = 0x19;
    pub const MTC: u8 = 0x59;
    pub const MODE: u8 = 0x99;
    pub const TRIG: u8 = 0xD9;

    /// In bits 1:0.
    pub const CYC: u8 = 0b11;
    /// In bits 2:0, between a BBP and the end of its block.
    pub const BIP: u8 = 0b100;

    // After `EXTENDED`.
    pub const CBR: u8 = 0x03;
    pub const CFE: u8 = 0x13;
    pub const PWRE: u8 = 0x22;
    pub const PSB_END: u8 = 0x23;
    pub const PIP: u8 = 0x43;
    pub const EVD: u8 = 0x53;
    pub const BBP: u8 = 0x63;
    pub const TMA: u8 = 0x73;
    pub const PSB: u8 = 0x82;
    pub const TRACE_STOP: u8 = 0x83;
    pub const PWRX: u8 = 0xA2;
    pub const LONG_TNT: u8 = 0xA3;
    pub const MWAIT: u8 = 0xC2;
    pub const MNT: u8 = 0xC3;
    pub const VMCS: u8 = 0xC8;
    pub const OVF: u8 = 0xF3;

    /// After `MNT`.
    pub const MNT_THIRD: u8 = 0x88;

    // After `EXTENDED`, with `FUP_FOLLOWS` or without.
    pub const PTW_4: u8 = 0x12;
    pub const PTW_8: u8 = 0x32;
    pub const BEP: u8 = 0x33;
    pub const EXSTOP: u8 = 0x62;
    pub const FUP_FOLLOWS: u8 = 0x80;

    // In bits 4:0, below the form of the address.
    pub const TIP_PGD: u8 = 0x01;
    pub const TIP: u8 = 0x0D;
    pub const TIP_PGE: u8 = 0x11;
    pub const FUP: u8 = 0x1D;

    /// Half of a PSB.
    pub const PSB_HALF: u64 = 0x0001_0001_0001_0001 * u16::from_le_bytes([EXTENDED, PSB]) as u64;
}

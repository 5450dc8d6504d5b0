//! The x87, SSE and AVX registers while they are not in the host's.

use std::ops::BitOr;

use x86::VcpuState;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The size of an x87 register.
pub const X87_REGISTER: usize = 10;

/// A set of XSAVE state components: the register files that an instruction can need.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Xfeatures(u8);

impl Xfeatures {
    pub const NONE: Self = Self(0);
    /// MMX too, which shares its registers.
    pub const X87: Self = Self(1);
    pub const SSE: Self = Self(2);
    pub const AVX: Self = Self(4);
    pub const VECTORS: Self = Self(Self::SSE.0 | Self::AVX.0);

    /// The components whose instructions cannot raise #UD or #NM in `state`.
    #[inline]
    pub fn enabled(state: &VcpuState) -> Self {
        if state.cr0.emulation() || state.cr0.task_switched() {
            return Self::NONE;
        }
        Self::X87 | Self::SSE.only_if(state.cr4.osfxsr()) | Self::AVX.only_if(avx_enabled(state))
    }

    /// The same bits as in XCR0.
    pub const fn bits(self) -> u8 {
        self.0
    }

    pub const fn contains(self, other: Self) -> bool {
        other.0 & !self.0 == 0
    }

    pub const fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }

    pub const fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// For each set of components, those that this set lacks.
    #[inline]
    pub fn missing(self) -> [u8; 8] {
        (0x0706_0504_0302_0100 & !u64::from_ne_bytes([self.0; 8])).to_le_bytes()
    }
}

impl BitOr for Xfeatures {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

pub fn avx_enabled(state: &VcpuState) -> bool {
    state.cr4.osxsave() && Xfeatures(state.xcr0 as u8).contains(Xfeatures::VECTORS)
}

/// The area that FXSAVE64 writes (SDM vol. 1, "FXSAVE Area").
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FxsaveArea {
    pub control: u16,
    pub status: u16,
    /// A bit for each physical register that is not empty.
    pub tags: u16,
    pub opcode: u16,
    pub instruction: u64,
    pub operand: u64,
    pub mxcsr: u32,
    pub mxcsr_mask: u32,
    /// In stack order.
    pub registers: [[u8; 16]; 8],
    pub xmm: [[u8; 16]; 16],
    pub unused: [u8; 96],
}

/// The whole register state.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct Fpu {
    /// Its XMM registers are unused: `ymm` holds them.
    pub fxsave: FxsaveArea,
    /// Each register's low half, then its high half.
    pub ymm: [[[u8; 16]; 2]; 16],
}

impl Fpu {
    pub const INITIAL_CONTROL: u16 = 0x37F;
    pub const MXCSR_MASK: u32 = 0xFFFF;
    /// The flags in the status word, and their masks in the control word.
    const X87_EXCEPTIONS: u16 = 0x3F;
    const INITIAL_MXCSR: u32 = 0x1F80;

    pub fn new() -> Self {
        let mut fpu = Self { fxsave: FxsaveArea::new_zeroed(), ymm: Default::default() };
        fpu.initialise_x87();
        fpu.fxsave.mxcsr = Self::INITIAL_MXCSR;
        fpu
    }

    /// FNINIT, which leaves the registers' bits as they are.
    pub fn initialise_x87(&mut self) {
        let FxsaveArea { mxcsr, registers, status, .. } = self.fxsave;
        self.fxsave = FxsaveArea {
            control: Self::INITIAL_CONTROL,
            mxcsr,
            registers,
            status,
            ..FxsaveArea::new_zeroed()
        };
        self.set_status(0);
    }

    /// A control word with its reserved bits as the processor keeps them.
    pub fn valid_control(word: u16) -> u16 {
        word & 0x1F3F | 0x40
    }

    pub fn mask_x87_exceptions(&mut self) {
        self.fxsave.control |= Self::X87_EXCEPTIONS;
        self.update_error_summary();
    }

    /// The physical register that is ST(0).
    pub fn top(&self) -> usize {
        usize::from(self.fxsave.status >> 11 & 7)
    }

    /// Replaces the status word, whose top of stack renames the registers.
    pub fn set_status(&mut self, status: u16) {
        let old_top = self.top();
        self.fxsave.status = status;
        let rotation = (8 + self.top() - old_top) % 8;
        self.fxsave.registers.rotate_left(rotation);
        self.update_error_summary();
    }

    /// What every MMX instruction does: the top of stack becomes 0, and every register valid.
    pub fn enter_mmx(&mut self) {
        self.set_status(self.fxsave.status & !(7 << 11));
        self.fxsave.tags = 0xFF;
    }

    /// Derives the status word's ES and B bits, as loading either word does.
    pub fn update_error_summary(&mut self) {
        const SUMMARY: u16 = 0x8080;
        let summary = if self.has_pending_exception() { SUMMARY } else { 0 };
        self.fxsave.status = self.fxsave.status & !SUMMARY | summary;
    }

    /// Whether the next waiting x87 instruction raises #MF.
    pub fn has_pending_exception(&self) -> bool {
        self.fxsave.status & !self.fxsave.control & Self::X87_EXCEPTIONS != 0
    }
}

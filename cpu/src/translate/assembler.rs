//! The host instructions that surround the guest's. None of them changes a flag.

use std::mem::offset_of;

use iced_x86::{Code, ConditionCode, Encoder, IcedError, Instruction, MemoryOperand, Register};

use crate::host::frame::{Frame, Home, RSP_BIAS};

const JMP_REL32: u8 = 0xE9;
const JRCXZ: u8 = 0xE3;
const UD2: [u8; 2] = [0x0F, 0x0B];

/// `[base + displacement]`.
pub fn at(base: Register, displacement: i64) -> MemoryOperand {
    indexed(base, Register::None, 1, displacement)
}

/// `[base + index * scale + displacement]`, in its shortest encoding.
pub fn indexed(base: Register, index: Register, scale: u32, displacement: i64) -> MemoryOperand {
    let size = if base == Register::None { 8 } else { u32::from(displacement != 0) };
    MemoryOperand::with_base_index_scale_displ_size(base, index, scale, displacement, size)
}

/// The field at `offset` in the frame.
pub fn field(offset: usize) -> MemoryOperand {
    element(offset, Register::None, 1)
}

/// The element `index * scale` bytes after the field at `offset` in the frame.
pub fn element(offset: usize, index: Register, scale: u32) -> MemoryOperand {
    indexed(Register::RSP, index, scale, (RSP_BIAS + offset) as i64)
}

/// The part of the 64-bit `register` that has `size` bytes.
pub fn resized(register: Register, size: usize) -> Register {
    let number = register.number() as u32;
    match size {
        1 if number < 4 => Register::AL + number,
        1 => Register::SPL + (number - 4),
        2 => Register::AX + number,
        4 => Register::EAX + number,
        _ => register,
    }
}

/// The bytes of a jump from the code offset `from` to `to`.
pub fn jump(from: u32, to: u32) -> [u8; 5] {
    let [a, b, c, d] = to.wrapping_sub(from + 5).to_le_bytes();
    [JMP_REL32, a, b, c, d]
}

/// A forward branch whose target is not known yet.
#[must_use]
pub struct Pending {
    /// The index of the byte after its displacement.
    end: usize,
    short: bool,
}

pub struct Assembler {
    encoder: Encoder,
    code: Vec<u8>,
    origin: u32,
}

impl Assembler {
    pub fn new() -> Self {
        Self { encoder: Encoder::new(64), code: Vec::new(), origin: 0 }
    }

    /// Starts on code that will stand at the offset `origin`.
    pub fn start(&mut self, origin: u32) {
        self.code.clear();
        self.origin = origin;
    }

    pub fn code(&self) -> &[u8] {
        &self.code
    }

    /// The code offset of the next instruction.
    pub fn here(&self) -> u32 {
        self.origin + self.code.len() as u32
    }

    /// An instruction that cannot be encoded becomes UD2, and so the guest's #UD.
    pub fn emit(&mut self, instruction: Result<Instruction, IcedError>) {
        let start = self.code.len();
        self.encoder.set_buffer(std::mem::take(&mut self.code));
        let encoded = instruction.and_then(|instruction| self.encoder.encode(&instruction, 0));
        self.code = self.encoder.take_buffer();
        if let Err(error) = encoded {
            debug_assert!(false, "{error}");
            self.code.truncate(start);
            self.code.extend(UD2);
        }
    }

    pub fn lea(&mut self, to: Register, address: MemoryOperand) {
        let code = if to.is_gpr64() { Code::Lea_r64_m } else { Code::Lea_r32_m };
        self.emit(Instruction::with2(code, to, address));
    }

    pub fn load(&mut self, to: Register, from: MemoryOperand) {
        let code = if to.is_gpr64() { Code::Mov_r64_rm64 } else { Code::Mov_r32_rm32 };
        self.emit(Instruction::with2(code, to, from));
    }

    pub fn store(&mut self, to: MemoryOperand, from: Register) {
        self.emit(Instruction::with2(Code::Mov_rm64_r64, to, from));
    }

    pub fn copy(&mut self, to: Register, from: Register) {
        if to != from {
            self.emit(Instruction::with2(Code::Mov_r64_rm64, to, from));
        }
    }

    pub fn set(&mut self, to: Register, value: u32) {
        self.emit(Instruction::with2(Code::Mov_r32_imm32, resized(to, 4), value));
    }

    /// A register with the value at `home`: `scratch`, if that is in the frame.
    pub fn borrow(&mut self, home: Home, scratch: Register) -> Register {
        match home {
            Home::Host(register) => register,
            Home::Frame(offset) => {
                self.load(scratch, field(offset));
                scratch
            }
        }
    }

    /// Copies the value at `home` into `to`.
    pub fn fetch(&mut self, to: Register, home: Home) {
        let from = self.borrow(home, to);
        self.copy(to, from);
    }

    /// Copies `from` to `home`.
    pub fn put(&mut self, home: Home, from: Register) {
        match home {
            Home::Host(register) => self.copy(register, from),
            Home::Frame(offset) => self.store(field(offset), from),
        }
    }

    pub fn rotate_right(&mut self, to: Register, from: Register, bits: u32) {
        self.emit(Instruction::with3(Code::VEX_Rorx_r64_rm64_imm8, to, from, bits));
    }

    /// Sets RCX to `from` divided by the page size.
    pub fn page_number(&mut self, from: Register) {
        let code = Code::VEX_Shrx_r64_rm64_r64;
        self.emit(Instruction::with3(code, Register::RCX, from, Register::RSP));
    }

    /// Leaves translated code through `site`.
    pub fn exit(&mut self, site: u32) {
        self.set(Register::RCX, site);
        self.emit(Instruction::with1(Code::Jmp_rm64, field(offset_of!(Frame, exit))));
    }

    pub fn jump(&mut self, target: u32) {
        self.code.extend(jump(self.here(), target));
    }

    /// Branches back, by less than 128 bytes, if RCX is zero.
    pub fn loop_if_rcx_zero(&mut self, target: u32) {
        self.code.extend([JRCXZ, target.wrapping_sub(self.here() + 2) as u8]);
    }

    /// Branches forward, by less than 128 bytes, if RCX is zero.
    pub fn skip_if_rcx_zero(&mut self) -> Pending {
        self.code.extend([JRCXZ, 0]);
        Pending { end: self.code.len(), short: true }
    }

    /// Branches forward if the truth of `condition` is `wanted`.
    pub fn branch_if(&mut self, condition: ConditionCode, wanted: bool) -> Pending {
        let number = condition as u8 - ConditionCode::o as u8;
        self.code.extend([0x0F, 0x80 | number ^ u8::from(!wanted), 0, 0, 0, 0]);
        Pending { end: self.code.len(), short: false }
    }

    /// Makes `branch` land here.
    pub fn bind(&mut self, branch: Pending) {
        let distance = (self.code.len() - branch.end) as u32;
        let width = if branch.short { 1 } else { 4 };
        assert!(!branch.short || distance < 128);
        self.code[branch.end - width..branch.end].copy_from_slice(&distance.to_le_bytes()[..width]);
    }
}

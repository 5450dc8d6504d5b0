//! The bytes of the few host instructions that make up most generated code.
//!
//! There are several for each of the guest's, and iced's general encoder would spend half the time
//! of a translation on them. The test compares the two.

use std::ops::Deref;

use iced_x86::{MemoryOperand, Register};

/// `movzx ecx, cx`.
pub const KEEP_CX: [u8; 3] = [0x0F, 0xB7, 0xC9];

/// `lea rcx, [rcx - 1]`.
pub const DECREMENT_RCX: [u8; 4] = [0x48, 0x8D, 0x49, 0xFF];

/// One instruction.
#[derive(Default)]
pub struct Encoding {
    bytes: [u8; 16],
    len: usize,
}

impl Deref for Encoding {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl Encoding {
    /// Adds the first `len` of `bytes`.
    #[inline]
    fn add<const N: usize>(mut self, bytes: [u8; N], len: usize) -> Self {
        self.bytes[self.len..][..N].copy_from_slice(&bytes);
        self.len += len;
        self
    }

    /// Adds REX if needed, the opcode, ModR/M with `reg` in its middle, SIB and the displacement.
    #[inline(always)]
    fn with_memory(self, wide: bool, opcode: u8, reg: u8, memory: MemoryOperand) -> Self {
        const NO_INDEX: u8 = 4;
        const NO_BASE: u8 = 5;
        let has_base = memory.base != Register::None;
        let base = if has_base { number(memory.base) } else { NO_BASE };
        let index = if memory.index == Register::None { NO_INDEX } else { number(memory.index) };
        let (mode, displacement_size) = match memory.displacement {
            _ if !has_base => (0, 4),
            _ if memory.displ_size > 1 => (2, 4),
            0 if base & 7 != NO_BASE => (0, 0),
            -128..128 => (1, 1),
            _ => (2, 4),
        };
        let has_sib = index != NO_INDEX || base & 7 == NO_INDEX || !has_base;
        let rex = u8::from(wide) << 3 | reg >> 3 << 2 | index >> 3 << 1 | base >> 3;
        let modrm = mode << 6 | (reg & 7) << 3 | if has_sib { NO_INDEX } else { base & 7 };
        let sib = (memory.scale.ilog2() as u8) << 6 | (index & 7) << 3 | base & 7;
        self.add([0x40 | rex], usize::from(rex != 0))
            .add([opcode, modrm, sib], 2 + usize::from(has_sib))
            .add((memory.displacement as i32).to_le_bytes(), displacement_size)
    }
}

fn number(register: Register) -> u8 {
    register.number() as u8
}

pub fn lea(to: Register, address: MemoryOperand) -> Encoding {
    Encoding::default().with_memory(to.is_gpr64(), 0x8D, number(to), address)
}

pub fn load(to: Register, from: MemoryOperand) -> Encoding {
    Encoding::default().with_memory(to.is_gpr64(), 0x8B, number(to), from)
}

pub fn store(to: MemoryOperand, from: Register) -> Encoding {
    Encoding::default().with_memory(true, 0x89, number(from), to)
}

pub fn store_word(to: MemoryOperand, value: u16) -> Encoding {
    Encoding::default().add([0x66], 1).with_memory(false, 0xC7, 0, to).add(value.to_le_bytes(), 2)
}

pub fn copy(to: Register, from: Register) -> [u8; 3] {
    let (to, from) = (number(to), number(from));
    [0x48 | to >> 3 << 2 | from >> 3, 0x8B, 0xC0 | (to & 7) << 3 | from & 7]
}

/// `shrx rcx, from, rsp`.
pub fn page_number(from: Register) -> [u8; 5] {
    [0xC4, 0xE2 ^ number(from) >> 3 << 5, 0xDB, 0xF7, 0xC8 | number(from) & 7]
}

/// `pext rcx, from, [rsp + mask]`.
pub fn extract(from: Register, mask: i8) -> [u8; 7] {
    [0xC4, 0xE2, 0x82 | (15 - number(from)) << 3, 0xF5, 0x4C, 0x24, mask as u8]
}

#[cfg(test)]
mod tests {
    use iced_x86::Register::{CX, ECX, RAX, RCX, RSP};
    use iced_x86::{Code, Encoder, IcedError, Instruction};

    use super::*;
    use crate::jit::translate::assembler::{at, indexed, resized};

    #[track_caller]
    fn assert_encodes<const N: usize>(
        ours: &[u8],
        instructions: [Result<Instruction, IcedError>; N],
    ) {
        let mut encoder = Encoder::new(64);
        for instruction in instructions {
            encoder.encode(&instruction.unwrap(), 0).unwrap();
        }
        assert_eq!(ours, encoder.take_buffer());
    }

    #[test]
    fn every_form_is_as_iced_encodes_it() {
        let registers = || (0u32..16).map(|number| RAX + number);
        let parts = || registers().chain([Register::None]);
        for (register, base) in registers().flat_map(|one| parts().map(move |other| (one, other))) {
            for index in parts().filter(|&index| index != RSP) {
                for (scale, displacement) in [(1, 0), (2, -128), (4, 127), (8, 128), (1, -1 << 31)]
                {
                    let scale = if index == Register::None { 1 } else { scale };
                    let (memory, narrow) =
                        (indexed(base, index, scale, displacement), resized(register, 4));
                    assert_encodes(
                        &lea(register, memory),
                        [Instruction::with2(Code::Lea_r64_m, register, memory)],
                    );
                    assert_encodes(
                        &load(narrow, memory),
                        [Instruction::with2(Code::Mov_r32_rm32, narrow, memory)],
                    );
                    assert_encodes(
                        &store(memory, register),
                        [Instruction::with2(Code::Mov_rm64_r64, memory, register)],
                    );
                    assert_encodes(
                        &store_word(memory, 258),
                        [Instruction::with2(Code::Mov_rm16_imm16, memory, 258)],
                    );
                }
            }
            if base != Register::None {
                assert_encodes(
                    &copy(register, base),
                    [Instruction::with2(Code::Mov_r64_rm64, register, base)],
                );
                assert_encodes(
                    &extract(base, 84),
                    [Instruction::with3(Code::VEX_Pext_r64_r64_rm64, RCX, base, at(RSP, 84))],
                );
                assert_encodes(
                    &page_number(base),
                    [Instruction::with3(Code::VEX_Shrx_r64_rm64_r64, RCX, base, RSP)],
                );
            }
        }
        assert_encodes(&KEEP_CX, [Instruction::with2(Code::Movzx_r32_rm16, ECX, CX)]);
        assert_encodes(&DECREMENT_RCX, [Instruction::with2(Code::Lea_r64_m, RCX, at(RCX, -1))]);
    }
}

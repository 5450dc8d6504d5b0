//! The bytes of the few host instructions that make up most generated code.
//!
//! There are several for each of the guest's, and iced's general encoder would spend half the time
//! of a translation on them. The test compares the two.

use iced_x86::{MemoryOperand, Register};

pub const RET: [u8; 1] = [0xC3];
pub const POP_RCX: [u8; 1] = [0x59];

/// `lea rcx, [rcx - 1]`.
pub const DECREMENT_RCX: [u8; 4] = [0x48, 0x8D, 0x49, 0xFF];

/// What to do with an address in memory. The values are those of the opcode's extension.
#[derive(Clone, Copy)]
pub enum Transfer {
    Call = 2,
    Jump = 4,
    Push = 6,
}

/// One instruction. It is built in registers, since a copy of separately stored bytes would stall.
#[derive(Clone, Copy, Default)]
pub struct Encoding {
    bytes: u128,
    pub len: usize,
}

impl<const N: usize> From<[u8; N]> for Encoding {
    #[inline(always)]
    fn from(bytes: [u8; N]) -> Self {
        Self::default().add(bytes, N)
    }
}

impl Encoding {
    #[inline(always)]
    pub fn append_to(self, code: &mut Vec<u8>) {
        let end = code.len() + self.len;
        code.extend_from_slice(&self.bytes.to_le_bytes());
        code.truncate(end);
    }

    /// Adds the first `len` of `bytes`.
    #[inline(always)]
    fn add<const N: usize>(self, bytes: [u8; N], len: usize) -> Self {
        let all = bytes.into_iter().rev().fold(0u128, |all, byte| all << 8 | u128::from(byte));
        let added = all & ((1 << (8 * len)) - 1);
        Self { bytes: self.bytes | added << (8 * self.len), len: self.len + len }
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

#[inline(always)]
pub fn lea(to: Register, address: MemoryOperand) -> Encoding {
    Encoding::default().with_memory(to.is_gpr64(), 0x8D, number(to), address)
}

#[inline(always)]
pub fn load(to: Register, from: MemoryOperand) -> Encoding {
    Encoding::default().with_memory(to.is_gpr64(), 0x8B, number(to), from)
}

#[inline(always)]
pub fn store(to: MemoryOperand, from: Register) -> Encoding {
    Encoding::default().with_memory(true, 0x89, number(from), to)
}

#[inline(always)]
pub fn store_word(to: MemoryOperand, value: u16) -> Encoding {
    Encoding::default().add([0x66], 1).with_memory(false, 0xC7, 0, to).add(value.to_le_bytes(), 2)
}

#[inline(always)]
pub fn copy(to: Register, from: Register) -> [u8; 3] {
    let (to, from) = (number(to), number(from));
    [0x48 | to >> 3 << 2 | from >> 3, 0x8B, 0xC0 | (to & 7) << 3 | from & 7]
}

#[inline(always)]
pub fn transfer(how: Transfer, target: MemoryOperand) -> Encoding {
    Encoding::default().with_memory(false, 0xFF, how as u8, target)
}

/// Sets the whole of `to`.
#[inline(always)]
pub fn set(to: Register, value: u32) -> Encoding {
    let to = number(to);
    let rex = Encoding::default().add([0x41], usize::from(to >> 3));
    rex.add([0xB8 | to & 7], 1).add(value.to_le_bytes(), 4)
}

/// `movzx ecx, from`.
#[inline(always)]
pub fn low_word(from: Register) -> Encoding {
    let from = number(from);
    Encoding::default().add([0x41], usize::from(from >> 3)).add([0x0F, 0xB7, 0xC8 | from & 7], 3)
}

#[inline(always)]
pub fn rotate_right(to: Register, from: Register, bits: u8) -> [u8; 6] {
    let (to, from) = (number(to), number(from));
    let extensions = to >> 3 << 7 | from >> 3 << 5;
    [0xC4, 0xE3 ^ extensions, 0xFB, 0xF0, 0xC0 | (to & 7) << 3 | from & 7, bits]
}

/// `mov register, gs:[esp + 8 * register]`, with an address of 32 bits.
#[inline(always)]
pub fn load_window_entry(register: Register) -> Encoding {
    let entry = MemoryOperand::with_base_index_scale(Register::RSP, register, 8);
    Encoding::default().add([0x65, 0x67], 2).with_memory(true, 0x8B, number(register), entry)
}

/// `lea to, [rip + distance]`.
#[inline(always)]
pub fn lea_from_rip(to: Register, distance: i32) -> [u8; 7] {
    let (to, [a, b, c, d]) = (number(to), distance.to_le_bytes());
    [0x48 | to >> 3 << 2, 0x8D, 0x05 | (to & 7) << 3, a, b, c, d]
}

/// `shrx rcx, from, rsp`.
#[inline(always)]
pub fn page_number(from: Register) -> [u8; 5] {
    [0xC4, 0xE2 ^ number(from) >> 3 << 5, 0xDB, 0xF7, 0xC8 | number(from) & 7]
}

/// `pext rcx, from, [rsp + mask]`.
#[inline(always)]
pub fn extract(from: Register, mask: i8) -> [u8; 7] {
    [0xC4, 0xE2, 0x82 | (15 - number(from)) << 3, 0xF5, 0x4C, 0x24, mask as u8]
}

#[cfg(test)]
mod tests {
    use iced_x86::Register::{ECX, RAX, RCX, RSP};
    use iced_x86::{Code, Encoder, IcedError, Instruction};

    use super::*;
    use crate::jit::translate::assembler::{at, indexed, resized};

    #[track_caller]
    fn assert_encodes<const N: usize>(
        ours: impl Into<Encoding>,
        instructions: [Result<Instruction, IcedError>; N],
    ) {
        let mut encoder = Encoder::new(64);
        for instruction in instructions {
            encoder.encode(&instruction.unwrap(), 0).unwrap();
        }
        let mut code = Vec::new();
        ours.into().append_to(&mut code);
        assert_eq!(code, encoder.take_buffer());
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
                        lea(register, memory),
                        [Instruction::with2(Code::Lea_r64_m, register, memory)],
                    );
                    assert_encodes(
                        load(narrow, memory),
                        [Instruction::with2(Code::Mov_r32_rm32, narrow, memory)],
                    );
                    assert_encodes(
                        store(memory, register),
                        [Instruction::with2(Code::Mov_rm64_r64, memory, register)],
                    );
                    assert_encodes(
                        store_word(memory, 258),
                        [Instruction::with2(Code::Mov_rm16_imm16, memory, 258)],
                    );
                }
            }
            if base != Register::None {
                assert_encodes(
                    copy(register, base),
                    [Instruction::with2(Code::Mov_r64_rm64, register, base)],
                );
                assert_encodes(
                    rotate_right(register, base, 32),
                    [Instruction::with3(Code::VEX_Rorx_r64_rm64_imm8, register, base, 32)],
                );
                assert_encodes(
                    extract(base, 84),
                    [Instruction::with3(Code::VEX_Pext_r64_r64_rm64, RCX, base, at(RSP, 84))],
                );
                assert_encodes(
                    page_number(base),
                    [Instruction::with3(Code::VEX_Shrx_r64_rm64_r64, RCX, base, RSP)],
                );
            }
        }
        for (how, code) in [
            (Transfer::Call, Code::Call_rm64),
            (Transfer::Jump, Code::Jmp_rm64),
            (Transfer::Push, Code::Push_rm64),
        ] {
            let slot = indexed(RSP, RCX, 8, 1 << 20);
            assert_encodes(transfer(how, slot), [Instruction::with1(code, slot)]);
        }
        for register in registers() {
            let (narrow, word) = (resized(register, 4), resized(register, 2));
            assert_encodes(
                lea_from_rip(register, -1000),
                [Instruction::with2(Code::Lea_r64_m, register, at(Register::RIP, 7 - 1000))],
            );
            assert_encodes(set(register, 9), [Instruction::with2(Code::Mov_r32_imm32, narrow, 9)]);
            assert_encodes(
                low_word(register),
                [Instruction::with2(Code::Movzx_r32_rm16, ECX, word)],
            );
            if register != RSP {
                let entry = MemoryOperand::new(Register::ESP, narrow, 8, 0, 0, false, Register::GS);
                let load = Instruction::with2(Code::Mov_r64_rm64, register, entry);
                assert_encodes(load_window_entry(register), [load]);
            }
        }
        assert_encodes(POP_RCX, [Instruction::with1(Code::Pop_r64, RCX)]);
        assert_encodes(DECREMENT_RCX, [Instruction::with2(Code::Lea_r64_m, RCX, at(RCX, -1))]);
    }
}

//! Vector instructions whose mask decides which lanes touch memory, and so which may fault.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use zerocopy::IntoBytes;

use super::operand::{address_size, mask, sign_extend};
use crate::fpu::Xfeatures;
use crate::vcpu::{Core, Fallible};

type Vector = [u8; 32];

/// Whether the mask's `lane`, of `size` bytes, has its top bit set.
fn selected(mask: &Vector, lane: usize, size: usize) -> bool {
    mask[(lane + 1) * size - 1] & 0x80 != 0
}

impl Core<'_> {
    fn vector(&self, register: Register) -> Vector {
        let mut bytes = [0; 32];
        if register.is_mm() {
            let in_stack = (8 + register.number() - self.fpu.top()) % 8;
            bytes[..16].copy_from_slice(&self.fpu.fxsave.registers[in_stack]);
        } else {
            bytes.copy_from_slice(self.fpu.ymm[register.number()].as_bytes());
        }
        bytes
    }

    fn vector_mut(&mut self, register: Register) -> &mut [u8] {
        self.fpu.ymm[register.number()].as_mut_bytes()
    }

    /// VMASKMOV and VPMASKMOV.
    pub(super) fn masked_move(&mut self, instruction: &Instruction) -> Fallible {
        self.require_xfeatures(instruction, Xfeatures::AVX)?;
        let size = instruction.memory_size().element_size();
        let mask = instruction.op1_register();
        if instruction.op0_kind() == OpKind::Memory {
            return self.store_lanes(instruction, instruction.op2_register(), mask, size);
        }
        let (start, lanes, mask) =
            (self.offset(instruction, 2), mask.size() / size, self.vector(mask));
        let mut result = [0; 32];
        for lane in (0..lanes).filter(|&lane| selected(&mask, lane, size)) {
            let offset = start.wrapping_add((lane * size) as u64);
            let span = self.check_access(instruction.memory_segment(), offset, size, false)?;
            self.read_span(span, &mut result[lane * size..][..size]);
        }
        self.vector_mut(instruction.op0_register()).copy_from_slice(&result);
        Ok(())
    }

    /// MASKMOVQ and MASKMOVDQU.
    pub(super) fn masked_byte_store(&mut self, instruction: &Instruction) -> Fallible {
        let xfeatures = match instruction.mnemonic() {
            Mnemonic::Maskmovq => Xfeatures::X87,
            Mnemonic::Maskmovdqu => Xfeatures::SSE,
            _ => Xfeatures::AVX,
        };
        self.require_xfeatures(instruction, xfeatures)?;
        if xfeatures == Xfeatures::X87 {
            self.wait_for_x87()?;
        }
        // Unlike the newer masked moves, these fault whatever the mask says.
        self.check_operand(instruction, 0, instruction.memory_size().size(), true)?;
        self.store_lanes(instruction, instruction.op1_register(), instruction.op2_register(), 1)?;
        if xfeatures == Xfeatures::X87 {
            self.fpu.enter_mmx();
        }
        Ok(())
    }

    fn store_lanes(
        &mut self,
        instruction: &Instruction,
        data: Register,
        mask: Register,
        size: usize,
    ) -> Fallible {
        let (start, lanes) = (self.offset(instruction, 0), mask.size() / size);
        let (data, mask) = (self.vector(data), self.vector(mask));
        let mut spans = [None; 16];
        for lane in (0..lanes).filter(|&lane| selected(&mask, lane, size)) {
            let offset = start.wrapping_add((lane * size) as u64);
            spans[lane] =
                Some(self.check_access(instruction.memory_segment(), offset, size, true)?);
        }
        for (span, bytes) in spans.into_iter().zip(data.chunks(size)) {
            if let Some(span) = span {
                self.write_span(span, bytes);
            }
        }
        Ok(())
    }

    /// A fault leaves the lanes before it loaded, and their mask clear.
    pub(super) fn gather(&mut self, instruction: &Instruction) -> Fallible {
        self.require_xfeatures(instruction, Xfeatures::AVX)?;
        let (target, selector) = (instruction.op0_register(), instruction.op2_register());
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let size = instruction.memory_size().size();
        let index_size = if instruction.is_vsib64() { 8 } else { 4 };
        let lanes = (target.size() / size).min(index.size() / index_size);
        let (indices, selection) = (self.vector(index), self.vector(selector));
        let start = instruction.memory_displacement64().wrapping_add(if base.is_gpr() {
            self.register(base)
        } else {
            0
        });
        for lane in 0..lanes {
            if selected(&selection, lane, size) {
                let mut bytes = [0; 8];
                bytes[..index_size].copy_from_slice(&indices[lane * index_size..][..index_size]);
                let scaled = sign_extend(u64::from_le_bytes(bytes), index_size)
                    .wrapping_mul(instruction.memory_index_scale().into());
                let offset = start.wrapping_add_signed(scaled) & mask(address_size(instruction));
                let span = self.check_access(instruction.memory_segment(), offset, size, false)?;
                self.read_span(span, &mut bytes[..size]);
                self.vector_mut(target)[lane * size..][..size].copy_from_slice(&bytes[..size]);
            }
            self.vector_mut(selector)[lane * size..][..size].fill(0);
        }
        self.vector_mut(selector).fill(0);
        self.vector_mut(target)[lanes * size..].fill(0);
        Ok(())
    }
}

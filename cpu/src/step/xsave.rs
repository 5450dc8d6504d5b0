//! Saves and restores the x87 and vector registers (SDM vol. 1, "Managing State Using the XSAVE
//! Feature Set"). The x87 segment selectors are always stored as zero, as CPUID says.

use iced_x86::{EncodingKind, Instruction, Mnemonic};
use x86::Exception;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::native::NOT_AVAILABLE;
use super::operand::mask;
use crate::fpu::{Fpu, FxsaveArea, X87_REGISTER, Xfeatures};
use crate::mmu::Span;
use crate::vcpu::{Core, Fallible};

/// The standard form of the XSAVE area. FXSAVE uses its first part.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct XsaveArea {
    fxsave: FxsaveArea,
    /// XSTATE_BV: the components that are not in their initial state.
    xstate_bv: u64,
    /// XCOMP_BV and the word after it.
    must_be_zero: [u64; 2],
    ignored: [u64; 5],
    ymm_high: [[u8; 16]; 16],
}

/// The size of an XSAVE area with these components.
pub fn xsave_size(components: u64) -> usize {
    let has_avx = components & u64::from(Xfeatures::AVX.bits()) != 0;
    if has_avx { size_of::<XsaveArea>() } else { std::mem::offset_of!(XsaveArea, ymm_high) }
}

pub const XSAVE_SIZE: usize = size_of::<XsaveArea>();

/// Which of the registers an instruction of the FXSAVE or XSAVE family moves.
#[derive(Clone, Copy)]
struct Selection {
    components: u64,
    /// The bits of the x87 pointers that the format holds.
    pointer_mask: u64,
    vector_registers: usize,
}

impl Selection {
    const EVERYTHING: Self =
        Self { components: 0b111, pointer_mask: u64::MAX, vector_registers: 16 };

    fn has(self, xfeatures: Xfeatures) -> bool {
        self.components & u64::from(xfeatures.bits()) != 0
    }

    fn store(self, fpu: &Fpu, area: &mut XsaveArea) {
        if self.has(Xfeatures::X87) {
            copy_x87(&mut area.fxsave, &fpu.fxsave, self.pointer_mask);
        }
        if self.has(Xfeatures::VECTORS) {
            (area.fxsave.mxcsr, area.fxsave.mxcsr_mask) = (fpu.fxsave.mxcsr, Fpu::MXCSR_MASK);
        }
        for (number, &[low, high]) in fpu.ymm.iter().enumerate().take(self.vector_registers) {
            if self.has(Xfeatures::SSE) {
                area.fxsave.xmm[number] = low;
            }
            area.ymm_high[number] = high;
        }
        // A processor need not notice that a component is in its initial state.
        area.xstate_bv |= self.components;
    }

    /// Loads all but MXCSR.
    fn load(self, fpu: &mut Fpu, area: &XsaveArea) {
        let xstate_bv = |xfeatures: Xfeatures| area.xstate_bv & u64::from(xfeatures.bits()) != 0;
        if self.has(Xfeatures::X87) {
            let initial = FxsaveArea { control: Fpu::INITIAL_CONTROL, ..FxsaveArea::new_zeroed() };
            let source = if xstate_bv(Xfeatures::X87) { &area.fxsave } else { &initial };
            copy_x87(&mut fpu.fxsave, source, self.pointer_mask);
            fpu.update_error_summary();
        }
        for (half, xfeatures, source) in
            [(0, Xfeatures::SSE, &area.fxsave.xmm), (1, Xfeatures::AVX, &area.ymm_high)]
        {
            if self.has(xfeatures) {
                let source = if xstate_bv(xfeatures) { source } else { &[[0; 16]; 16] };
                for (register, bytes) in fpu.ymm.iter_mut().zip(source).take(self.vector_registers)
                {
                    register[half] = *bytes;
                }
            }
        }
    }
}

pub fn store_fpu(fpu: &Fpu) -> [u8; XSAVE_SIZE] {
    let mut area = XsaveArea::new_zeroed();
    Selection::EVERYTHING.store(fpu, &mut area);
    transmute!(area)
}

pub fn load_fpu(fpu: &mut Fpu, bytes: &[u8; XSAVE_SIZE]) {
    let area: XsaveArea = transmute!(*bytes);
    Selection::EVERYTHING.load(fpu, &area);
    fpu.fxsave.mxcsr = area.fxsave.mxcsr & Fpu::MXCSR_MASK;
}

/// An instruction's operand, and what it holds now.
struct XsaveOperand<'a> {
    span: Span<'a>,
    size: usize,
    area: XsaveArea,
    selection: Selection,
}

impl<'a> Core<'a> {
    fn read_xsave_operand(
        &mut self,
        instruction: &Instruction,
        write: bool,
    ) -> Fallible<XsaveOperand<'a>> {
        use Mnemonic::*;
        let mnemonic = instruction.mnemonic();
        let extended = matches!(mnemonic, Xsave | Xsave64 | Xrstor | Xrstor64);
        if extended && !self.state.cr4.osxsave() {
            return Err(Exception::UD);
        }
        if self.state.cr0.task_switched() || !extended && self.state.cr0.emulation() {
            return Err(NOT_AVAILABLE);
        }
        let (components, size, alignment) = match self.edx_eax() & self.state.xcr0 {
            requested if extended => (requested, xsave_size(requested), 64),
            _ => ((Xfeatures::X87 | Xfeatures::SSE).bits().into(), size_of::<FxsaveArea>(), 16),
        };
        let address =
            self.linear(instruction.memory_segment(), self.offset(instruction, 0), size, write)?;
        if !address.is_multiple_of(alignment) {
            return Err(Exception::GP);
        }
        let span = self.span(address, size, write, self.accessor())?;
        let mut area = XsaveArea::new_zeroed();
        self.read_span(span, &mut area.as_mut_bytes()[..size]);
        let wide = matches!(mnemonic, Xsave64 | Xrstor64 | Fxsave64 | Fxrstor64);
        let pointer_mask = mask(if wide { 8 } else { 4 });
        let vector_registers = if self.in_64_bit_mode() { 16 } else { 8 };
        if !extended {
            area.xstate_bv = components;
        }
        let selection = Selection { components, pointer_mask, vector_registers };
        Ok(XsaveOperand { span, size, area, selection })
    }

    pub(super) fn xsave(&mut self, instruction: &Instruction) -> Fallible {
        let XsaveOperand { span, size, mut area, selection } =
            self.read_xsave_operand(instruction, true)?;
        selection.store(self.fpu, &mut area);
        self.write_span(span, &area.as_bytes()[..size]);
        Ok(())
    }

    pub(super) fn xrstor(&mut self, instruction: &Instruction) -> Fallible {
        let XsaveOperand { size, area, selection, .. } =
            self.read_xsave_operand(instruction, false)?;
        let has_header = size > size_of::<FxsaveArea>();
        if has_header && (area.xstate_bv & !self.state.xcr0 != 0 || area.must_be_zero != [0; 2]) {
            return Err(Exception::GP);
        }
        if selection.has(Xfeatures::VECTORS) {
            self.set_mxcsr(area.fxsave.mxcsr)?;
        }
        selection.load(self.fpu, &area);
        Ok(())
    }

    pub(super) fn load_mxcsr(&mut self, instruction: &Instruction) -> Fallible {
        let vex = instruction.encoding() == EncodingKind::VEX;
        self.require_xfeatures(instruction, if vex { Xfeatures::AVX } else { Xfeatures::SSE })?;
        let value = self.read_operand(instruction, 0)?;
        self.set_mxcsr(value as u32)
    }

    fn set_mxcsr(&mut self, value: u32) -> Fallible {
        if value & !Fpu::MXCSR_MASK != 0 {
            return Err(Exception::GP);
        }
        self.fpu.fxsave.mxcsr = value;
        Ok(())
    }
}

fn copy_x87(to: &mut FxsaveArea, from: &FxsaveArea, pointer_mask: u64) {
    (to.control, to.status) = (Fpu::valid_control(from.control), from.status);
    (to.tags, to.opcode) = (from.tags & 0xFF, from.opcode & 0x7FF);
    (to.instruction, to.operand) = (from.instruction & pointer_mask, from.operand & pointer_mask);
    for (to, from) in to.registers.iter_mut().zip(from.registers) {
        *to = (u128::from_le_bytes(from) & ((1 << (8 * X87_REGISTER)) - 1)).to_le_bytes();
    }
}

//! Saves and restores the x87 and vector registers (SDM vol. 1, "Managing State Using the XSAVE
//! Feature Set"). The x87 segment selectors are always stored as zero, as CPUID says.

use iced_x86::{EncodingKind, Instruction, Mnemonic};
use x86::Exception;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::native::NOT_AVAILABLE;
use super::operand::mask;
use crate::fpu::{Fpu, Legacy, Units};
use crate::mmu::Span;
use crate::vcpu::{Core, Fallible};

/// The size of an x87 register.
const X87_REGISTER: usize = 10;

/// The standard form of the XSAVE area. FXSAVE uses its first part.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Image {
    legacy: Legacy,
    /// XSTATE_BV: the components that are not in their initial state.
    present: u64,
    /// XCOMP_BV and the word after it.
    must_be_zero: [u64; 2],
    ignored: [u64; 5],
    ymm_high: [[u8; 16]; 16],
}

/// The size of an XSAVE area with these components.
pub fn image_size(components: u64) -> usize {
    let has_avx = components & u64::from(Units::AVX.bits()) != 0;
    if has_avx { size_of::<Image>() } else { std::mem::offset_of!(Image, ymm_high) }
}

pub const XSAVE_SIZE: usize = size_of::<Image>();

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

    fn has(self, units: Units) -> bool {
        self.components & u64::from(units.bits()) != 0
    }

    fn store(self, fpu: &Fpu, image: &mut Image) {
        if self.has(Units::X87) {
            copy_x87(&mut image.legacy, &fpu.legacy, self.pointer_mask);
        }
        if self.has(Units::VECTORS) {
            (image.legacy.mxcsr, image.legacy.mxcsr_mask) = (fpu.legacy.mxcsr, Fpu::MXCSR_MASK);
        }
        for (number, &[low, high]) in fpu.ymm.iter().enumerate().take(self.vector_registers) {
            if self.has(Units::SSE) {
                image.legacy.xmm[number] = low;
            }
            image.ymm_high[number] = high;
        }
        // A processor need not notice that a component is in its initial state.
        image.present |= self.components;
    }

    /// Loads all but MXCSR.
    fn load(self, fpu: &mut Fpu, image: &Image) {
        let present = |units: Units| image.present & u64::from(units.bits()) != 0;
        if self.has(Units::X87) {
            let initial = Legacy { control: Fpu::INITIAL_CONTROL, ..Legacy::new_zeroed() };
            let source = if present(Units::X87) { &image.legacy } else { &initial };
            copy_x87(&mut fpu.legacy, source, self.pointer_mask);
            fpu.summarise_exceptions();
        }
        for (half, units, source) in
            [(0, Units::SSE, &image.legacy.xmm), (1, Units::AVX, &image.ymm_high)]
        {
            if self.has(units) {
                let source = if present(units) { source } else { &[[0; 16]; 16] };
                for (register, bytes) in fpu.ymm.iter_mut().zip(source).take(self.vector_registers)
                {
                    register[half] = *bytes;
                }
            }
        }
    }
}

pub fn store_fpu(fpu: &Fpu) -> [u8; XSAVE_SIZE] {
    let mut image = Image::new_zeroed();
    Selection::EVERYTHING.store(fpu, &mut image);
    transmute!(image)
}

pub fn load_fpu(fpu: &mut Fpu, bytes: &[u8; XSAVE_SIZE]) {
    let image: Image = transmute!(*bytes);
    Selection::EVERYTHING.load(fpu, &image);
    fpu.legacy.mxcsr = image.legacy.mxcsr & Fpu::MXCSR_MASK;
}

/// An instruction's operand, and what it holds now.
struct Transfer<'a> {
    span: Span<'a>,
    size: usize,
    image: Image,
    selection: Selection,
}

impl<'a> Core<'a> {
    fn open_image(&mut self, instruction: &Instruction, write: bool) -> Fallible<Transfer<'a>> {
        use Mnemonic::*;
        let mnemonic = instruction.mnemonic();
        let extended = matches!(mnemonic, Xsave | Xsave64 | Xrstor | Xrstor64);
        if extended && !self.state.cr4.osxsave() {
            return Err(Exception::UD);
        }
        if self.state.cr0.task_switched() || !extended && self.state.cr0.emulation() {
            return Err(NOT_AVAILABLE);
        }
        let (components, size, alignment) = match self.pair() & self.state.xcr0 {
            requested if extended => (requested, image_size(requested), 64),
            _ => ((Units::X87 | Units::SSE).bits().into(), size_of::<Legacy>(), 16),
        };
        let address =
            self.linear(instruction.memory_segment(), self.offset(instruction, 0), size, write)?;
        if !address.is_multiple_of(alignment) {
            return Err(Exception::GP);
        }
        let span = self.span(address, size, write, self.accessor())?;
        let mut image = Image::new_zeroed();
        self.read_span(span, &mut image.as_mut_bytes()[..size]);
        let wide = matches!(mnemonic, Xsave64 | Xrstor64 | Fxsave64 | Fxrstor64);
        let pointer_mask = mask(if wide { 8 } else { 4 });
        let vector_registers = if self.in_64_bit_mode() { 16 } else { 8 };
        if !extended {
            image.present = components;
        }
        let selection = Selection { components, pointer_mask, vector_registers };
        Ok(Transfer { span, size, image, selection })
    }

    pub(super) fn save_image(&mut self, instruction: &Instruction) -> Fallible {
        let Transfer { span, size, mut image, selection } = self.open_image(instruction, true)?;
        selection.store(self.fpu, &mut image);
        self.write_span(span, &image.as_bytes()[..size]);
        Ok(())
    }

    pub(super) fn restore_image(&mut self, instruction: &Instruction) -> Fallible {
        let Transfer { size, image, selection, .. } = self.open_image(instruction, false)?;
        let has_header = size > size_of::<Legacy>();
        if has_header && (image.present & !self.state.xcr0 != 0 || image.must_be_zero != [0; 2]) {
            return Err(Exception::GP);
        }
        if selection.has(Units::VECTORS) {
            self.set_mxcsr(image.legacy.mxcsr)?;
        }
        selection.load(self.fpu, &image);
        Ok(())
    }

    pub(super) fn load_mxcsr(&mut self, instruction: &Instruction) -> Fallible {
        let vex = instruction.encoding() == EncodingKind::VEX;
        self.require_units(instruction, if vex { Units::AVX } else { Units::SSE })?;
        let value = self.read_operand(instruction, 0)?;
        self.set_mxcsr(value as u32)
    }

    fn set_mxcsr(&mut self, value: u32) -> Fallible {
        if value & !Fpu::MXCSR_MASK != 0 {
            return Err(Exception::GP);
        }
        self.fpu.legacy.mxcsr = value;
        Ok(())
    }

    /// FNINIT, FLDENV, FNSTENV, FNSAVE and FRSTOR, in their protected-mode formats.
    pub(super) fn x87_environment(&mut self, instruction: &Instruction) -> Fallible {
        use Mnemonic::*;
        self.require_units(instruction, Units::X87)?;
        let (mnemonic, size) = (instruction.mnemonic(), instruction.memory_size().size());
        let registers = if matches!(mnemonic, Fnsave | Frstor) { 8 * X87_REGISTER } else { 0 };
        let mut buffer = [0; 28 + 8 * X87_REGISTER];
        if matches!(mnemonic, Fldenv | Frstor) {
            self.wait_for_x87()?;
            self.read_memory(instruction, 0, &mut buffer)?;
            let (environment, registers) = buffer[..size].split_at(size - registers);
            self.fpu.load_environment(environment);
            for (own, bytes) in
                self.fpu.legacy.registers.iter_mut().zip(registers.chunks(X87_REGISTER))
            {
                own[..X87_REGISTER].copy_from_slice(bytes);
            }
            return Ok(());
        }
        if mnemonic != Fninit {
            let span = self.checked_operand(instruction, 0, size, true)?;
            let (environment, registers) = buffer[..size].split_at_mut(size - registers);
            self.fpu.store_environment(environment);
            for (bytes, own) in registers.chunks_mut(X87_REGISTER).zip(&self.fpu.legacy.registers) {
                bytes.copy_from_slice(&own[..X87_REGISTER]);
            }
            self.write_span(span, &buffer[..size]);
        }
        if mnemonic == Fnstenv {
            self.fpu.mask_x87_exceptions();
        } else {
            self.fpu.initialise_x87();
        }
        Ok(())
    }
}

fn copy_x87(to: &mut Legacy, from: &Legacy, pointer_mask: u64) {
    (to.control, to.status) = (Fpu::valid_control(from.control), from.status);
    (to.tags, to.opcode) = (from.tags & 0xFF, from.opcode & 0x7FF);
    (to.instruction, to.operand) = (from.instruction & pointer_mask, from.operand & pointer_mask);
    for (to, from) in to.registers.iter_mut().zip(from.registers) {
        *to = (u128::from_le_bytes(from) & ((1 << (8 * X87_REGISTER)) - 1)).to_le_bytes();
    }
}

/// An environment is seven fields, of either two or four bytes.
impl Fpu {
    fn store_environment(&self, environment: &mut [u8]) {
        const UNUSED: u32 = 0xFFFF_0000;
        let legacy = &self.legacy;
        let fields = [
            UNUSED | u32::from(legacy.control),
            UNUSED | u32::from(legacy.status),
            (0..8).fold(UNUSED, |tags, physical| tags | self.full_tag(physical) << (2 * physical)),
            legacy.instruction as u32,
            u32::from(legacy.opcode) << 16,
            legacy.operand as u32,
            UNUSED,
        ];
        let width = environment.len() / fields.len();
        for (bytes, field) in environment.chunks_mut(width).zip(fields) {
            bytes.copy_from_slice(&field.to_le_bytes()[..width]);
        }
    }

    fn load_environment(&mut self, environment: &[u8]) {
        let width = environment.len() / 7;
        let [control, status, tags, instruction, opcode, operand] = std::array::from_fn(|index| {
            environment[index * width..][..width]
                .iter()
                .rfold(0, |field, &byte| field << 8 | u32::from(byte))
        });
        let legacy = &mut self.legacy;
        legacy.control = Self::valid_control(control as u16);
        legacy.tags = (0..8).fold(0, |bits, physical| {
            bits | u16::from(tags >> (2 * physical) & 3 != 3) << physical
        });
        (legacy.instruction, legacy.operand) = (instruction.into(), operand.into());
        legacy.opcode = (opcode >> 16) as u16 & 0x7FF;
        self.set_status(status as u16);
    }

    /// 0 for a valid number, 1 for zero, 2 for anything else and 3 for an empty register.
    fn full_tag(&self, physical: usize) -> u32 {
        let value = u128::from_le_bytes(self.legacy.registers[(8 + physical - self.top()) % 8]);
        match ((value >> 64) as u16 & 0x7FFF, value as u64) {
            _ if self.legacy.tags >> physical & 1 == 0 => 3,
            (0, 0) => 1,
            (1..0x7FFF, significand) if significand >> 63 == 1 => 0,
            _ => 2,
        }
    }
}

//! FNINIT, FLDENV, FNSTENV, FNSAVE and FRSTOR, in their protected-mode formats.

use iced_x86::{Instruction, Mnemonic};

use crate::fpu::{Fpu, X87_REGISTER, Xfeatures};
use crate::vcpu::{Core, Fallible};

impl Core<'_> {
    pub(super) fn x87_environment(&mut self, instruction: &Instruction) -> Fallible {
        use Mnemonic::*;
        self.require_xfeatures(instruction, Xfeatures::X87)?;
        let (mnemonic, size) = (instruction.mnemonic(), instruction.memory_size().size());
        let registers = if matches!(mnemonic, Fnsave | Frstor) { 8 * X87_REGISTER } else { 0 };
        let mut buffer = [0; 28 + 8 * X87_REGISTER];
        if matches!(mnemonic, Fldenv | Frstor) {
            self.wait_for_x87()?;
            self.read_memory(instruction, 0, &mut buffer)?;
            let (environment, registers) = buffer[..size].split_at(size - registers);
            self.fpu.load_environment(environment);
            for (own, bytes) in
                self.fpu.fxsave.registers.iter_mut().zip(registers.chunks(X87_REGISTER))
            {
                own[..X87_REGISTER].copy_from_slice(bytes);
            }
            return Ok(());
        }
        if mnemonic != Fninit {
            let span = self.check_operand(instruction, 0, size, true)?;
            let (environment, registers) = buffer[..size].split_at_mut(size - registers);
            self.fpu.store_environment(environment);
            for (bytes, own) in registers.chunks_mut(X87_REGISTER).zip(&self.fpu.fxsave.registers) {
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

/// An environment is seven fields, of either two or four bytes.
impl Fpu {
    fn store_environment(&self, environment: &mut [u8]) {
        const UNUSED: u32 = 0xFFFF_0000;
        let fxsave = &self.fxsave;
        let fields = [
            UNUSED | u32::from(fxsave.control),
            UNUSED | u32::from(fxsave.status),
            (0..8).fold(UNUSED, |tags, physical| tags | self.full_tag(physical) << (2 * physical)),
            fxsave.instruction as u32,
            u32::from(fxsave.opcode) << 16,
            fxsave.operand as u32,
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
        let fxsave = &mut self.fxsave;
        fxsave.control = Self::valid_control(control as u16);
        fxsave.tags = (0..8).fold(0, |bits, physical| {
            bits | u16::from(tags >> (2 * physical) & 3 != 3) << physical
        });
        (fxsave.instruction, fxsave.operand) = (instruction.into(), operand.into());
        fxsave.opcode = (opcode >> 16) as u16 & 0x7FF;
        self.set_status(status as u16);
    }

    /// 0 for a valid number, 1 for zero, 2 for anything else and 3 for an empty register.
    fn full_tag(&self, physical: usize) -> u32 {
        let value = u128::from_le_bytes(self.fxsave.registers[(8 + physical - self.top()) % 8]);
        match ((value >> 64) as u16 & 0x7FFF, value as u64) {
            _ if self.fxsave.tags >> physical & 1 == 0 => 3,
            (0, 0) => 1,
            (1..0x7FFF, significand) if significand >> 63 == 1 => 0,
            _ => 2,
        }
    }
}

//! BCD arithmetic, SALC and BOUND, which 64-bit mode lacks, so that no stub can run them.

use iced_x86::{Instruction, Mnemonic, Register};
use x86::{Exception, Vector};

use super::operand::sign_extend;
use super::string::result_flags;
use crate::vcpu::{Core, Fallible};

impl Core<'_> {
    /// AAA, AAS, AAM, AAD, DAA, DAS and SALC. Undefined flags stay as they are.
    pub(super) fn bcd(&mut self, instruction: &Instruction) -> Fallible {
        use Mnemonic::*;
        let (mnemonic, mut flags) = (instruction.mnemonic(), self.state.rflags);
        let ax = self.register(Register::AX) as u16;
        let [al, ah] = ax.to_le_bytes();
        let low_digit_carries = al & 0xF > 9 || flags.adjust();
        let [al, ah] = match mnemonic {
            Salc => [if flags.carry() { 0xFF } else { 0 }, ah],
            Aaa | Aas => {
                let correction = if low_digit_carries { 0x106 } else { 0 };
                let corrected = if mnemonic == Aaa {
                    ax.wrapping_add(correction)
                } else {
                    ax.wrapping_sub(correction)
                };
                flags = flags.with_adjust(low_digit_carries).with_carry(low_digit_carries);
                (corrected & 0xFF0F).to_le_bytes()
            }
            Daa | Das => {
                let high_digit_carries = al > 0x99 || flags.carry();
                let correction =
                    6 * u8::from(low_digit_carries) + 0x60 * u8::from(high_digit_carries);
                let borrows = mnemonic == Das && low_digit_carries && al < 6;
                flags =
                    flags.with_adjust(low_digit_carries).with_carry(high_digit_carries || borrows);
                [
                    if mnemonic == Daa {
                        al.wrapping_add(correction)
                    } else {
                        al.wrapping_sub(correction)
                    },
                    ah,
                ]
            }
            Aad => [al.wrapping_add(ah.wrapping_mul(instruction.immediate8())), 0],
            _ => match instruction.immediate8() {
                0 => return Err(Exception::new(Vector::DivideError, 0)),
                base => [al % base, al / base],
            },
        };
        self.set_register(Register::AX, u16::from_le_bytes([al, ah]).into());
        self.state.rflags = match mnemonic {
            Salc | Aaa | Aas => flags,
            _ => result_flags(flags, al.into(), 1),
        };
        Ok(())
    }

    pub(super) fn bound(&mut self, instruction: &Instruction) -> Fallible {
        let size = instruction.op0_register().size();
        // Each bound is an access of its own, which decides the order of their faults.
        let mut read_bound = |distance: usize| {
            let offset = self.offset(instruction, 1) + distance as u64;
            let span = self.check_access(instruction.memory_segment(), offset, size, false)?;
            Fallible::Ok(sign_extend(self.load(span, size), size))
        };
        let bounds = read_bound(0)?..=read_bound(size)?;
        let index = sign_extend(self.register(instruction.op0_register()), size);
        if bounds.contains(&index) {
            return Ok(());
        }
        Err(Exception::new(Vector::BoundRange, 0))
    }
}

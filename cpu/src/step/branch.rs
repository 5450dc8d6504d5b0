//! Near branches.

use iced_x86::{Code, ConditionCode, Instruction, Mnemonic, OpKind, Register};
use x86::{Exception, Rflags, Segment};

use super::Outcome;
use super::operand::mask;
use super::stack::item_size;
use crate::vcpu::{Core, Fallible};

pub fn is_conditional(instruction: &Instruction) -> bool {
    instruction.is_jcc_short_or_near()
        || instruction.is_jcx_short()
        || instruction.is_loop()
        || instruction.is_loopcc()
}

/// The bytes of arguments that a RET releases.
pub fn popped_arguments(instruction: &Instruction) -> usize {
    if instruction.op_count() == 1 { instruction.immediate16().into() } else { 0 }
}

impl Core<'_> {
    /// Raises #GP for a branch to an `offset` outside the segment `code`.
    pub fn check_target(&self, code: &Segment, offset: u64) -> Fallible {
        let long = self.state.efer.long_mode_active() && code.attributes.long();
        let valid = if long { x86::is_canonical(offset) } else { offset <= code.limit.into() };
        if valid { Ok(()) } else { Err(Exception::GP) }
    }

    pub(super) fn near_branch(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        if instruction.mnemonic() == Mnemonic::Ret {
            let mut stack = self.stack();
            let target =
                self.pop(&mut stack, item_size(instruction, 1) - popped_arguments(instruction))?;
            self.check_target(&self.state.cs, target)?;
            stack.advance(popped_arguments(instruction) as i64);
            self.switch_stack(&stack);
            return Ok(Outcome::Return(target));
        }
        let direct = !matches!(instruction.op0_kind(), OpKind::Register | OpKind::Memory);
        let target = if direct {
            instruction.near_branch_target()
        } else {
            self.read_operand(instruction, 0)?
        };
        if instruction.mnemonic() == Mnemonic::Jmp {
            self.check_target(&self.state.cs, target)?;
            return Ok(Outcome::Jump { target, direct });
        }
        // A fault on the stack comes before one for the target, but nothing is stored until both pass.
        let (mut stack, size) = (self.stack(), item_size(instruction, 1));
        stack.advance(-(size as i64));
        let slot = self.top(&stack, size, true)?;
        self.check_target(&self.state.cs, target)?;
        self.store(slot, size, self.next_ip(instruction));
        self.switch_stack(&stack);
        Ok(Outcome::Call { target, direct })
    }

    pub(super) fn conditional(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        let mut taken = holds(instruction.condition_code(), self.state.rflags);
        let mut counted = None;
        if instruction.is_jcx_short() {
            taken = self.register(counter(instruction.code())) == 0;
        } else if !instruction.is_jcc_short_or_near() {
            let counter = counter(instruction.code());
            let count = self.register(counter).wrapping_sub(1) & mask(counter.size());
            taken &= count != 0;
            counted = Some((counter, count));
        }
        let target = instruction.near_branch_target();
        if taken {
            self.check_target(&self.state.cs, target)?;
        }
        if let Some((counter, count)) = counted {
            self.set_register(counter, count);
        }
        Ok(Outcome::Conditional { taken, target })
    }
}

fn holds(condition: ConditionCode, flags: Rflags) -> bool {
    use ConditionCode::*;
    let less = flags.sign() != flags.overflow();
    match condition {
        None => true,
        o | no => flags.overflow() == (condition == o),
        b | ae => flags.carry() == (condition == b),
        e | ne => flags.zero() == (condition == e),
        be | a => (flags.carry() || flags.zero()) == (condition == be),
        s | ns => flags.sign() == (condition == s),
        p | np => flags.parity() == (condition == p),
        l | ge => less == (condition == l),
        le | g => (less || flags.zero()) == (condition == le),
    }
}

/// The register that a LOOP or JrCXZ uses.
#[rustfmt::skip]
fn counter(code: Code) -> Register {
    use Code::*;
    match code {
        Jcxz_rel8_16 | Jcxz_rel8_32 | Loop_rel8_16_CX | Loop_rel8_32_CX
        | Loope_rel8_16_CX | Loope_rel8_32_CX | Loopne_rel8_16_CX | Loopne_rel8_32_CX => Register::CX,
        Jrcxz_rel8_16 | Jrcxz_rel8_64 | Loop_rel8_16_RCX | Loop_rel8_64_RCX
        | Loope_rel8_16_RCX | Loope_rel8_64_RCX | Loopne_rel8_16_RCX | Loopne_rel8_64_RCX => Register::RCX,
        _ => Register::ECX,
    }
}

//! String instructions. A repeated one runs for a bounded time, and is then stepped again.

use iced_x86::{Instruction, OpKind, Register};
use x86::{Gpr, Rflags, rest_of_page};

use super::Outcome;
use super::operand::mask;
use crate::mmu::Fragment;
use crate::vcpu::{Core, Fallible};

/// The most elements, or whole pages of RAM, that one step handles.
const MAX_ITERATIONS: usize = 256;

/// One operand of a string instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Operand {
    Accumulator(Register),
    Port,
    Memory { segment: Register, pointer: Register },
}

struct Operation {
    /// The first operand: what is written, or what the second is subtracted from.
    first: Operand,
    second: Operand,
    compares: bool,
    size: usize,
    counter: Option<Register>,
}

impl Operation {
    fn of(instruction: &Instruction) -> Self {
        let mut counter = Register::RCX;
        let [first, second] = [0, 1].map(|operand| {
            use {OpKind::*, iced_x86::Register as R};
            let source = instruction.memory_segment();
            let (segment, pointer);
            (segment, pointer, counter) = match instruction.op_kind(operand) {
                MemorySegSI => (source, R::SI, R::CX),
                MemorySegESI => (source, R::ESI, R::ECX),
                MemorySegRSI => (source, R::RSI, R::RCX),
                MemoryESDI => (R::ES, R::DI, R::CX),
                MemoryESEDI => (R::ES, R::EDI, R::ECX),
                MemoryESRDI => (R::ES, R::RDI, R::RCX),
                _ if instruction.op_register(operand) == R::DX => return Operand::Port,
                _ => return Operand::Accumulator(instruction.op_register(operand)),
            };
            Operand::Memory { segment, pointer }
        });
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        Self {
            first,
            second,
            compares: instruction.rflags_written() != 0,
            size: instruction.memory_size().size(),
            counter: repeats.then_some(counter),
        }
    }
}

impl Core<'_> {
    pub(super) fn string(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        let operation = Operation::of(instruction);
        if operation.first == Operand::Port || operation.second == Operand::Port {
            self.check_port(self.register(Register::DX) as u16, operation.size)?;
        }
        let Some(counter) = operation.counter else {
            return self.one_element(&operation).map(|()| Outcome::Next);
        };
        let (single_steps, is_watched) = (self.state.rflags.trap(), self.has_breakpoints());
        let mut count = self.register(counter);
        for _ in 0..if single_steps { 1 } else { MAX_ITERATIONS } {
            if count == 0 || self.events.debug_hits != 0 {
                break;
            }
            let mut done =
                if single_steps || is_watched { 0 } else { self.many_elements(&operation, count)? };
            if done == 0 {
                self.one_element(&operation)?;
                done = 1;
            }
            count -= done;
            self.set_register(counter, count);
            if operation.compares && self.state.rflags.zero() == instruction.has_repne_prefix() {
                return Ok(Outcome::Next);
            }
        }
        Ok(if count == 0 { Outcome::Next } else { Outcome::Unfinished })
    }

    fn one_element(&mut self, operation: &Operation) -> Fallible {
        let Operation { first, second, size, .. } = *operation;
        if operation.compares {
            let (minuend, subtrahend) =
                (self.read_string_operand(first, size)?, self.read_string_operand(second, size)?);
            self.state.rflags = subtraction_flags(self.state.rflags, minuend, subtrahend, size);
        } else if let Operand::Memory { segment, pointer } = first {
            // Reading a port has side effects, so INS checks its destination first.
            if second == Operand::Port {
                self.check_access(segment, self.register(pointer), size, true)?;
            }
            let value = self.read_string_operand(second, size)?;
            let span = self.check_access(segment, self.register(pointer), size, true)?;
            self.store(span, size, value);
        } else {
            let value = self.read_string_operand(second, size)?;
            match first {
                Operand::Accumulator(register) => self.set_register(register, value),
                _ => self.write_port(self.register(Register::DX) as u16, size, value),
            }
        }
        let distance = if self.state.rflags.direction() { -(size as i64) } else { size as i64 };
        self.move_pointers(operation, distance);
        Ok(())
    }

    /// Copies or fills upwards, as far as one page of RAM goes. Returns the elements done, or 0.
    fn many_elements(&mut self, operation: &Operation, count: u64) -> Fallible<u64> {
        let Operation { first, second, size, .. } = *operation;
        let flags = self.state.rflags;
        let checks_alignment = flags.alignment_check() && self.state.cpl() == 3;
        let flat = first == Operand::Memory { segment: Register::ES, pointer: Register::RDI };
        if !flat || operation.compares || flags.direction() || checks_alignment {
            return Ok(0);
        }
        let target = self.state[Gpr::Rdi];
        let source = match second {
            Operand::Memory { segment, .. } => {
                self.linear(segment, self.state[Gpr::Rsi], size, false)?
            }
            _ => target,
        };
        let elements =
            count.min((rest_of_page(target).min(rest_of_page(source)) >> size.ilog2()) as u64);
        let (len, accessor) = (elements as usize * size, self.accessor());
        if len == 0 || second == Operand::Port {
            return Ok(0);
        }
        let from = match second {
            Operand::Memory { .. } => Some(self.span(source, len, false, accessor)?.first),
            _ => None,
        };
        let to = self.span(target, len, true, accessor)?.first;
        let _store = self.begin_store(to);
        match (to.ram(), from.map(Fragment::ram)) {
            (Some(to), Some(Some(from))) => to.rep_movs(from, size),
            (Some(to), None) => to.rep_stos(self.state[Gpr::Rax], size),
            _ => return Ok(0),
        }
        self.mark_written(to);
        self.move_pointers(operation, len as i64);
        Ok(elements)
    }

    fn read_string_operand(&mut self, end: Operand, size: usize) -> Fallible<u64> {
        Ok(match end {
            Operand::Accumulator(register) => self.register(register),
            Operand::Port => self.read_port(self.register(Register::DX) as u16, size),
            Operand::Memory { segment, pointer } => {
                let span = self.check_access(segment, self.register(pointer), size, false)?;
                self.load(span, size)
            }
        })
    }

    fn move_pointers(&mut self, operation: &Operation, distance: i64) {
        for end in [operation.first, operation.second] {
            if let Operand::Memory { pointer, .. } = end {
                self.set_register(pointer, self.register(pointer).wrapping_add_signed(distance));
            }
        }
    }
}

/// `flags`, with SF, ZF and PF describing a `result` of `size` bytes.
pub fn result_flags(flags: Rflags, result: u64, size: usize) -> Rflags {
    flags
        .with_sign(result >> (8 * size - 1) & 1 != 0)
        .with_zero(result & mask(size) == 0)
        .with_parity((result as u8).count_ones().is_multiple_of(2))
}

fn subtraction_flags(flags: Rflags, minuend: u64, subtrahend: u64, size: usize) -> Rflags {
    let result = minuend.wrapping_sub(subtrahend);
    result_flags(flags, result, size)
        .with_carry(minuend < subtrahend)
        .with_adjust(minuend & 0xF < subtrahend & 0xF)
        .with_overflow(((minuend ^ subtrahend) & (minuend ^ result)) >> (8 * size - 1) & 1 != 0)
}

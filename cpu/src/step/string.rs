//! String instructions. A repeated one runs for a bounded time, and is then stepped again.

use iced_x86::{Instruction, OpKind, Register};
use x86::{Gpr, Rflags, rest_of_page};

use super::Outcome;
use super::operand::mask;
use crate::mmu::Fragment;
use crate::vcpu::{Core, Fallible};

/// The most elements, or whole runs of RAM, that one step handles.
const ROUNDS: usize = 256;

/// One end of a string instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Accumulator(Register),
    Port,
    Memory { segment: Register, pointer: Register },
}

struct Operation {
    /// The first operand: what is written, or what the second is subtracted from.
    first: End,
    second: End,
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
                _ if instruction.op_register(operand) == R::DX => return End::Port,
                _ => return End::Accumulator(instruction.op_register(operand)),
            };
            End::Memory { segment, pointer }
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
        if operation.first == End::Port || operation.second == End::Port {
            self.check_port(self.register(Register::DX) as u16, operation.size)?;
        }
        let Some(counter) = operation.counter else {
            return self.one_element(&operation).map(|()| Outcome::Next);
        };
        let (single_steps, is_watched) = (self.state.rflags.trap(), self.has_breakpoints());
        let mut count = self.register(counter);
        for _ in 0..if single_steps { 1 } else { ROUNDS } {
            if count == 0 || self.latches.debug_hits != 0 {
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
            let (subtrahend, minuend) = (self.read_end(second, size)?, self.read_end(first, size)?);
            self.state.rflags = subtraction_flags(self.state.rflags, minuend, subtrahend, size);
        } else if let End::Memory { segment, pointer } = first {
            // A port must not be read for nothing, but memory faults in the order of its use.
            if second == End::Port {
                self.checked(segment, self.register(pointer), size, true)?;
            }
            let value = self.read_end(second, size)?;
            let span = self.checked(segment, self.register(pointer), size, true)?;
            self.store(span, size, value);
        } else {
            let value = self.read_end(second, size)?;
            match first {
                End::Accumulator(register) => self.set_register(register, value),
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
        let flat = first == End::Memory { segment: Register::ES, pointer: Register::RDI };
        if !flat || operation.compares || flags.direction() || checks_alignment {
            return Ok(0);
        }
        let target = self.state[Gpr::Rdi];
        let source = match second {
            End::Memory { segment, .. } => {
                self.linear(segment, self.state[Gpr::Rsi], size, false)?
            }
            _ => target,
        };
        let elements =
            count.min((rest_of_page(target).min(rest_of_page(source)) >> size.ilog2()) as u64);
        let (len, accessor) = (elements as usize * size, self.accessor());
        if len == 0 || second == End::Port {
            return Ok(0);
        }
        let from = match second {
            End::Memory { .. } => Some(self.span(source, len, false, accessor)?.first),
            _ => None,
        };
        let to = self.span(target, len, true, accessor)?.first;
        match (to.ram(), from.map(Fragment::ram)) {
            (Some(to), Some(Some(from))) => to.rep_movs(from, size),
            (Some(to), None) => to.rep_stos(self.state[Gpr::Rax], size),
            _ => return Ok(0),
        }
        self.mark_written(to);
        self.move_pointers(operation, len as i64);
        Ok(elements)
    }

    fn read_end(&mut self, end: End, size: usize) -> Fallible<u64> {
        Ok(match end {
            End::Accumulator(register) => self.register(register),
            End::Port => self.read_port(self.register(Register::DX) as u16, size),
            End::Memory { segment, pointer } => {
                let span = self.checked(segment, self.register(pointer), size, false)?;
                self.load(span, size)
            }
        })
    }

    fn move_pointers(&mut self, operation: &Operation, distance: i64) {
        for end in [operation.first, operation.second] {
            if let End::Memory { pointer, .. } = end {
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

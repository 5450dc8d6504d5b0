//! The stack, and the instructions that only push and pop.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};
use x86::paging::AccessMode;
use x86::{Exception, Gpr, Rflags, Segment, Vector};

use super::Outcome;
use super::operand::{canonical_range, mask, within};
use crate::mmu::Span;
use crate::vcpu::{Core, Fallible};

/// A copy of SS and RSP, which is written back once nothing can fault.
#[derive(Clone, Copy)]
pub struct Stack {
    segment: Segment,
    pointer: u64,
    /// The size in bytes of the part of the pointer that counts.
    width: usize,
}

impl Stack {
    pub fn new(segment: Segment, pointer: u64, long: bool) -> Self {
        let width = if long { 8 } else { 2 << usize::from(segment.attributes.big()) };
        Self { segment, pointer, width }
    }

    pub fn advance(&mut self, distance: i64) {
        self.set_offset(self.pointer.wrapping_add_signed(distance));
    }

    fn set_offset(&mut self, offset: u64) {
        let kept = if self.width == 2 { self.pointer & !mask(2) } else { 0 };
        self.pointer = kept | offset & mask(self.width);
    }
}

/// The size in bytes of each of the `count` values that the instruction pushes or pops.
pub fn item_size(instruction: &Instruction, count: usize) -> usize {
    instruction.stack_pointer_increment().unsigned_abs() as usize / count
}

impl<'a> Core<'a> {
    pub fn stack(&self) -> Stack {
        Stack::new(self.state.ss, self.state[Gpr::Rsp], self.in_64_bit_mode())
    }

    pub fn switch_stack(&mut self, stack: &Stack) {
        (self.state.ss, self.state[Gpr::Rsp]) = (stack.segment, stack.pointer);
    }

    /// Checks an access to the top of `stack`.
    #[inline]
    pub(super) fn top(&mut self, stack: &Stack, size: usize, write: bool) -> Fallible<Span<'a>> {
        let address = match stack.width {
            8 => canonical_range(stack.pointer, size),
            width => within(&stack.segment, stack.pointer & mask(width), size),
        };
        let address = address.ok_or(Exception::new(Vector::StackFault, 0))?;
        if stack.segment.attributes.dpl() != self.state.cpl() {
            return self.span(address, size, write, AccessMode::Supervisor);
        }
        self.check_alignment(address, size)?;
        self.span(address, size, write, self.accessor())
    }

    pub fn push(&mut self, stack: &mut Stack, value: u64, size: usize) -> Fallible {
        stack.advance(-(size as i64));
        let span = self.top(stack, size, true)?;
        self.store(span, size, value);
        Ok(())
    }

    pub(super) fn pop(&mut self, stack: &mut Stack, size: usize) -> Fallible<u64> {
        let span = self.top(stack, size, false)?;
        stack.advance(size as i64);
        Ok(self.load(span, size))
    }

    fn push_one(&mut self, value: u64, size: usize) -> Fallible {
        let mut stack = self.stack();
        self.push(&mut stack, value, size)?;
        self.switch_stack(&stack);
        Ok(())
    }

    pub(super) fn push_or_pop(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        let size = item_size(instruction, 1);
        if instruction.mnemonic() == Mnemonic::Push {
            let value = self.read_operand(instruction, 0)?;
            return self.push_one(value, size).map(|()| Outcome::Next);
        }
        let mut stack = self.stack();
        let value = self.pop(&mut stack, size)?;
        // The destination's address is computed from the new RSP.
        let before = std::mem::replace(&mut self.state[Gpr::Rsp], stack.pointer);
        let result = match (instruction.op0_kind(), instruction.op0_register()) {
            (OpKind::Register, register) if register.is_segment_register() => {
                self.load_segment(register, value as u16)
            }
            _ => self.write_operand(instruction, 0, value).map(|()| Outcome::Next),
        };
        result.inspect_err(|_| self.state[Gpr::Rsp] = before)
    }

    pub(super) fn pusha(&mut self, instruction: &Instruction) -> Fallible {
        let mut stack = self.stack();
        for number in 0..8 {
            self.push(&mut stack, self.state.gpr[number], item_size(instruction, 8))?;
        }
        self.switch_stack(&stack);
        Ok(())
    }

    pub(super) fn popa(&mut self, instruction: &Instruction) -> Fallible {
        let (mut stack, size) = (self.stack(), item_size(instruction, 8));
        // As on hardware, a fault leaves the registers before it loaded. The restart loads them again.
        for number in (0..8u32).rev() {
            let value = self.pop(&mut stack, size)?;
            if number != Gpr::Rsp as u32 {
                self.set_register(
                    if size == 2 { Register::AX } else { Register::EAX } + number,
                    value,
                );
            }
        }
        self.switch_stack(&stack);
        Ok(())
    }

    pub(super) fn pushf(&mut self, instruction: &Instruction) -> Fallible {
        self.push_one(self.state.rflags.into_bits(), item_size(instruction, 1))
    }

    pub(super) fn popf(&mut self, instruction: &Instruction) -> Fallible {
        let (mut stack, size) = (self.stack(), item_size(instruction, 1));
        let value = self.pop(&mut stack, size)?;
        self.switch_stack(&stack);
        self.state.rflags = self.popped_flags(value, size).with_resume(false);
        Ok(())
    }

    /// The flags after taking from `value` those that the current privilege may change.
    pub(super) fn popped_flags(&self, value: u64, size: usize) -> Rflags {
        let (flags, cpl) = (self.state.rflags, self.state.cpl());
        let changeable = Rflags::from_bits(Rflags::STATUS)
            .with_trap(true)
            .with_direction(true)
            .with_nested_task(true)
            .with_resume(true)
            .with_alignment_check(true)
            .with_id(true)
            .with_interrupt(cpl <= flags.iopl())
            .with_iopl(if cpl == 0 { 3 } else { 0 });
        flags.merge(value, changeable.into_bits() & mask(size))
    }

    pub(super) fn enter(&mut self, instruction: &Instruction) -> Fallible {
        let frame_pointer = frame_pointer(instruction);
        let size = frame_pointer.size();
        let mut stack = self.stack();
        self.push(&mut stack, self.state[Gpr::Rbp], size)?;
        let frame = stack.pointer;
        if let Some(outer_frames) = (instruction.immediate8_2nd() % 32).checked_sub(1) {
            let mut outer = stack;
            outer.set_offset(self.state[Gpr::Rbp]);
            for _ in 0..outer_frames {
                outer.advance(-(size as i64));
                let link = self.pop(&mut { outer }, size)?;
                self.push(&mut stack, link, size)?;
            }
            self.push(&mut stack, frame, size)?;
        }
        stack.advance(-i64::from(instruction.immediate16()));
        self.top(&stack, size, true)?;
        self.set_register(frame_pointer, frame);
        self.switch_stack(&stack);
        Ok(())
    }

    pub(super) fn leave(&mut self, instruction: &Instruction) -> Fallible {
        let frame_pointer = frame_pointer(instruction);
        let mut stack = self.stack();
        stack.set_offset(self.state[Gpr::Rbp]);
        let outer = self.pop(&mut stack, frame_pointer.size())?;
        self.set_register(frame_pointer, outer);
        self.switch_stack(&stack);
        Ok(())
    }
}

fn frame_pointer(instruction: &Instruction) -> Register {
    match instruction.code() {
        Code::Enterw_imm16_imm8 | Code::Leavew => Register::BP,
        Code::Enterd_imm16_imm8 | Code::Leaved => Register::EBP,
        _ => Register::RBP,
    }
}

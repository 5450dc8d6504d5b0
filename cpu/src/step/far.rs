//! Far transfers. Call gates, task switches and virtual-8086 mode raise #GP.

use iced_x86::{Code, Instruction, Mnemonic, OpKind};
use x86::{Exception, Gpr, Rflags, Segment, SegmentAttributes, Vector};

use super::branch::popped_arguments;
use super::operand::mask;
use super::segment::{is_null, rpl, selector_fault};
use super::{Outcome, Stack};
use crate::vcpu::{Core, Fallible};

pub fn is_far(instruction: &Instruction) -> bool {
    instruction.is_jmp_far()
        || instruction.is_jmp_far_indirect()
        || instruction.is_call_far()
        || instruction.is_call_far_indirect()
}

impl Core<'_> {
    /// The segment that `selector` names, for running the code at `offset` with `cpl`.
    fn load_code_segment(&mut self, selector: u16, offset: u64, cpl: u8) -> Fallible<Segment> {
        let mut code = self.state.cs.reloaded(selector);
        if self.state.cr0.protection() {
            let long_mode = self.state.efer.long_mode_active();
            let is_allowed = |found: SegmentAttributes| {
                let reachable = match found.is_conforming() {
                    true => found.dpl() <= cpl,
                    false => found.dpl() == cpl && rpl(selector) <= cpl,
                };
                found.is_code() && reachable && !(long_mode && found.long() && found.big())
            };
            code = self.load_descriptor(selector, is_allowed)?;
            code.selector = selector & !3 | u16::from(cpl);
        }
        self.check_target(&code, offset)?;
        Ok(code)
    }

    pub(super) fn far_branch(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        let selector = instruction.far_branch_selector();
        let (selector, offset, size) = match instruction.op0_kind() {
            OpKind::FarBranch16 => (selector, instruction.far_branch16().into(), 2),
            OpKind::FarBranch32 => (selector, instruction.far_branch32().into(), 4),
            _ => self.read_far_pointer(instruction, 0)?,
        };
        let code = self.load_code_segment(selector, offset, self.state.cpl())?;
        let calls = instruction.mnemonic() == Mnemonic::Call;
        if calls {
            let mut stack = self.stack();
            self.push(&mut stack, self.state.cs.selector.into(), size)?;
            self.push(&mut stack, self.next_ip(instruction), size)?;
            self.switch_stack(&stack);
        }
        (self.state.cs, self.state.rip) = (code, offset);
        Ok(if calls { Outcome::FarCallOrReturn } else { Outcome::FarJump })
    }

    /// RETF and IRET.
    pub(super) fn far_return(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        let size = match instruction.code() {
            Code::Iretw | Code::Retfw | Code::Retfw_imm16 => 2,
            Code::Iretd | Code::Retfd | Code::Retfd_imm16 => 4,
            _ => 8,
        };
        let from_interrupt = instruction.mnemonic() != Mnemonic::Retf;
        let (protected, old_cpl) = (self.state.cr0.protection(), self.state.cpl());
        let long_mode = self.state.efer.long_mode_active();
        // Even an IRET that faults unblocks NMIs.
        if from_interrupt && std::mem::take(&mut self.events.nmi_blocked) {
            self.slice.poll_due = true;
        }
        if from_interrupt && protected && self.state.rflags.nested_task() {
            return Err(Exception::GP);
        }
        let mut stack = self.stack();
        let offset = self.pop(&mut stack, size)?;
        let selector = self.pop(&mut stack, size)? as u16;
        let mut flags = self.state.rflags;
        if from_interrupt {
            let popped = self.pop(&mut stack, size)?;
            if Rflags::from_bits(popped).virtual_8086() && protected && !long_mode && old_cpl == 0 {
                return Err(Exception::GP);
            }
            flags = self.popped_flags(popped, size);
        }
        stack.advance(popped_arguments(instruction) as i64);

        let cpl = if protected { rpl(selector) } else { 0 };
        if cpl < old_cpl {
            return Err(selector_fault(Vector::GeneralProtection, selector));
        }
        let code = self.load_code_segment(selector, offset, cpl)?;
        if cpl > old_cpl || from_interrupt && self.in_64_bit_mode() {
            let pointer = self.pop(&mut stack, size)?;
            let selector = self.pop(&mut stack, size)? as u16;
            let long = long_mode && code.attributes.long();
            stack = Stack::new(self.load_stack_segment(selector, cpl, long)?, pointer, long);
            stack.advance(popped_arguments(instruction) as i64);
        }
        self.switch_stack(&stack);
        (self.state.cs, self.state.rip, self.state.rflags) = (code, offset, flags);
        if cpl > old_cpl {
            self.drop_privileged_segments();
        }
        Ok(if from_interrupt { Outcome::FarJump } else { Outcome::FarCallOrReturn })
    }

    fn drop_privileged_segments(&mut self) {
        let cpl = self.state.cpl();
        let state = &mut *self.state;
        for segment in [&mut state.es, &mut state.ds, &mut state.fs, &mut state.gs] {
            let attributes = segment.attributes;
            if is_null(segment.selector) || attributes.dpl() < cpl && !attributes.is_conforming() {
                *segment = Segment { base: segment.base, ..Segment::default() };
            }
        }
    }

    /// SYSCALL, SYSENTER and their returns, as Intel's processors run them.
    pub(super) fn fast_system_call(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        use Mnemonic::*;
        let mnemonic = instruction.mnemonic();
        let (long_mode, next) = (self.state.efer.long_mode_active(), instruction.next_ip());
        let entry_selector = self.state.msrs.sysenter_cs as u16;
        let is_64_bit = self.in_64_bit_mode();
        if matches!(mnemonic, Syscall | Sysret | Sysretq) {
            // AMD's processors also have SYSCALL in compatibility mode.
            let is_offered = is_64_bit
                || mnemonic == Syscall && long_mode && x86::cpuid::is_amd(self.bus.cpuid(0, 0));
            if !is_offered || !self.state.efer.syscall() {
                return Err(Exception::UD);
            }
        } else if !self.state.cr0.protection() || is_null(entry_selector) {
            return Err(Exception::GP);
        }
        let long = matches!(mnemonic, Sysretq | Sysexitq);
        let target = |value: u64| match long {
            true if !x86::is_canonical(value) => Err(Exception::GP),
            _ => Ok(value & mask(if long { 8 } else { 4 })),
        };
        if !matches!(mnemonic, Syscall | Sysenter) {
            self.require_cpl0()?;
        }
        let state = &mut *self.state;
        let (code, stack, cpl, long) = match mnemonic {
            Syscall => {
                (state[Gpr::Rcx], state[Gpr::R11]) = (next, state.rflags.into_bits());
                state.rflags = state.rflags.merge(0, state.msrs.syscall_mask).with_always_set(true);
                state.rip = if is_64_bit { state.msrs.lstar } else { state.msrs.cstar };
                let selector = (state.msrs.star >> 32) as u16;
                (selector & !3, selector.wrapping_add(8), 0, true)
            }
            Sysenter => {
                let width = mask(if long_mode { 8 } else { 4 });
                state.rip = state.msrs.sysenter_eip & width;
                state[Gpr::Rsp] = state.msrs.sysenter_esp & width;
                state.rflags.set_interrupt(false);
                (entry_selector & !3, (entry_selector & !3).wrapping_add(8), 0, long_mode)
            }
            Sysret | Sysretq => {
                self.state.rip = target(self.state[Gpr::Rcx])?;
                self.state.rflags = self.popped_flags(self.state[Gpr::R11], 8).with_resume(false);
                let base = (self.state.msrs.star >> 48) as u16 | 3;
                (base.wrapping_add(if long { 16 } else { 0 }), base.wrapping_add(8), 3, long)
            }
            _ => {
                (state.rip, state[Gpr::Rsp]) = (target(state[Gpr::Rdx])?, target(state[Gpr::Rcx])?);
                let selector = entry_selector.wrapping_add(if long { 32 } else { 16 }) | 3;
                (selector, selector.wrapping_add(8), 3, long)
            }
        };
        self.state.cs = Segment::flat_code(code, cpl, long);
        self.state.ss = Segment::flat_data(stack, cpl);
        Ok(Outcome::FarJump)
    }
}

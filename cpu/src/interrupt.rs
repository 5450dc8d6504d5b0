//! Delivers interrupts and exceptions (SDM vol. 3, "Interrupt and Exception Handling").
//!
//! Task gates and virtual-8086 mode are not implemented.

use bitfield_struct::bitfield;
use flow::{Event, Kind, Outcomes};
use x86::paging::AccessMode;
use x86::{Exception, Gpr, Segment, SegmentAttributes, Vector};

use crate::Exit;
use crate::step::{Stack, is_null, selector_fault};
use crate::vcpu::{Core, Fallible};

/// Offsets in a task-state segment.
const TSS_STACKS: u64 = 4;
const TSS_INTERRUPT_STACKS: u64 = 0x24;

/// A delivery can become a #GP, that a page fault, and that a double fault. Only an #AC that raises
/// itself goes on for longer, and a real processor hangs on that.
const MAX_NESTED_FAULTS: usize = 8;

#[derive(Clone, Copy)]
pub enum Cause {
    /// An interrupt, or an exception that another accelerator has already begun to deliver.
    External {
        vector: u8,
        error_code: Option<u32>,
    },
    Exception(Exception),
    /// INT n, INT3 or INTO, and the offset of the instruction after it.
    Software {
        vector: u8,
        next: u64,
    },
    /// INT1, which ignores the gate's DPL.
    Breakpoint {
        next: u64,
    },
}

/// An entry of the IDT. Outside long mode it has only the lower half.
#[bitfield(u128)]
struct Gate {
    offset_low: u16,
    selector: u16,
    #[bits(3)]
    stack: u8,
    #[bits(5)]
    __: u8,
    keeps_interrupts: bool,
    /// 0b11 in interrupt and trap gates.
    #[bits(2)]
    kind: u8,
    /// Clear in a 16-bit gate.
    wide: bool,
    code_or_data: bool,
    #[bits(2)]
    dpl: u8,
    present: bool,
    #[bits(48)]
    offset_high: u64,
    __: u32,
}

/// What a handler finds on its stack, beside the old stack and code segment.
struct Interrupted {
    flags: u64,
    ip: u64,
    error_code: Option<u32>,
}

impl Core<'_> {
    /// Delivers `cause`, or whatever exception that raises in turn.
    pub fn raise(&mut self, mut cause: Cause) -> Result<(), Exit> {
        // A guest that does nothing but fault must still be stoppable.
        self.slice.poll_due = true;
        for _ in 0..MAX_NESTED_FAULTS {
            if self.vmx.is_nested()
                && let Cause::Exception(exception) = cause
                && let Some(exited) = self.exit_for_exception(exception, None)
            {
                return exited;
            }
            if let Cause::Exception(Exception { vector: Vector::PageFault, address, .. }) = cause {
                self.state.cr2 = address;
            }
            let Err(mut second) = self.deliver(cause) else { return Ok(()) };
            if self.vmx.is_nested()
                && let Some(exited) = self.exit_for_exception(second, Some(cause))
            {
                return exited;
            }
            if second.vector == Vector::PageFault {
                self.state.cr2 = second.address;
            } else {
                // The EXT bit: the program did not ask for this delivery.
                second.error_code |= 1;
            }
            cause = Cause::Exception(match cause {
                Cause::Exception(first) if first.vector == Vector::DoubleFault => break,
                Cause::Exception(first) if first.causes_double_fault(&second) => {
                    Exception::new(Vector::DoubleFault, 0)
                }
                _ => second,
            });
        }
        if self.vmx.is_nested() { self.exit_for_triple_fault() } else { Err(Exit::Shutdown) }
    }

    pub fn deliver(&mut self, cause: Cause) -> Fallible {
        let from = self.linear_ip();
        let mut flags = self.state.rflags;
        let (vector, ip, error_code) = match cause {
            Cause::External { vector, error_code } => (vector, self.state.rip, error_code),
            Cause::Software { vector, next } => (vector, next, None),
            Cause::Breakpoint { next } => (Vector::Debug as u8, next, None),
            Cause::Exception(exception) => {
                // So that the instruction does not hit its breakpoint again when it restarts.
                flags.set_resume(exception.vector != Vector::Debug || flags.resume());
                let error_code = exception.has_error_code().then_some(exception.error_code);
                (exception.vector as u8, self.state.rip, error_code)
            }
        };
        let interrupted = Interrupted { flags: flags.into_bits(), ip, error_code };
        if self.state.cr0.protection() {
            let gate = self.gate(vector, matches!(cause, Cause::Software { .. }))?;
            self.enter_gate(gate, interrupted)?;
        } else {
            self.enter_real_handler(vector, interrupted)?;
        }
        let flags = self.state.rflags.with_trap(false).with_nested_task(false);
        self.state.rflags = flags.with_resume(false);
        self.events.shadow = false;
        if matches!(cause, Cause::Software { .. } | Cause::Breakpoint { .. }) {
            self.log(Outcomes::NONE, Kind::Conditional, 0, 1);
        }
        self.end_batch(Event::Interrupt { from, to: self.trace_context() });
        Ok(())
    }

    fn gate(&mut self, vector: u8, software: bool) -> Fallible<Gate> {
        let long = self.state.efer.long_mode_active();
        let fault = |kind| Exception::new(kind, u32::from(vector) * 8 + 2);
        let mut bytes = [0; 16];
        self.read_idt(
            vector,
            &mut bytes[..if long { 16 } else { 8 }],
            fault(Vector::GeneralProtection),
        )?;
        let gate = Gate(u128::from_le_bytes(bytes));
        let valid = gate.kind() == 0b11 && !gate.code_or_data() && (gate.wide() || !long);
        if !valid || software && gate.dpl() < self.state.cpl() {
            return Err(fault(Vector::GeneralProtection));
        }
        if gate.present() { Ok(gate) } else { Err(fault(Vector::SegmentNotPresent)) }
    }

    fn read_idt(&mut self, vector: u8, entry: &mut [u8], beyond_limit: Exception) -> Fallible {
        let offset = u64::from(vector) * entry.len() as u64;
        if offset + entry.len() as u64 - 1 > self.state.idt.limit.into() {
            return Err(beyond_limit);
        }
        self.read_linear(self.state.idt.base.wrapping_add(offset), entry, AccessMode::Supervisor)
    }

    fn enter_gate(&mut self, gate: Gate, interrupted: Interrupted) -> Fallible {
        let (long, old_cpl) = (self.state.efer.long_mode_active(), self.state.cpl());
        let mut code = self.load_descriptor(gate.selector(), |attributes| {
            attributes.is_code()
                && attributes.dpl() <= old_cpl
                && (!long || attributes.long() && !attributes.big())
        })?;
        let cpl = if code.attributes.is_conforming() { old_cpl } else { code.attributes.dpl() };
        code.selector = code.selector & !3 | u16::from(cpl);
        let handler =
            u64::from(gate.offset_low()) | if gate.wide() { gate.offset_high() << 16 } else { 0 };
        let mut stack =
            if long { self.long_mode_stack(gate, cpl)? } else { self.protected_mode_stack(cpl)? };
        self.check_target(&code, handler)?;

        let size = if long { 8 } else { 2 << usize::from(gate.wide()) };
        if long || cpl != old_cpl {
            self.push(&mut stack, self.state.ss.selector.into(), size)?;
            self.push(&mut stack, self.state[Gpr::Rsp], size)?;
        }
        self.push_interrupted(&mut stack, &interrupted, size)?;
        self.switch_stack(&stack);
        (self.state.cs, self.state.rip) = (code, handler);
        if !gate.keeps_interrupts() {
            self.state.rflags.set_interrupt(false);
        }
        Ok(())
    }

    fn push_interrupted(
        &mut self,
        stack: &mut Stack,
        interrupted: &Interrupted,
        size: usize,
    ) -> Fallible {
        self.push(stack, interrupted.flags, size)?;
        self.push(stack, self.state.cs.selector.into(), size)?;
        self.push(stack, interrupted.ip, size)?;
        interrupted.error_code.map_or(Ok(()), |code| self.push(stack, code.into(), size))
    }

    fn long_mode_stack(&mut self, gate: Gate, cpl: u8) -> Fallible<Stack> {
        let inner = cpl != self.state.cpl();
        let pointer = match gate.stack().checked_sub(1) {
            Some(index) => self.read_tss(TSS_INTERRUPT_STACKS + 8 * u64::from(index))?,
            None if inner => self.read_tss(TSS_STACKS + 8 * u64::from(cpl))?,
            None => self.state[Gpr::Rsp],
        };
        let attributes = SegmentAttributes::new().with_dpl(cpl);
        let null = Segment { selector: cpl.into(), attributes, ..Segment::default() };
        Ok(Stack::new(if inner { null } else { self.state.ss }, pointer & !0xF, true))
    }

    fn protected_mode_stack(&mut self, cpl: u8) -> Fallible<Stack> {
        if cpl == self.state.cpl() {
            return Ok(self.stack());
        }
        let entry = self.read_tss(TSS_STACKS + 8 * u64::from(cpl))?;
        let selector = (entry >> 32) as u16;
        let segment = self.load_stack_segment(selector, cpl, false).map_err(|fault| match fault
            .vector
        {
            Vector::GeneralProtection if is_null(selector) => Exception::new(Vector::InvalidTss, 0),
            Vector::GeneralProtection => selector_fault(Vector::InvalidTss, selector),
            _ => fault,
        })?;
        Ok(Stack::new(segment, entry & 0xFFFF_FFFF, false))
    }

    fn read_tss(&mut self, offset: u64) -> Fallible<u64> {
        let tss = self.state.tr;
        if offset + 7 > tss.limit.into() {
            return Err(selector_fault(Vector::InvalidTss, tss.selector));
        }
        self.read_system(tss.base.wrapping_add(offset), 8)
    }

    fn enter_real_handler(&mut self, vector: u8, interrupted: Interrupted) -> Fallible {
        let mut entry = [0; 4];
        self.read_idt(vector, &mut entry, Exception::GP)?;
        let mut stack = self.stack();
        self.push_interrupted(&mut stack, &Interrupted { error_code: None, ..interrupted }, 2)?;
        self.switch_stack(&stack);
        self.state.cs = self.state.cs.reloaded(u16::from_le_bytes([entry[2], entry[3]]));
        self.state.rip = u16::from_le_bytes([entry[0], entry[1]]).into();
        self.state.rflags = self.state.rflags.with_interrupt(false).with_alignment_check(false);
        Ok(())
    }
}

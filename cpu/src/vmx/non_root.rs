//! What a nested guest does that exits, or works differently (SDM vol. 3, "VMX Non-Root Operation").

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use x86::paging::PageTables;
use x86::{Cr0, Exception, Gpr, Vector};

use super::exit::{Reason, VectoredEvent, VmExit};
use super::vmcs::*;
use super::{Controls, EXIT};
use crate::interrupt::Cause;
use crate::step::Outcome;
use crate::vcpu::{Core, Fallible};
use crate::{Accepts, Exit, Signal};

/// An instruction's exit and its qualification, unless it does not exit.
type InstructionExit = Option<(Reason, u64)>;

// The kinds of access to a control register, where a qualification has them.
const MOV_FROM: u64 = 1 << 4;
const CLTS: u64 = 2 << 4;
const LMSW: u64 = 3 << 4;

impl Core<'_> {
    /// `shadowed` says whether the last instruction holds interrupts off.
    #[inline(never)]
    pub fn execute_nested(
        &mut self,
        instruction: &Instruction,
        shadowed: bool,
    ) -> Fallible<Outcome> {
        let nmi_blocked = self.events.nmi_blocked;
        self.intercept(instruction).inspect_err(|&error| {
            // The instruction has not run.
            if error == EXIT {
                (self.events.shadow, self.events.nmi_blocked) = (shadowed, nmi_blocked);
            }
        })
    }

    fn controls(&self) -> Controls {
        self.vmx.nested.expect("a nested guest runs")
    }

    fn intercept(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        let length = instruction.len() as u8;
        if let Some((reason, qualification)) = self.instruction_exit(instruction)? {
            return Err(self.request_exit(VmExit { qualification, length, ..reason.into() }));
        }
        let event = match instruction.mnemonic() {
            Mnemonic::Int1 => EventInfo::of(EventInfo::INT1, Vector::Debug as u8),
            Mnemonic::Int3 => EventInfo::of(EventInfo::INT3_OR_INTO, Vector::Breakpoint as u8),
            Mnemonic::Into if self.state.rflags.overflow() => {
                EventInfo::of(EventInfo::INT3_OR_INTO, Vector::Overflow as u8)
            }
            _ => return self.execute_masked(instruction),
        };
        if self.intercepts(event.vector()) {
            return Err(self.request_exit(VmExit {
                event: (event, 0),
                length,
                ..VmExit::default()
            }));
        }
        self.execute(instruction)
    }

    /// A fault for lack of privilege comes before the exit.
    fn instruction_exit(&mut self, instruction: &Instruction) -> Fallible<InstructionExit> {
        use Mnemonic::*;
        let (Controls { primary, secondary, .. }, cr4) = (self.controls(), self.state.cr4);
        let (is_kernel, selector) = (self.state.cpl() == 0, self.state[Gpr::Rcx] as u32);
        let may_read_time = is_kernel || !cr4.time_stamp_disable();
        let reason = match instruction.mnemonic() {
            In | Out | Insb | Insw | Insd | Outsb | Outsw | Outsd if primary.io() => {
                return self.io_exit(instruction);
            }
            Mov => return Ok(self.mov_exit(instruction)),
            Clts | Lmsw if is_kernel => return self.clts_lmsw_exit(instruction),
            Invlpg if is_kernel && primary.invlpg() => {
                let base = self.segment_base(instruction.memory_segment());
                return Ok(Some((Reason::Invlpg, base.wrapping_add(self.offset(instruction, 0)))));
            }
            Cpuid => Reason::Cpuid,
            Hlt if is_kernel && primary.hlt() => Reason::Hlt,
            Invd if is_kernel => Reason::Invd,
            Rdpmc if primary.rdpmc() && (is_kernel || cr4.user_counters()) => Reason::Rdpmc,
            Rdtscp if !secondary.has_rdtscp() => return Err(Exception::UD),
            Rdtsc if primary.rdtsc() && may_read_time => Reason::Rdtsc,
            Rdtscp if primary.rdtsc() && may_read_time => Reason::Rdtscp,
            Rdmsr if is_kernel && self.msr_exits(selector, false) => Reason::Rdmsr,
            Wrmsr if is_kernel && self.msr_exits(selector, true) => Reason::Wrmsr,
            Xsetbv if is_kernel && cr4.osxsave() => Reason::Xsetbv,
            Vmcall => Reason::Vmcall,
            Vmclear => Reason::Vmclear,
            Vmlaunch => Reason::Vmlaunch,
            Vmptrld => Reason::Vmptrld,
            Vmptrst => Reason::Vmptrst,
            Vmread => Reason::Vmread,
            Vmresume => Reason::Vmresume,
            Vmwrite => Reason::Vmwrite,
            Vmxoff => Reason::Vmxoff,
            Vmxon => Reason::Vmxon,
            Invept => Reason::Invept,
            _ => return Ok(None),
        };
        Ok(Some((reason, 0)))
    }

    fn msr_exits(&self, index: u32, is_write: bool) -> bool {
        const BITS: u32 = 0x2000;
        let half = [0, 0xC000_0000].iter().position(|&first| index.wrapping_sub(first) < BITS);
        half.filter(|_| self.controls().primary.has_msr_bitmaps()).is_none_or(|half| {
            let bit = u64::from((2 * u32::from(is_write) + half as u32) * BITS + index % BITS);
            self.ram.load(self.vmx.vmcs[MSR_BITMAP] + bit / 64 * 8) >> (bit % 64) & 1 != 0
        })
    }

    fn io_exit(&mut self, instruction: &Instruction) -> Fallible<InstructionExit> {
        use Mnemonic::*;
        let (reads, is_string) = (
            matches!(instruction.mnemonic(), In | Insb | Insw | Insd),
            instruction.is_string_instruction(),
        );
        let size = if is_string {
            instruction.memory_size().size()
        } else {
            instruction.op_register((!reads).into()).size()
        };
        let port = self.read_operand(instruction, reads.into())? as u16;
        self.check_port(port, size)?;
        let repeats = is_string && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
        let flags =
            [reads, is_string, repeats, instruction.op_kind(reads.into()) != OpKind::Register];
        let flags = flags.iter().rfold(0, |bits, &flag| bits << 1 | u64::from(flag));
        Ok(Some((Reason::Io, u64::from(port) << 16 | flags << 3 | (size as u64 - 1))))
    }

    /// The mask and the read shadow of CR0 or CR4.
    fn mask_and_shadow(&self, register: Register) -> Option<(u64, u64)> {
        let vmcs = &self.vmx.vmcs;
        match register {
            Register::CR0 => Some((vmcs[CR0_GUEST_HOST_MASK], vmcs[CR0_READ_SHADOW])),
            Register::CR4 => Some((vmcs[CR4_GUEST_HOST_MASK], vmcs[CR4_READ_SHADOW])),
            _ => None,
        }
    }

    fn mov_exit(&self, instruction: &Instruction) -> InstructionExit {
        let (to, from, primary) =
            (instruction.op0_register(), instruction.op1_register(), self.controls().primary);
        let reads = from.is_cr() || from.is_dr();
        let (system, general) = if reads { (from, to) } else { (to, from) };
        let exits = match (system, reads) {
            _ if system.is_dr() => primary.mov_dr() && system <= Register::DR7,
            _ if self.state.cpl() != 0 => false,
            (Register::CR3, true) => primary.cr3_store(),
            (Register::CR3, false) => primary.cr3_load(),
            (Register::CR8, true) => primary.cr8_store(),
            (Register::CR8, false) => primary.cr8_load(),
            _ => {
                !reads
                    && self
                        .mask_and_shadow(system)
                        .is_some_and(|(mask, shadow)| (self.register(general) ^ shadow) & mask != 0)
            }
        };
        let reason = if system.is_dr() { Reason::DebugRegister } else { Reason::ControlRegister };
        exits.then(|| {
            (
                reason,
                system.number() as u64
                    | if reads { MOV_FROM } else { 0 }
                    | (general.number() as u64) << 8,
            )
        })
    }

    fn clts_lmsw_exit(&mut self, instruction: &Instruction) -> Fallible<InstructionExit> {
        let (mask, shadow) = (self.vmx.vmcs[CR0_GUEST_HOST_MASK], self.vmx.vmcs[CR0_READ_SHADOW]);
        if instruction.mnemonic() == Mnemonic::Clts {
            return Ok(Cr0::from(mask & shadow)
                .task_switched()
                .then_some((Reason::ControlRegister, CLTS)));
        }
        // It cannot clear CR0.PE.
        let (word, is_memory) =
            (self.read_operand(instruction, 0)?, instruction.op0_kind() == OpKind::Memory);
        let exits = ((word | shadow & 1) ^ shadow) & mask & 0xF != 0;
        Ok(exits
            .then_some((Reason::ControlRegister, LMSW | u64::from(is_memory) << 6 | word << 16)))
    }

    /// Runs an instruction that does not exit. It sees and changes only the unmasked bits of CR0 and CR4.
    fn execute_masked(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        let register = match instruction.mnemonic() {
            Mnemonic::Smsw | Mnemonic::Lmsw | Mnemonic::Clts => Register::CR0,
            Mnemonic::Mov if to.is_cr() => to,
            Mnemonic::Mov => from,
            _ => Register::None,
        };
        let may_run = self.state.cpl() == 0 || instruction.mnemonic() == Mnemonic::Smsw;
        let Some((mask, shadow)) = self.mask_and_shadow(register).filter(|_| may_run) else {
            return self.execute(instruction);
        };
        let real: u64 =
            if register == Register::CR0 { self.state.cr0.into() } else { self.state.cr4.into() };
        let written = match instruction.mnemonic() {
            Mnemonic::Clts => Cr0::from(real).with_task_switched(false).into(),
            Mnemonic::Lmsw => real & !0xE | self.read_operand(instruction, 0)? & 0xF,
            _ if to == register => self.register(from),
            _ => {
                return self
                    .write_operand(instruction, 0, real & !mask | shadow & mask)
                    .map(|()| Outcome::Next);
            }
        };
        self.set_system_register(register, written & !mask | real & mask).map(|()| Outcome::Next)
    }

    /// Whether a nested guest runs whose exceptions with this vector exit.
    pub fn intercepts(&self, vector: u8) -> bool {
        self.vmx.is_nested() && self.vmx.vmcs[EXCEPTION_BITMAP] >> vector & 1 != 0
    }

    /// Exits, if `exception` must. It came up while delivering the cause `during`, if there is one.
    #[inline(never)]
    pub fn exit_for_exception(
        &mut self,
        exception: Exception,
        during: Option<Cause>,
    ) -> Option<Result<(), Exit>> {
        let Exception { vector, error_code, address } = exception;
        let vmcs = &self.vmx.vmcs;
        let is_inverted = vector == Vector::PageFault
            && u64::from(error_code) & vmcs[PAGE_FAULT_ERROR_CODE_MASK]
                != vmcs[PAGE_FAULT_ERROR_CODE_MATCH];
        let exit = if exception == EXIT {
            self.vmx.exit
        } else if self.intercepts(vector as u8) != is_inverted {
            let event = self.event_info(Cause::Exception(exception));
            VmExit {
                event,
                qualification: address,
                is_fault: vector != Vector::Debug,
                ..VmExit::default()
            }
        } else {
            return None;
        };
        Some(self.exit_nested(exit, during.map(|cause| self.event_info(cause))))
    }

    fn event_info(&self, cause: Cause) -> VectoredEvent {
        let vmcs = &self.vmx.vmcs;
        match cause {
            Cause::Exception(it) => {
                let has_error_code = it.has_error_code() && self.state.cr0.protection();
                (
                    EventInfo::of(EventInfo::EXCEPTION, it.vector as u8)
                        .with_has_error_code(has_error_code),
                    it.error_code,
                )
            }
            Cause::External { vector, .. } if !self.vmx.is_injecting => (
                EventInfo::of(
                    if vector == Vector::Nmi as u8 { EventInfo::NMI } else { EventInfo::INTERRUPT },
                    vector,
                ),
                0,
            ),
            _ => (vmcs[VM_ENTRY_INTR_INFO].into(), vmcs[VM_ENTRY_EXCEPTION_ERROR_CODE] as u32),
        }
    }

    pub fn exit_for_triple_fault(&mut self) -> Result<(), Exit> {
        self.exit_nested(Reason::TripleFault.into(), None)
    }

    /// Delivers what the entry has asked for, and then exits or delivers for the most urgent signal or open window.
    #[inline(never)]
    pub fn poll_nested(&mut self) -> Result<(), Exit> {
        if let Some(cause) = self.vmx.injection.take() {
            self.vmx.is_injecting = true;
            let delivered = self.raise(cause);
            self.vmx.is_injecting = false;
            return delivered;
        }
        let (Controls { pin, primary, .. }, interrupts) =
            (self.controls(), self.state.rflags.interrupt());
        if primary.nmi_window() && !self.events.nmi_blocked {
            return self.exit_nested(Reason::NmiWindow.into(), None);
        } else if primary.interrupt_window() && interrupts {
            return self.exit_nested(Reason::InterruptWindow.into(), None);
        }
        let accepts = Accepts {
            interrupts: interrupts || pin.interrupts_exit(),
            nmi: !self.events.nmi_blocked || pin.virtual_nmis(),
        };
        (self.slice.poll_due, self.slice.awaits_window) =
            (false, !interrupts && (primary.interrupt_window() || !accepts.interrupts));
        let (reason, event) = match self.bus.take_signal(accepts) {
            Some(Signal::Interrupt(vector)) if pin.interrupts_exit() => {
                (Reason::Interrupt, EventInfo::of(EventInfo::INTERRUPT, vector))
            }
            Some(Signal::Nmi) if pin.nmis_exit() => {
                (Reason::ExceptionOrNmi, EventInfo::of(EventInfo::NMI, Vector::Nmi as u8))
            }
            signal => return self.handle_signal(signal, accepts),
        };
        self.exit_nested(VmExit { event: (event, 0), ..reason.into() }, None)
    }
}

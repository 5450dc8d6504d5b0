//! Runs one instruction at a time, in any mode.
//!
//! Computation still runs on the host's CPU, in a stub. An instruction that faults changes no register,
//! unless hardware would, and RIP stays on it until it is done.

mod bcd;
mod branch;
mod far;
mod masked;
mod msr;
mod native;
mod operand;
mod port_io;
mod segment;
mod stack;
mod string;
mod system;
mod x87_environment;
mod xsave;

use std::ops::Range;

use flow::{Event, Kind, Outcomes};
use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, Mnemonic, Register};
use memory::line_mask;
use x86::debug::Dr6;
use x86::{CodeSize, Exception, MAX_INSTRUCTION_LENGTH, PAGE_SIZE, Vector, rest_of_page};

pub use self::segment::{is_null, selector_fault};
pub use self::stack::Stack;
pub use self::system::CR4_SUPPORTED;
pub use self::xsave::{XSAVE_SIZE, load_fpu, store_fpu};
use crate::interrupt::Cause;
use crate::jit::TableId;
use crate::jit::allowlist::{is_no_op, native_xfeatures};
use crate::vcpu::{Core, Fallible};

/// A vCPU that keeps rewriting code must not hold up another for ever.
const MAX_REFETCHES: usize = 16;

/// How an instruction ended. Targets are offsets in the code segment.
#[derive(Clone, Copy)]
pub enum Outcome {
    Next,
    /// Interrupts are held off until the next instruction has run.
    Shadow,
    /// A repeated string instruction has more to do.
    Unfinished,
    Conditional {
        taken: bool,
        target: u64,
    },
    Jump {
        target: u64,
        direct: bool,
    },
    Call {
        target: u64,
        direct: bool,
    },
    Return(u64),
    /// RIP is set already.
    FarJump,
    /// RIP is set already.
    FarCallOrReturn,
    NewCr3,
    PtWrite {
        value: u64,
        wide: bool,
    },
    /// An interrupt handler has been entered.
    Interrupted,
}

impl Core<'_> {
    pub fn step(&mut self) -> Fallible {
        if self.check_breakpoints()? {
            return Ok(());
        }
        let instruction =
            if self.trace.reports_code_pages { self.fetch_reported() } else { self.fetch() }?;
        self.run_instruction(instruction)
    }

    /// Fetches the instruction as the bus has seen it, although another vCPU may be patching it.
    fn fetch_reported(&mut self) -> Fallible<Instruction> {
        let mut instruction = self.fetch()?;
        for _ in 0..MAX_REFETCHES {
            self.report_code_pages();
            self.ram.code_watch().wait_for_stores();
            if !self.invalidations.has_dropped_code() {
                break;
            }
            self.apply_invalidations();
            instruction = self.fetch()?;
        }
        Ok(instruction)
    }

    /// Steps the instruction at RIP.
    pub fn step_decoded(&mut self, instruction: Instruction) -> Fallible {
        if self.check_breakpoints()? { Ok(()) } else { self.run_instruction(instruction) }
    }

    /// Handles breakpoints and probes at RIP, and says whether the instruction is not to run now.
    #[inline]
    fn check_breakpoints(&mut self) -> Fallible<bool> {
        if self.has_breakpoints() {
            self.check_instruction_breakpoints()?;
        }
        if !self.probes.is_empty()
            && !self.vmx.is_nested()
            && self.probes.contains(&self.linear_ip())
        {
            self.end_slice();
            if self.bus.stops_at_probe(self.state) {
                self.slice.stops_at_probe = true;
                return Ok(true);
            }
            if !self.events.nmi_blocked && !self.events.shadow && self.bus.nmi_at_probe(self.state)
            {
                self.events.nmi_blocked = true;
                let nmi = Cause::External { vector: Vector::Nmi as u8, error_code: None };
                return self.deliver(nmi).map(|()| true);
            }
            self.bus.on_probe(self.state);
        }
        Ok(false)
    }

    fn run_instruction(&mut self, mut instruction: Instruction) -> Fallible {
        if self.in_64_bit_mode()
            && !matches!(instruction.segment_prefix(), Register::FS | Register::GS)
        {
            // The other overrides do not even choose between #SS and #GP.
            instruction.set_segment_prefix(Register::None);
        }
        let instruction = &instruction;
        let mut traps = self.state.rflags.trap();
        let shadowed = std::mem::take(&mut self.events.shadow);
        if !shadowed {
            // Hits may be left over from the checks of translated code, or from an instruction that faulted.
            self.events.debug_hits = 0;
        }
        self.state.rflags.set_resume(false);
        let next = self.next_ip(instruction);
        let outcome = match self.vmx.is_nested() {
            true => self.execute_nested(instruction, shadowed),
            false => self.execute(instruction),
        }?;
        self.retire(outcome, next);
        match outcome {
            Outcome::Interrupted => return Ok(()),
            Outcome::Shadow => {
                // A chain of shadows must not block signals for ever.
                self.events.shadow = !shadowed;
                if instruction.mnemonic() != Mnemonic::Sti {
                    return Ok(());
                }
            }
            _ if matches!(
                instruction.mnemonic(),
                Mnemonic::Syscall | Mnemonic::Sysret | Mnemonic::Sysretq
            ) =>
            {
                traps = self.state.rflags.trap();
            }
            _ => {}
        }
        let hits = std::mem::take(&mut self.events.debug_hits);
        if traps || hits != 0 {
            return Err(self.debug_exception(Dr6::new().with_hits(hits).with_single_step(traps)));
        }
        Ok(())
    }

    fn retire(&mut self, outcome: Outcome, next: u64) {
        use Kind::{Call, Conditional, Jump, Return};
        let (none, ip) = (Outcomes::NONE, self.linear_ip());
        let (outcomes, kind, address, rip) = match outcome {
            Outcome::Unfinished => {
                // Its breakpoint must not fire again.
                self.state.rflags.set_resume(true);
                if self.is_deterministic() {
                    self.bus.count_string_part();
                    self.flush_flow();
                }
                return self.slice.poll_due = true;
            }
            Outcome::Interrupted => return,
            Outcome::Conditional { taken: true, target } => {
                (none.then(true), Conditional, Some(target), target)
            }
            Outcome::Conditional { .. } => (none.then(false), Conditional, None, next),
            Outcome::Jump { target, direct } => {
                (none, if direct { Conditional } else { Jump }, Some(target), target)
            }
            Outcome::Call { target, direct: true } if target == next => {
                (none, Conditional, Some(next), next)
            }
            Outcome::Call { target, .. } => (none, Call, Some(next), target),
            Outcome::Return(target) => (none, Return, Some(target), target),
            Outcome::FarJump | Outcome::FarCallOrReturn => {
                (none, Conditional, None, self.state.rip)
            }
            _ => (none, Conditional, None, next),
        };
        self.log(outcomes, kind, address.map_or(0, |it| self.state.code_address(it)), 1);
        self.state.rip = rip;
        match outcome {
            Outcome::Call { direct: false, .. } => self.log(none, Jump, self.linear_ip(), 0),
            Outcome::Call { .. } if kind == Call => {
                self.log(none, Conditional, self.linear_ip(), 0)
            }
            Outcome::FarJump | Outcome::FarCallOrReturn | Outcome::NewCr3
                if self.is_deterministic() && self.bus.only_counts() => {}
            Outcome::FarJump => self.end_batch(Event::FarJump(self.trace_context())),
            Outcome::FarCallOrReturn => {
                self.end_batch(Event::FarCallOrReturn(self.trace_context()))
            }
            Outcome::NewCr3 => self.end_batch(Event::Cr3(self.trace_context())),
            Outcome::PtWrite { value, wide } => {
                let len = self.linear_ip().wrapping_sub(ip) as u8;
                self.end_batch(Event::PtWrite { ip, len, value, wide });
            }
            _ => {}
        }
    }

    /// Stepping needs no translation, so without this nothing would tell the bus that the code has changed.
    fn watch_stepped(&mut self, table: TableId, address: u64, bytes: Range<u64>) {
        if self.jit.add_stepped_lines(table, line_mask(&bytes)) {
            self.ram.code_watch().watch(bytes, self.invalidations);
            self.note_new_code(table, address);
            self.apply_invalidations();
        }
    }

    pub fn fetch(&mut self) -> Fallible<Instruction> {
        let (size, rip) = (self.state.code_size(), self.state.rip);
        let in_segment = match size {
            CodeSize::Bits64 => u64::MAX,
            _ => (u64::from(self.state.cs.limit) + 1).saturating_sub(rip),
        };
        let limit = in_segment.min(MAX_INSTRUCTION_LENGTH as u64) as usize;
        let mut bytes = [0xFF; MAX_INSTRUCTION_LENGTH];
        let mut len = 0;
        // A later page is only touched if the instruction reaches into it.
        while len < limit {
            let address = self.state.code_address(rip.wrapping_add(len as u64));
            let end = limit.min(len + rest_of_page(address));
            if let Some(table) = self.code_page(address)? {
                let physical = self.jit.physical(table) + address % PAGE_SIZE;
                if self.trace.reports_code_pages {
                    self.watch_stepped(table, address, physical..physical + (end - len) as u64);
                }
                self.ram.read_page(physical, &mut bytes[len..end]);
            }
            len = end;
            let mut decoder =
                Decoder::with_ip(size as u32, &bytes[..len], rip, DecoderOptions::NONE);
            let instruction = decoder.decode();
            match decoder.last_error() {
                DecoderError::None => return Ok(instruction),
                DecoderError::NoMoreBytes => {}
                _ => return Err(Exception::UD),
            }
        }
        Err(Exception::GP)
    }

    fn next_ip(&self, instruction: &Instruction) -> u64 {
        instruction.next_ip() & operand::mask(self.state.code_size() as usize / 8)
    }

    pub fn execute(&mut self, instruction: &Instruction) -> Fallible<Outcome> {
        use Mnemonic::*;
        let software = |vector| Cause::Software { vector, next: self.next_ip(instruction) };
        let cause = match instruction.mnemonic() {
            _ if instruction.is_string_instruction() => return self.string(instruction),
            Syscall | Sysret | Sysretq | Sysenter | Sysexit | Sysexitq => {
                return self.fast_system_call(instruction);
            }
            Iret | Iretd | Iretq | Retf => return self.far_return(instruction),
            Jmp | Call if far::is_far(instruction) => return self.far_branch(instruction),
            Jmp | Call | Ret => return self.near_branch(instruction),
            _ if branch::is_conditional(instruction) => return self.conditional(instruction),
            Int => software(instruction.immediate8()),
            Int3 => software(Vector::Breakpoint as u8),
            Into if self.state.rflags.overflow() => software(Vector::Overflow as u8),
            Into => return Ok(Outcome::Next),
            Int1 => Cause::Breakpoint { next: self.next_ip(instruction) },
            Mov if system::moves_system_register(instruction) => {
                return self.move_system_register(instruction);
            }
            Vmxon | Vmxoff | Vmclear | Vmptrld | Vmptrst | Vmread | Vmwrite | Vmlaunch
            | Vmresume | Vmcall | Invept => {
                return self.vmx_instruction(instruction);
            }
            Ptwrite => return self.ptwrite(instruction),
            Push | Pop => return self.push_or_pop(instruction),
            Cli | Sti => return self.set_interrupt_flag(instruction.mnemonic() == Sti),
            _ => return self.execute_sequential(instruction).map(|()| Outcome::Next),
        };
        self.deliver(cause).map(|()| Outcome::Interrupted)
    }

    /// Runs an instruction that is no branch, and has no interrupt shadow.
    fn execute_sequential(&mut self, instruction: &Instruction) -> Fallible {
        use Mnemonic::*;
        match instruction.mnemonic() {
            Pusha | Pushad => self.pusha(instruction),
            Popa | Popad => self.popa(instruction),
            Pushf | Pushfd | Pushfq => self.pushf(instruction),
            Popf | Popfd | Popfq => self.popf(instruction),
            Enter => self.enter(instruction),
            Leave => self.leave(instruction),
            Lds | Les | Lfs | Lgs | Lss => self.load_far_pointer(instruction),
            Lgdt | Lidt | Sgdt | Sidt => self.move_table_register(instruction),
            Lldt | Ltr | Sldt | Str => self.move_system_segment(instruction),
            Lar | Lsl | Verr | Verw | Arpl => self.inspect_selector(instruction),
            Rdmsr => self.read_msr(),
            Wrmsr => self.write_msr(instruction),
            Rdfsbase | Rdgsbase | Wrfsbase | Wrgsbase | Swapgs => self.move_base(instruction),
            Rdtsc | Rdtscp | Rdpmc | Cpuid | Xgetbv => self.read_cpu_info(instruction),
            Hlt | Clts | Lmsw | Invlpg | Invd | Wbinvd | Wbnoinvd | Xsetbv | Clac | Stac => {
                self.privileged(instruction)
            }
            In | Out => self.port_io(instruction),
            Smsw => self.write_operand(instruction, 0, self.state.cr0.into_bits()),
            Cld | Std => {
                self.state.rflags.set_direction(instruction.mnemonic() == Std);
                Ok(())
            }
            Pause => {
                self.pause();
                Ok(())
            }
            Rdrand | Rdseed if self.is_deterministic() => self.read_random(instruction),
            Clflush => self.check_operand(instruction, 0, 1, false).map(drop),
            Lea => self.write_operand(instruction, 0, self.offset(instruction, 1)),
            Xlatb => self.xlat(instruction),
            Aaa | Aas | Aam | Aad | Daa | Das | Salc => self.bcd(instruction),
            Bound => self.bound(instruction),
            Xsave | Xsave64 | Fxsave | Fxsave64 => self.xsave(instruction),
            Xrstor | Xrstor64 | Fxrstor | Fxrstor64 => self.xrstor(instruction),
            Fninit | Fldenv | Fnstenv | Fnsave | Frstor => self.x87_environment(instruction),
            Ldmxcsr | Vldmxcsr => self.load_mxcsr(instruction),
            Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq => self.masked_move(instruction),
            Maskmovq | Maskmovdqu | Vmaskmovdqu => self.masked_byte_store(instruction),
            _ if instruction.is_vsib() => self.gather(instruction),
            _ if is_no_op(instruction) => Ok(()),
            _ => self.native(instruction, native_xfeatures(instruction).ok_or(Exception::UD)?),
        }
    }
}

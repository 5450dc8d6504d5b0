//! Everything outside the processor's core, as one vCPU sees it.

use flow::{Batch, Demand, MappedCode, Nesting, TraceContext};
use x86::cpuid::Leaf;
use x86::{DeviceBus, GeneralProtection, VcpuState};

/// Which signals the vCPU can take now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Accepts {
    /// Maskable interrupts.
    pub interrupts: bool,
    /// Non-maskable interrupts.
    pub nmi: bool,
}

/// Something that takes the vCPU away from its instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// An interrupt with this vector, which the local APIC now holds as in service.
    Interrupt(u8),
    /// A non-maskable interrupt.
    Nmi,
    /// [`Cpu::run`](crate::Cpu::run) is to return.
    Stop,
}

/// The machine around one vCPU. Every call comes from the thread that runs that vCPU.
///
/// All flow has been delivered before an MSR is read or written, up to an `Event::At` of that instruction.
pub trait Bus: DeviceBus + System + FlowSink + Probes {
    /// Like [`DeviceBus::write_msr`], for a machine with a trace unit, which must know where a
    /// trace starts. `next` is the context of the instruction after the WRMSR.
    fn write_msr_at(
        &mut self,
        index: u32,
        value: u64,
        _next: TraceContext,
    ) -> Result<(), GeneralProtection> {
        self.write_msr(index, value)
    }
}

/// Interrupts, and the processor's state that lies outside its core.
pub trait System {
    /// Takes the most urgent signal that the vCPU `accepts`; [`Signal::Stop`] is always accepted.
    ///
    /// The vCPU asks between slices, which last some tens of microseconds, and after anything that
    /// can unmask or raise a signal. So nothing needs to kick it, timers can be checked here, and
    /// the usual answer of `None` must be cheap.
    fn take_signal(&mut self, accepts: Accepts) -> Option<Signal>;

    /// Whether [`take_signal`](Self::take_signal) may have something as soon as interrupts are accepted.
    /// If not, the vCPU need not stop when the guest enables them.
    fn wants_interrupt_window(&mut self) -> bool {
        true
    }

    /// CR8: the upper four bits of the local APIC's task priority.
    fn cr8(&self) -> u8;

    /// Handles a MOV to CR8.
    fn set_cr8(&mut self, value: u8);

    /// The guest's time-stamp counter.
    fn tsc(&self) -> u64;

    /// Handles RDPMC.
    fn read_pmc(&mut self, index: u32) -> Result<u64, GeneralProtection>;

    /// Handles CPUID. The vCPU itself fills in what depends on its state: OSXSAVE in leaf 1, and EBX
    /// of leaf 0xD, subleaf 0.
    fn cpuid(&mut self, leaf: u32, subleaf: u32) -> Leaf;

    /// Handles RDRAND and RDSEED of a [deterministic](crate::Cpu::make_deterministic) vCPU. Any other
    /// runs the host's.
    fn random(&mut self) -> u64 {
        unreachable!("this bus has no deterministic vCPU")
    }

    /// Calls `work` while nothing but running vCPUs can write RAM, unless that would mean a long wait.
    fn without_devices(&mut self, work: &mut dyn FnMut());

    /// Called when the guest spins on PAUSE, since it may be waiting for another vCPU.
    fn on_spin(&mut self) {
        std::thread::yield_now();
    }
}

/// Takes the vCPU's flow.
pub trait FlowSink {
    /// What the trace sinks want. Called before each slice and each batch, so it must be cheap.
    fn demand(&self) -> Demand;

    /// Takes a batch of flow. Not called while the demand is off.
    fn flow(&mut self, batch: Batch<'_>);

    /// Takes a batch that ends where the translator, the demand or a probe has it end. Every other
    /// batch ends at the same instruction in each run.
    fn flow_so_far(&mut self, batch: Batch<'_>) {
        self.flow(batch);
    }

    /// Whether all that it wants of a [deterministic](crate::Cpu::make_deterministic) vCPU's flow is the
    /// number of steps. A batch then goes on across far transfers and changes of CR3.
    fn only_counts(&self) -> bool {
        false
    }

    /// Called when a [deterministic](crate::Cpu::make_deterministic) vCPU has done a part of a repeated
    /// string instruction, which flow does not show. A batch follows.
    fn count_string_part(&mut self) {}

    /// Called when VMX operation changes, with `None` once it has ended. If flow is wanted, the next
    /// batch ends with that change.
    fn set_nesting(&mut self, _nesting: Option<Nesting>) {}
}

/// Callbacks by which the host watches the guest. By default they do nothing.
pub trait Probes {
    /// Called before the instruction at a [probe](crate::Cpu::set_probes) runs. All flow has been
    /// delivered.
    fn on_probe(&mut self, _state: &VcpuState) {}

    /// Says whether [`Cpu::run`](crate::Cpu::run) is to return before the instruction at a probe. Called
    /// first. All flow has been delivered.
    fn stops_at_probe(&mut self, _state: &VcpuState) -> bool {
        false
    }

    /// Called after an instruction has hit the [watchpoint](crate::Cpu::set_watchpoints) with this index.
    /// [`Cpu::run`](crate::Cpu::run) then returns.
    fn on_watchpoint(&mut self, _index: usize) {}

    /// Says whether to deliver an NMI before the instruction at a probe. Called before
    /// [`on_probe`](Self::on_probe), and only while the vCPU could take one.
    fn nmi_at_probe(&mut self, _state: &VcpuState) -> bool {
        false
    }

    /// Called straight after the bus has handled a read or a write of an MSR.
    fn after_msr(&mut self, _state: &VcpuState) {}

    /// Called, [if enabled](crate::Cpu::report_code_pages), before code in a page runs: at least when
    /// it is newly mapped or has changed. All flow has been delivered.
    fn on_code_page(&mut self, _state: &VcpuState, _code: MappedCode) {}

    /// Whether that call can be left out. Every switch of tasks maps their pages anew, so this must be cheap.
    fn knows_code(&self, _state: &VcpuState, _code: MappedCode) -> bool {
        false
    }

    /// Called, if pages are reported, before a batch that may have run code which has been overwritten
    /// since the batch began. Translated code runs on until its next exit.
    fn on_stale_code(&mut self) {}

    /// Called for each physical page of RAM that enters a data TLB or a window, so it must be cheap. If the entry
    /// is `writable`, writes to the page go unreported from now on.
    fn on_tlb_fill(&mut self, _page: u64, _writable: bool) {}
}

//! Everything outside the processor's core, as one vCPU sees it.

use flow::{Batch, Demand, Nesting, TraceContext};
use x86::cpuid::Leaf;
use x86::{GeneralProtection, VcpuState};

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
pub trait Bus {
    /// Answers an IN of 1, 2 or 4 bytes.
    fn read_port(&mut self, port: u16, data: &mut [u8]);

    /// Takes an OUT of 1, 2 or 4 bytes.
    fn write_port(&mut self, port: u16, data: &[u8]);

    /// Answers a read of at most 8 bytes from a physical address that is not RAM.
    fn read_mmio(&mut self, address: u64, data: &mut [u8]);

    /// Takes a write of at most 8 bytes to a physical address that is not RAM.
    fn write_mmio(&mut self, address: u64, data: &[u8]);

    /// Hears of each physical page of RAM whose data enters a TLB, so it must be cheap.
    fn uses_ram(&mut self, _page: u64) {}

    /// Reads an MSR that is not part of [`x86::VcpuState`]. All flow has been delivered.
    fn read_msr(&mut self, index: u32) -> Result<u64, GeneralProtection>;

    /// Writes an MSR that is not part of [`x86::VcpuState`]. All flow has been delivered, up to
    /// `Event::At(at.ip)`, which is the WRMSR; `next_ip` is the instruction after it.
    fn write_msr(
        &mut self,
        index: u32,
        value: u64,
        at: TraceContext,
        next_ip: u64,
    ) -> Result<(), GeneralProtection>;

    /// Answers RDPMC.
    fn read_counter(&mut self, index: u32) -> Result<u64, GeneralProtection>;

    /// Answers CPUID. The vCPU itself fills in what follows its state: OSXSAVE in leaf 1, and EBX
    /// of leaf 0xD, subleaf 0.
    fn cpuid(&self, leaf: u32, subleaf: u32) -> Leaf;

    /// CR8: the upper four bits of the local APIC's task priority.
    fn cr8(&self) -> u8;

    /// Takes a MOV to CR8.
    fn set_cr8(&mut self, value: u8);

    /// The guest's time-stamp counter.
    fn tsc(&self) -> u64;

    /// Takes the most urgent signal that the vCPU `accepts`; [`Signal::Stop`] is always accepted.
    ///
    /// The vCPU asks between slices, which last some tens of microseconds, and after anything that
    /// can unmask or raise a signal. So nothing needs to kick it, timers can be checked here, and
    /// the usual answer of `None` must be cheap.
    fn take_signal(&mut self, accepts: Accepts) -> Option<Signal>;

    /// What the trace sinks want. Asked before each slice and each batch, so it must be cheap.
    fn demand(&self) -> Demand;

    /// Takes a batch of flow. Not called while the demand is off.
    fn flow(&mut self, batch: Batch<'_>);

    /// Hears of a change in VMX operation, or with `None` that it has ended. If flow is wanted, the next
    /// batch ends with that change.
    fn nesting(&mut self, _nesting: Option<Nesting>) {}

    /// Hears that the instruction at a [probe](crate::Cpu::set_probes) is about to run. All flow
    /// has been delivered.
    fn probe(&mut self, _state: &VcpuState) {}

    /// Says whether an NMI comes before the instruction at a probe. It is asked before
    /// [`probe`](Self::probe) is told, and only while the vCPU could take one.
    fn nmi_at_probe(&mut self, _state: &VcpuState) -> bool {
        false
    }

    /// Hears where the vCPU is, straight after [`read_msr`](Self::read_msr) or
    /// [`write_msr`](Self::write_msr) has answered.
    fn after_msr(&mut self, _state: &VcpuState) {}

    /// Hears, if [asked for](crate::Cpu::announce_code), that code in the linear `page` is about to
    /// run: at the least when it is newly mapped or has changed. All flow has been delivered.
    fn runs_code(&mut self, _state: &VcpuState, _page: u64) {}
}

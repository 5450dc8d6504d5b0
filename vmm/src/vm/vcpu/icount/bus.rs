//! The machine as a vCPU sees it during its turn.

use apic::MpState;
use cpu::{Accepts, Bus, FlowSink, Probes, Signal, System};
use flow::{Batch, Demand, Detail, Event, MappedCode, TraceContext};
use protocol::countdown::Request;
use x86::cpuid::Leaf;
use x86::{DeviceBus, GeneralProtection, VcpuState};

use super::btrace::Btrace;
use super::debugger::{Hit, Points};
use super::flow::PendingFlow;
use crate::vm::vcpu::Vcpu;

/// The bounds on the steps between two batches for the guest's PT unit and PMU. Between them it is a
/// step for each byte of room, since few steps make more.
const BATCH_STEPS: (u64, u64) = (64, 1 << 18);

/// What other threads want is looked for once in so many steps, since the guest polls at each system call.
const POLL_STEPS: u64 = 1 << 11;

/// A turn ends after so many reads, to bound its record.
const MAX_READS: usize = 1 << 16;

/// A turn that is under way.
#[derive(Clone, Default)]
pub struct TurnState {
    pub vcpu: usize,
    /// The time at its start, and the ticks in 16 steps.
    pub start: u64,
    pub rate: u8,
    pub steps: u64,
    pub reads: Vec<u64>,
    /// In a replay: how many reads the guest has asked for.
    pub reads_done: usize,
    /// The step at which the guest's PT unit and PMU next get their flow.
    pub batch_end: u64,
    pub flow: PendingFlow,
    /// With `--inject countdown`: the answer to a request, and the request that has ended the turn.
    pub answer: Option<Leaf>,
    pub request: Option<(Request, u32)>,
}

impl TurnState {
    #[inline]
    pub fn now(&self) -> u64 {
        self.start.wrapping_add(self.steps.wrapping_mul(self.rate.into()) >> 4)
    }
}

/// When a turn that is not replayed ends, if nothing else ends it first.
#[derive(Clone, Copy)]
pub struct Quantum {
    /// It ends at some convenient step after so many.
    pub steps: u64,
    /// Other vCPUs wait for a turn.
    pub is_contended: bool,
}

pub struct TurnBus<'a> {
    pub vcpu: &'a mut Vcpu,
    pub turn: &'a mut TurnState,
    /// Absent in a replay.
    pub quantum: Option<Quantum>,
    /// The vCPU stops at exactly this step of the turn.
    pub limit: u64,
    /// These steps have been replayed before, so nothing outside the machine is to hear of them.
    pub is_repeat: bool,
    pub points: &'a Points,
    pub btrace: &'a mut Option<Btrace>,
    /// The step of the turn at which a breakpoint has been reported already.
    pub reported: Option<u64>,
    pub hit: Option<Hit>,
    /// The turn is to end, and whether that is because the guest spins.
    pub ends: bool,
    pub spins: bool,
    /// The step from which on the next poll looks at other threads.
    pub next_poll: u64,
}

impl TurnBus<'_> {
    /// Gives the guest's PT unit and PMU their flow, up to `end`.
    pub fn deliver(&mut self, end: Event) {
        if self.turn.batch_end != u64::MAX {
            let (perfmon, tsc) = (&mut self.vcpu.perfmon, self.vcpu.tsc.now());
            self.turn.flow.take(|branches| perfmon.flow(Batch { branches, end, tsc }));
            self.follow_perfmon();
        }
    }

    /// Must follow whatever may change the demand or the PMI of the guest's PT unit and PMU.
    pub fn follow_perfmon(&mut self) {
        self.vcpu.deliver_pmi();
        self.vcpu.log_unit_events();
        let demand = self.vcpu.perfmon.demand();
        let steps = demand.room.clamp(BATCH_STEPS.0, BATCH_STEPS.1).min(demand.instructions);
        self.turn.batch_end = if demand.is_off() { u64::MAX } else { self.turn.steps + steps };
    }

    /// Counts a batch, and passes it on.
    #[inline]
    fn count(&mut self, batch: &Batch<'_>) {
        self.turn.steps +=
            batch.instructions() + u64::from(matches!(batch.end, Event::Interrupt { .. }));
        self.vcpu.tsc.set_elapsed(self.turn.now());
        let tsc = self.vcpu.tsc.now();
        // The timer runs out at its own step, and not when somebody looks.
        self.vcpu.apic.has_interrupt(tsc);
        if !self.only_counts() {
            self.pass_on(Batch { tsc, ..*batch });
        }
    }

    #[inline(never)]
    fn pass_on(&mut self, batch: Batch<'_>) {
        if self.turn.batch_end != u64::MAX {
            self.turn
                .flow
                .push(batch.branches, self.vcpu.perfmon.demand().detail == Detail::Targets);
        }
        if !self.is_repeat {
            self.vcpu.tracing.flow(batch);
        }
        self.btrace.iter_mut().for_each(|it| it.flow(batch));
    }

    /// The step of the turn at which the APIC's timer interrupts.
    #[inline]
    fn timer_step(&self) -> u64 {
        let Some(deadline) = self.vcpu.apic.next_timer() else { return u64::MAX };
        let left = deadline.saturating_sub(self.vcpu.tsc.now()).min(1 << 50);
        (self.turn.now().wrapping_sub(self.turn.start).wrapping_add(left) << 4)
            .div_ceil(self.turn.rate.into())
    }

    /// Whether anything outside the guest wants a turn that is not replayed to end.
    #[inline]
    fn is_preempted(&self, quantum: Quantum) -> bool {
        let platform = &self.vcpu.vm.platform;
        self.turn.steps >= quantum.steps
            || platform.gate.has_waiters()
            || platform.interrupts.pending.as_ref().is_some_and(|it| it.has_any())
            || !quantum.is_contended && platform.apics.has_posted()
    }

    #[cold]
    fn is_stopped_from_outside(&mut self) -> bool {
        self.next_poll = self.turn.steps + POLL_STEPS;
        self.ends |= self.turn.steps > 0 && self.quantum.is_some_and(|it| self.is_preempted(it));
        let control = &self.vcpu.vm.control;
        control.shutdown.is_requested()
            || self.points.is_interrupted()
            || self.quantum.is_some() && control.is_exit_requested()
    }

    /// A value from outside the machine: from `read`, or in a replay from the log.
    fn input(&mut self, data: &mut [u8], read: impl FnOnce(&mut Vcpu, &mut [u8])) {
        if self.quantum.is_some() {
            read(self.vcpu, data);
            let mut bytes = [0; 8];
            bytes[..data.len()].copy_from_slice(data);
            self.turn.reads.push(u64::from_le_bytes(bytes));
            self.ends |= self.turn.reads.len() >= MAX_READS;
        } else {
            let value = self.turn.reads.get(self.turn.reads_done).copied().unwrap_or(0);
            data.copy_from_slice(&value.to_le_bytes()[..data.len()]);
            self.turn.reads_done += 1;
        }
    }

    /// If the device writes to RAM, the turn ends, so that the log has that before the next instruction.
    fn output(&mut self, write: impl FnOnce(&mut Vcpu)) {
        // It may reset the machine, or switch it off.
        self.next_poll = 0;
        if self.quantum.is_some() {
            self.vcpu.vm.platform.ram.dirty_log().log_ranges(true);
            write(self.vcpu);
            let dirty = self.vcpu.vm.platform.ram.dirty_log();
            dirty.log_ranges(false);
            self.ends |= dirty.has_ranges()
                || self.vcpu.vm.platform.interrupts.pending.as_ref().is_some_and(|it| it.has_any());
        } else if !self.is_repeat {
            write(self.vcpu);
        }
    }

    fn is_apic(&self, address: u64, len: usize) -> bool {
        self.vcpu.apic.has_address(address) && len == 4
    }
}

impl DeviceBus for TurnBus<'_> {
    fn read_port(&mut self, port: u16, data: &mut [u8]) {
        self.input(data, |vcpu, data| vcpu.read_port(port, data));
    }

    fn write_port(&mut self, port: u16, data: &[u8]) {
        self.output(|vcpu| vcpu.write_port(port, data));
    }

    fn read_mmio(&mut self, address: u64, data: &mut [u8]) {
        match self.is_apic(address, data.len()) {
            true => self.vcpu.read_mmio(address, data),
            false => self.input(data, |vcpu, data| vcpu.read_mmio(address, data)),
        }
    }

    fn write_mmio(&mut self, address: u64, data: &[u8]) {
        match self.is_apic(address, data.len()) {
            true => self.vcpu.write_mmio(address, data),
            false => self.output(|vcpu| vcpu.write_mmio(address, data)),
        }
    }

    fn read_msr(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        self.vcpu.read_msr(index)
    }

    fn write_msr(&mut self, index: u32, value: u64) -> Result<(), GeneralProtection> {
        self.vcpu.write_msr(index, value)
    }
}

impl Bus for TurnBus<'_> {
    fn write_msr_at(
        &mut self,
        index: u32,
        value: u64,
        next: TraceContext,
    ) -> Result<(), GeneralProtection> {
        let result = self.vcpu.write_msr_at(index, value, next);
        self.follow_perfmon();
        result
    }
}

impl System for TurnBus<'_> {
    fn take_signal(&mut self, accepts: Accepts) -> Option<Signal> {
        if self.turn.steps >= self.next_poll && self.is_stopped_from_outside()
            || self.ends
            || self.turn.steps >= self.limit
            || !self.is_repeat && self.vcpu.tracing.has_requests()
            || self.vcpu.has_new_probes()
        {
            return Some(Signal::Stop);
        }
        let vcpu = &mut *self.vcpu;
        self.ends = vcpu.apic.mp_state() != MpState::Running;
        if !self.ends && accepts.nmi && vcpu.apic.take_nmi() {
            return Some(Signal::Nmi);
        }
        if !self.ends && accepts.interrupts {
            if let Some(vector) = vcpu.apic.take_interrupt(|| vcpu.tsc.now()) {
                return Some(Signal::Interrupt(vector));
            }
            self.ends = vcpu.perfmon.must_stall();
        }
        self.ends.then_some(Signal::Stop)
    }

    fn wants_interrupt_window(&mut self) -> bool {
        self.vcpu.wants_interrupt_window()
    }

    fn cr8(&self) -> u8 {
        self.vcpu.cr8()
    }

    fn set_cr8(&mut self, value: u8) {
        self.vcpu.set_cr8(value);
    }

    fn tsc(&self) -> u64 {
        self.vcpu.tsc.now()
    }

    fn read_pmc(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        self.vcpu.read_pmc(index)
    }

    fn cpuid(&mut self, leaf: u32, subleaf: u32) -> Leaf {
        let Some((answer, request)) = self.turn.answer.zip(Request::of_leaf(leaf)) else {
            return self.vcpu.cpuid(leaf, subleaf);
        };
        if request != Request::Query {
            (self.turn.request, self.ends) = (Some((request, subleaf)), true);
        }
        answer
    }

    /// The gate is closed during a turn.
    fn without_devices(&mut self, work: &mut dyn FnMut()) {
        work();
    }

    fn random(&mut self) -> u64 {
        let mut bytes = [0; 8];
        self.input(&mut bytes, |vcpu, data| match crate::host::random_bytes::<8>() {
            Ok(random) => data.copy_from_slice(&random),
            Err(error) => vcpu.vm.control.shutdown.request(crate::shutdown::Outcome::Failed(error)),
        });
        u64::from_le_bytes(bytes)
    }

    fn on_spin(&mut self) {
        self.spins = self.quantum.is_some_and(|it| it.is_contended);
        self.ends |= self.spins;
    }
}

impl FlowSink for TurnBus<'_> {
    #[inline]
    fn demand(&self) -> Demand {
        let detail = self.vcpu.perfmon.demand().detail.max(self.vcpu.tracing.demand().detail);
        let end = self.limit.min(self.turn.batch_end).min(self.timer_step());
        // The last few instructions are stepped, since one can take two steps or cast a shadow.
        let instructions = end.saturating_sub(self.turn.steps + 2).max(1);
        Demand { instructions, ..Demand::new(detail.max(Detail::Branches)) }
    }

    fn flow(&mut self, batch: Batch<'_>) {
        self.count(&batch);
        self.deliver(batch.end);
    }

    fn flow_so_far(&mut self, batch: Batch<'_>) {
        self.count(&batch);
        if self.turn.steps >= self.turn.batch_end {
            self.deliver(batch.end);
        }
    }

    #[inline]
    fn only_counts(&self) -> bool {
        self.turn.batch_end == u64::MAX
            && self.btrace.is_none()
            && self.vcpu.tracing.demand().is_off()
    }

    fn count_string_part(&mut self) {
        self.turn.steps += 1;
    }
}

impl Probes for TurnBus<'_> {
    fn stops_at_probe(&mut self, state: &VcpuState) -> bool {
        // With RF the instruction is being resumed, after a fault or a part of its string.
        let is_new = !state.rflags.resume() && self.reported != Some(self.turn.steps);
        if is_new && self.points.breakpoints.contains(&state.code_address(state.rip)) {
            self.hit = Some(Hit::Breakpoint);
        }
        self.hit.is_some()
    }

    fn on_watchpoint(&mut self, index: usize) {
        self.hit = Some(Hit::Watchpoint(index));
    }

    fn on_probe(&mut self, state: &VcpuState) {
        if !self.is_repeat {
            self.vcpu.on_probe(state);
        }
    }

    fn nmi_at_probe(&mut self, state: &VcpuState) -> bool {
        self.vcpu.nmi_at_probe(state)
    }

    fn after_msr(&mut self, state: &VcpuState) {
        self.vcpu.after_msr(state);
    }

    fn on_code_page(&mut self, state: &VcpuState, code: MappedCode) {
        if !self.is_repeat {
            self.vcpu.on_code_page(state, code);
        }
    }

    fn knows_code(&self, state: &VcpuState, code: MappedCode) -> bool {
        self.vcpu.knows_code(state, code)
    }

    #[inline]
    fn on_tlb_fill(&mut self, page: u64, writable: bool) {
        if writable {
            self.vcpu.vm.platform.ram.dirty_log().mark_page(page);
        }
        self.vcpu.on_tlb_fill(page, writable);
    }
}

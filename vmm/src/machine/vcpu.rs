//! The parts of one processor that lie around its core, and how the software CPU runs among them.

use std::thread;
use std::time::{Duration, Instant};

use apic::{LocalApic, Phase};
use cpu::{Accepts, Bus, Cpu, Exit, FlowSink, Probes, Signal, System};
use flow::{Batch, Demand, Event, Nesting, TraceContext};
use recording::Observer;
use x86::cpuid::{self, Leaf};
use x86::{DeviceBus, GeneralProtection, Gpr, VcpuState};

use super::board::Board;
use super::msrs::PlainMsrs;
use super::observing::Observing;
use super::placement::Holds;
use super::tracing::Tracing;
use super::trial::Lookout;
use super::triggers::Tracepoint;
use super::tsc::GuestTsc;
use crate::error::Error;
use crate::switch::{Crash, Outcome};

/// A halted vCPU polls for this long before it sleeps, and wakes this long before its timer. Most
/// halts are shorter than the host takes to put a thread to sleep and to wake it.
const POLL: Duration = Duration::from_micros(200);

pub struct Vcpu {
    board: Board,
    pub id: u8,
    holds: Holds,
    pub apic: LocalApic,
    pub tsc: GuestTsc,
    cpuid: cpuid::Table,
    pub msrs: PlainMsrs,
    pub tracing: Tracing,
    pub observing: Observing,
    lookout: Option<Lookout>,
    /// Why the core was stopped, if it was for backpressure: until when, and what may interrupt.
    stall: Option<(Instant, Accepts)>,
}

impl Vcpu {
    /// A vCPU that will run on this thread.
    pub fn new(id: u8, board: Board) -> Self {
        Self {
            apic: LocalApic::new(&board.apics, id, board.clock.crystal_ratio(), thread::current()),
            tsc: board.tsc.clone(),
            cpuid: board.cpuid(id),
            tracing: Tracing::new(id, &board),
            observing: Observing::new(id, &board),
            msrs: PlainMsrs::new(&board),
            lookout: board.trial.ambushes.clone().map(Lookout::new),
            stall: None,
            id,
            holds: Holds::new(),
            board,
        }
    }

    /// Puts all but the core, the APIC and the TSC in the state of power-on, with the core at `place`.
    pub fn power_on(&mut self, place: TraceContext) {
        self.msrs = PlainMsrs::new(&self.board);
        self.tracing.power_on(&self.board, place);
        self.review_hold();
    }

    /// Has the core jump to another state, as it does at a start-up or a reset.
    pub fn jump(&mut self, cpu: &mut Cpu, change: impl FnOnce(&mut Cpu)) {
        let from = TraceContext::of(cpu.state()).ip;
        change(cpu);
        self.set_nesting(None);
        let end = Event::Interrupt { from, to: TraceContext::of(cpu.state()) };
        self.flow(Batch { branches: &[], end, tsc: self.tsc.now() });
    }

    /// Runs the guest on the software CPU, until a hand-over or until the machine is switched off.
    pub fn run(&mut self, cpu: &mut Cpu) -> Result<(), Error> {
        while !self.board.recalls() {
            self.attend(cpu.state())?;
            self.observing.instruct(cpu, self.lookout.as_mut());
            match self.apic.phase() {
                Phase::Running => self.run_until_idle(cpu),
                // An INIT sends the first processor to its firmware, as a reset does.
                _ if self.id == 0 => self.board.devices.power.reset(),
                Phase::Waiting => self.lie_dormant(Crash::NoneRunning),
                Phase::StartingAt(page) => self.start(cpu, page),
            }
        }
        Ok(())
    }

    /// Does what the host's observers wait for. All flow must have been delivered.
    pub fn attend(&mut self, state: &VcpuState) -> Result<(), Error> {
        if self.observing.needs_attention() {
            self.observing.attend(&self.board, state, self.tsc.now())?;
            self.review_hold();
        }
        Ok(())
    }

    /// Must be called when flow starts to come from another source.
    pub fn change_source(&mut self) {
        self.tracing.change_source();
        self.observing.observers().for_each(Observer::change_source);
    }

    /// Whether it keeps the VM on the software CPU, or would have it there.
    pub fn holds(&self) -> bool {
        self.holds != Holds::new()
    }

    /// Tells the placement if the vCPU has begun or ceased to need the software CPU.
    pub fn review_hold(&mut self) {
        let is_served = self.tracing.has_host_source || self.observing.demand().is_off();
        let holds = Holds::new()
            .with_guest_trace(self.tracing.unit_needs_software_cpu())
            .with_guest_counters(self.tracing.pmu.is_counting())
            .with_host_tracing(self.observing.needs_software_cpu() || !is_served)
            .with_injection(self.board.trial.needs_software_cpu());
        if std::mem::replace(&mut self.holds, holds) != holds {
            self.board.placement.hold(self.id, holds);
        }
    }

    /// Acts on a start-up IPI.
    pub fn start(&mut self, cpu: &mut Cpu, page: u8) {
        self.jump(cpu, |cpu| cpu.set_state(cpu.state().started_at(page)));
        self.apic.started();
    }

    fn run_until_idle(&mut self, cpu: &mut Cpu) {
        let exit = cpu.run(self);
        self.pass_on_pmi();
        if let Exit::Halted(_) = exit {
            self.tracing.sleep();
        }
        match exit {
            Exit::Stopped => self.wait_for_reader(),
            Exit::Shutdown => self.crash(Crash::TripleFault(cpu.state().rip)),
            Exit::Halted(accepts) if accepts.interrupts => self.wait_for_signal(accepts),
            Exit::Halted(accepts) if self.has_signal(accepts) => {}
            Exit::Halted(_) => self.lie_dormant(Crash::Halted(cpu.state().rip)),
        }
    }

    pub fn crash(&self, crash: Crash) {
        self.observing.crash();
        self.board.switch.end(Outcome::Crash(crash));
    }

    /// Sleeps until something is sent to this vCPU. If nothing is left to send it, that is `crash`.
    fn lie_dormant(&mut self, crash: Crash) {
        self.tsc.sleep(None);
        self.board.dormancy.during(|hung| {
            if hung {
                self.crash(crash);
            }
            while !self.apic.has_mail()
                && !self.board.recalls()
                && !self.observing.needs_attention()
            {
                thread::park();
            }
        });
        self.wake();
    }

    fn wake(&mut self) {
        self.tsc.wake();
        self.tracing.pmu.wake(self.tsc.now());
    }

    fn must_stop(&mut self) -> bool {
        self.board.recalls()
            || self.apic.phase() != Phase::Running
            || self.observing.needs_attention()
            || self.lookout.as_ref().is_some_and(Lookout::has_news)
    }

    /// Prepares for an NMI that a lookout has asked for.
    fn spring_ambush(&mut self, is_pmi: bool) {
        self.tracing.clerk.iter().for_each(|clerk| clerk.log(format_args!("injected nmi")));
        _ = is_pmi && self.tracing.pmu.raise_trace_pmi();
    }

    #[inline]
    fn pass_on_pmi(&mut self) {
        if self.take_pmi() {
            self.apic.raise_pmi();
        }
    }

    /// Whether a PMI has fallen due since the last call.
    #[inline]
    pub fn take_pmi(&mut self) -> bool {
        let is_due = self.tracing.take_pmi();
        if is_due {
            self.observing.hit(Tracepoint::Pmi);
        }
        is_due
    }

    fn hit_msr_tracepoints(&mut self) {
        self.observing.hit(Tracepoint::Exit);
        self.observing.hit(Tracepoint::Msr);
    }

    fn has_signal(&mut self, accepts: Accepts) -> bool {
        self.must_stop()
            || accepts.nmi && self.apic.has_nmi()
            || accepts.interrupts && self.apic.has_interrupt(self.tsc.now())
    }

    fn wait_for_signal(&mut self, accepts: Accepts) {
        let halted = Instant::now();
        // The vCPU that this one waits for may need its core.
        let poll = if self.board.cpus == 1 { std::hint::spin_loop } else { thread::yield_now };
        self.tsc.sleep(self.apic.next_timer());
        while !self.has_signal(accepts) {
            match self.time_to_timer() {
                _ if halted.elapsed() < POLL => poll(),
                Some(time) if time < POLL => poll(),
                Some(time) => thread::park_timeout(time - POLL),
                None => thread::park(),
            }
        }
        self.wake();
    }

    /// Holds traced code up. Interrupts are still served, so that the guest can schedule its reader.
    fn wait_for_reader(&mut self) {
        let Some((until, accepts)) = self.stall.take() else { return };
        let began = Instant::now();
        self.tsc.sleep(self.apic.next_timer());
        while !self.has_signal(accepts)
            && let Some(left) = until.checked_duration_since(Instant::now())
        {
            thread::park_timeout(self.time_to_timer().map_or(left, |time| time.min(left)));
        }
        self.tsc.wake();
        self.tracing.note_wait(began.elapsed());
    }

    fn time_to_timer(&self) -> Option<Duration> {
        let ticks = self.apic.next_timer()?.saturating_sub(self.tsc.now());
        Duration::try_from_secs_f64(ticks as f64 / self.board.clock.tsc_hz() as f64).ok()
    }
}

impl DeviceBus for Vcpu {
    fn read_port(&mut self, port: u16, data: &mut [u8]) {
        self.observing.hit(Tracepoint::Exit);
        self.board.devices.read_port(port, data);
    }

    fn write_port(&mut self, port: u16, data: &[u8]) {
        self.observing.hit(Tracepoint::Exit);
        self.board.devices.write_port(port, data);
    }

    fn read_mmio(&mut self, address: u64, data: &mut [u8]) {
        self.observing.hit(Tracepoint::Exit);
        if self.apic.has_address(address) && data.len() == 4 {
            data.copy_from_slice(&self.apic.read_mmio(address, self.tsc.now()).to_le_bytes());
        } else {
            self.board.devices.read_mmio(address, data);
        }
    }

    fn write_mmio(&mut self, address: u64, data: &[u8]) {
        self.observing.hit(Tracepoint::Exit);
        match data.try_into() {
            Ok(value) if self.apic.has_address(address) => {
                self.apic.write_mmio(address, u32::from_le_bytes(value), self.tsc.now());
            }
            _ => self.board.devices.write_mmio(address, data),
        }
    }

    fn read_msr(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        self.hit_msr_tracepoints();
        match index {
            x86::msr::TSC => Ok(self.tsc.now()),
            x86::msr::TSC_ADJUST => Ok(self.tsc.adjust()),
            _ if LocalApic::owns_msr(index) => self.apic.read_msr(index, self.tsc.now()),
            _ if self.tracing.owns_msr(index) => self.tracing.read_msr(index),
            _ => self.msrs.read(index),
        }
    }

    fn write_msr(&mut self, index: u32, value: u64) -> Result<(), GeneralProtection> {
        // Only the trace unit needs the context, and its MSRs are never written this way.
        self.write_msr_at(index, value, TraceContext::flat(0, 0))
    }
}

impl Bus for Vcpu {
    fn write_msr_at(
        &mut self,
        index: u32,
        value: u64,
        next: TraceContext,
    ) -> Result<(), GeneralProtection> {
        self.hit_msr_tracepoints();
        match index {
            x86::msr::TSC => self.tsc.set(value),
            x86::msr::TSC_ADJUST => self.tsc.set_adjust(value),
            _ if LocalApic::owns_msr(index) => self.apic.write_msr(index, value, self.tsc.now())?,
            _ if self.tracing.owns_msr(index) => {
                self.tracing.write_msr(index, value, next, self.tsc.now())?;
                self.review_hold();
            }
            _ => self.msrs.write(index, value)?,
        }
        if let Some(is_pmi) = self.lookout.as_ref().and_then(|it| it.after_write(index, value)) {
            self.spring_ambush(is_pmi);
            self.apic.raise_nmi();
        }
        Ok(())
    }
}

impl System for Vcpu {
    fn take_signal(&mut self, accepts: Accepts) -> Option<Signal> {
        self.pass_on_pmi();
        if self.must_stop() {
            Some(Signal::Stop)
        } else if accepts.nmi && self.apic.take_nmi() {
            Some(Signal::Nmi)
        } else if accepts.interrupts {
            self.apic.take_interrupt(|| self.tsc.now()).map(Signal::Interrupt).or_else(|| {
                self.stall = Some((self.tracing.stalls_until()?, accepts));
                Some(Signal::Stop)
            })
        } else {
            None
        }
    }

    fn cr8(&self) -> u8 {
        self.apic.cr8()
    }

    fn set_cr8(&mut self, value: u8) {
        self.apic.set_cr8(value);
    }

    fn tsc(&self) -> u64 {
        self.tsc.now()
    }

    fn read_pmc(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        self.tracing.read_counter(index)
    }

    fn cpuid(&self, leaf: u32, subleaf: u32) -> Leaf {
        self.cpuid.get(leaf, subleaf)
    }
}

impl FlowSink for Vcpu {
    fn demand(&self) -> Demand {
        self.tracing.demand().and(self.tsc.demand()).and(self.observing.demand())
    }

    fn flow(&mut self, mut batch: Batch<'_>) {
        self.tsc.follow(&mut batch);
        self.tracing.flow(batch);
        self.observing.flow(batch, &self.board);
    }

    fn set_nesting(&mut self, nesting: Option<Nesting>) {
        self.tracing.unit.iter_mut().for_each(|unit| unit.set_nesting(nesting));
        self.observing.expect_nested(nesting.is_some_and(|it| it.is_nested));
    }
}

impl Probes for Vcpu {
    fn on_probe(&mut self, state: &VcpuState) {
        self.observing.observers().for_each(|it| it.probe(state, self.tsc.now()));
    }

    fn nmi_at_probe(&mut self, state: &VcpuState) -> bool {
        let is_pmi = self.lookout.as_mut().and_then(|lookout| lookout.at_probe(state));
        is_pmi.inspect(|&is_pmi| self.spring_ambush(is_pmi)).is_some()
    }

    fn after_msr(&mut self, state: &VcpuState) {
        self.tracing.after_msr(state);
        if let Some(lookout) = &self.lookout
            && self.tracing.owns_msr(state[Gpr::Rcx] as u32)
            && let Err(error) = lookout.kernel_is_ready(state)
        {
            self.board.switch.end(Outcome::Failed(error));
        }
    }

    fn on_code_page(&mut self, state: &VcpuState, page: u64) {
        self.observing.runs_code(state, page, self.tsc.now());
    }

    fn on_tlb_fill(&mut self, page: u64) {
        self.board.prefault.note_use(page);
    }
}

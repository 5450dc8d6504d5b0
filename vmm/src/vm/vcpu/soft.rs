//! Runs a vCPU on the software CPU: its interrupts, its halts and its probes.

use std::thread;
use std::time::{Duration, Instant};

use apic::MpState;
use cpu::{Accepts, Cpu, Exit, FlowSink, Probes, Signal, System};
use flow::{Batch, Event, MappedCode, TraceContext};
use x86::cpuid::Leaf;
use x86::{GeneralProtection, Gpr, VcpuState};

use super::Vcpu;
use crate::error::Error;
use crate::inject::{NmiKind, NmiTrigger};
use crate::shutdown::{Crash, Outcome};

/// A halted vCPU polls for this long before it sleeps, and wakes this long before its timer. Most
/// halts are shorter than the host takes to put a thread to sleep and to wake it.
const HALT_POLL: Duration = Duration::from_micros(200);

impl Vcpu {
    /// Returns for a hand-over, a pause or the shutdown.
    pub(super) fn run_on_software_cpu(&mut self, cpu: &mut Cpu) -> Result<(), Error> {
        while !self.vm.control.is_exit_requested() {
            self.handle_trace_requests(cpu.state())?;
            self.update_probes(cpu, None);
            match self.apic.mp_state() {
                MpState::Running => self.run_until_exit(cpu),
                // An INIT sends the first processor to its firmware, as a reset does.
                _ if self.id == 0 => self.vm.platform.devices.power.reset(),
                MpState::Waiting => self.block(Crash::NoneRunning),
                MpState::StartingAt(page) => {
                    // That may write trace, and the bus lock does not hold a vCPU that is not running.
                    let gate = self.vm.platform.gate.clone();
                    let _open = gate.enter();
                    self.start(cpu, page);
                }
            }
        }
        Ok(())
    }

    /// A debugger's `breakpoints` come with whether they have changed.
    pub(super) fn update_probes(&mut self, cpu: &mut Cpu, breakpoints: Option<(&[u64], bool)>) {
        let (code, (breakpoints, have_changed)) =
            (self.tracing.take_code_request(), breakpoints.unwrap_or_default());
        if code.is_some() || have_changed || self.has_new_probes() {
            let for_nmis = self.nmi_trigger.iter_mut().flat_map(NmiTrigger::take_probes);
            cpu.set_probes(
                for_nmis.chain(self.tracing.probes()).chain(breakpoints.iter().copied()).collect(),
            );
        }
        if let Some(code) = code {
            cpu.report_code_pages(code.reports_pages, code.keeps_kernel_pages);
        }
    }

    /// Changes the core's state, as a start-up IPI or a reset does, and shows that in the flow as
    /// an interrupt.
    pub(super) fn jump(&mut self, cpu: &mut Cpu, change: impl FnOnce(&mut Cpu)) {
        let from = TraceContext::of(cpu.state()).ip;
        change(cpu);
        self.set_nesting(None);
        let end = Event::Interrupt { from, to: TraceContext::of(cpu.state()) };
        self.flow(Batch { branches: &[], end, tsc: self.tsc.now() });
    }

    /// Acts on a start-up IPI.
    pub(super) fn start(&mut self, cpu: &mut Cpu, page: u8) {
        self.jump(cpu, |cpu| cpu.set_state(cpu.state().started_at(page)));
        self.apic.started();
    }

    fn run_until_exit(&mut self, cpu: &mut Cpu) {
        let exit = cpu.run(self);
        self.deliver_pmi();
        if let Exit::Halted(_) = exit {
            self.perfmon.sleep();
            self.log_unit_events();
        }
        match exit {
            Exit::Stopped => self.stall_for_backpressure(),
            Exit::Shutdown => self.crash(Crash::TripleFault(cpu.state().rip)),
            Exit::Halted(accepts) if accepts.interrupts => self.halt(accepts),
            Exit::Halted(accepts) if self.has_signal(accepts) => {}
            Exit::Halted(_) => self.block(Crash::Halted(cpu.state().rip)),
        }
    }

    fn halt(&mut self, accepts: Accepts) {
        let halted = Instant::now();
        // The vCPU that this one waits for may need its core.
        let poll = if self.vm.cpus.count == 1 { std::hint::spin_loop } else { thread::yield_now };
        self.tsc.sleep(self.apic.next_timer());
        while !self.has_signal(accepts) {
            match self.time_to_timer() {
                _ if halted.elapsed() < HALT_POLL => poll(),
                Some(time) if time < HALT_POLL => poll(),
                Some(time) => thread::park_timeout(time - HALT_POLL),
                None => thread::park(),
            }
        }
        self.wake();
    }

    /// Sleeps until another vCPU or a device sends something. If none can any more, that is `crash`.
    fn block(&mut self, crash: Crash) {
        self.tsc.sleep(None);
        let control = &self.vm.control;
        control.hang_detector.while_blocked(|has_hung| {
            if has_hung {
                self.crash(crash);
            }
            while !self.apic.has_posted()
                && !control.is_exit_requested()
                && !self.tracing.has_requests()
            {
                thread::park();
            }
        });
        self.wake();
    }

    fn wake(&mut self) {
        self.tsc.wake();
        self.tsc.now_monotonic();
        self.perfmon.wake(self.tsc.now());
    }

    /// Stalls the vCPU while its trace buffer is nearly full. Interrupts are still delivered, so
    /// that the guest can schedule its reader.
    fn stall_for_backpressure(&mut self) {
        let Some((until, accepts)) = self.stall.take() else { return };
        let began = Instant::now();
        self.tsc.sleep(self.apic.next_timer());
        while !self.has_signal(accepts)
            && let Some(left) = until.checked_duration_since(Instant::now())
        {
            thread::park_timeout(self.time_to_timer().map_or(left, |time| time.min(left)));
        }
        self.tsc.wake();
        self.perfmon.note_stall(began.elapsed(), Instant::now());
        self.log_unit_events();
    }

    fn time_to_timer(&self) -> Option<Duration> {
        let ticks = self.apic.next_timer()?.saturating_sub(self.tsc.now());
        Duration::try_from_secs_f64(ticks as f64 / self.vm.cpus.clock.tsc_hz() as f64).ok()
    }

    fn must_stop(&mut self) -> bool {
        self.vm.control.is_exit_requested()
            || self.apic.mp_state() != MpState::Running
            || self.tracing.has_requests()
            || self.has_new_probes()
    }

    #[inline]
    pub(super) fn has_new_probes(&self) -> bool {
        self.nmi_trigger.as_ref().is_some_and(NmiTrigger::has_new_probes)
    }

    fn has_signal(&mut self, accepts: Accepts) -> bool {
        self.must_stop()
            || accepts.nmi && self.apic.has_nmi()
            || accepts.interrupts && self.apic.has_interrupt(self.tsc.now_monotonic())
    }

    #[inline]
    pub(super) fn deliver_pmi(&mut self) {
        if self.take_pmi() {
            self.apic.raise_pmi();
        }
    }

    /// Logs an NMI that is about to be injected, and sets the status that its kind has.
    pub(super) fn prepare_nmi(&mut self, kind: NmiKind) {
        self.logger.iter().for_each(|it| it.log(format_args!("injected nmi")));
        if kind == NmiKind::Pmi {
            self.perfmon.set_trace_pmi_status();
        }
    }
}

impl System for Vcpu {
    fn take_signal(&mut self, accepts: Accepts) -> Option<Signal> {
        self.deliver_pmi();
        if self.must_stop() {
            Some(Signal::Stop)
        } else if accepts.nmi && self.apic.take_nmi() {
            Some(Signal::Nmi)
        } else if accepts.interrupts {
            self.apic.take_interrupt(|| self.tsc.now_monotonic()).map(Signal::Interrupt).or_else(
                || {
                    self.stall = Some((self.perfmon.stall_deadline(Instant::now)?, accepts));
                    Some(Signal::Stop)
                },
            )
        } else {
            None
        }
    }

    #[inline]
    fn wants_interrupt_window(&mut self) -> bool {
        self.apic.has_interrupt(self.tsc.now_monotonic()) || self.perfmon.must_stall()
    }

    fn cr8(&self) -> u8 {
        self.apic.cr8()
    }

    fn set_cr8(&mut self, value: u8) {
        self.apic.set_cr8(value);
    }

    fn tsc(&self) -> u64 {
        self.tsc.now_monotonic()
    }

    fn read_pmc(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        self.perfmon.read_counter(index)
    }

    fn cpuid(&mut self, leaf: u32, subleaf: u32) -> Leaf {
        self.cpuid.get(leaf, subleaf)
    }

    fn without_devices(&mut self, work: &mut dyn FnMut()) {
        if let Some(_closed) = self.vm.platform.gate.try_close() {
            work();
        }
    }
}

impl Probes for Vcpu {
    fn on_probe(&mut self, state: &VcpuState) {
        self.tracing.tracers().for_each(|it| it.probe(state, self.tsc.now()));
    }

    fn nmi_at_probe(&mut self, state: &VcpuState) -> bool {
        let kind = self.nmi_trigger.as_mut().and_then(|it| it.at_probe(state));
        kind.inspect(|&kind| self.prepare_nmi(kind)).is_some()
    }

    fn after_msr(&mut self, state: &VcpuState) {
        if let Some(logger) = &mut self.logger {
            logger.after_access(state, self.perfmon.take_log());
        }
        let Some(trigger) = &mut self.nmi_trigger else { return };
        if self.perfmon.owns_msr(state[Gpr::Rcx] as u32)
            && let Err(error) = trigger.resolve(state)
        {
            self.vm.control.shutdown.request(Outcome::Failed(error));
        }
        if let Some(kind) = trigger.after_msr(state) {
            self.prepare_nmi(kind);
            self.apic.raise_nmi();
        }
    }

    fn on_code_page(&mut self, state: &VcpuState, code: MappedCode) {
        self.tracing.on_code_page(state, code, self.tsc.now());
    }

    fn on_stale_code(&mut self) {
        // A vCPU's own records of code fall between its batches.
        if self.vm.cpus.count > 1 {
            self.tracing.tracers().for_each(|it| it.on_stale_code());
        }
    }

    fn knows_code(&self, state: &VcpuState, code: MappedCode) -> bool {
        self.tracing.knows_code(state, code)
    }

    fn on_tlb_fill(&mut self, page: u64, _writable: bool) {
        self.vm.platform.prefault.note_use(page);
    }
}

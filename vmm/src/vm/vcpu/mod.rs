//! The parts of a vCPU that are the same on both accelerators: its APIC, its MSRs and its trace sinks.

mod bus;
mod host_source;
mod icount;
mod kvm;
mod msrs;
mod saved;
mod soft;
mod thread;

use std::sync::Arc;
use std::time::Instant;

use apic::LocalApic;
use cpu::Accepts;
use flow::TraceContext;
use intel_pt::{IntelPt, Perfmon};
use memory::GuestRam;
use recording::VcpuTracer;
use x86::{VcpuState, cpuid};

pub use self::icount::{Icount, IcountThread, ReplayInput};
use self::msrs::PlainMsrs;
pub use self::thread::VcpuThread;
use super::clock::GuestTsc;
use super::handover::KvmBlockers;
use super::shared::VmShared;
use crate::error::Error;
use crate::inject::{NmiTrigger, RtitLogger};
use crate::shutdown::{Crash, Outcome};
use crate::trace::{Tracepoint, VcpuTracing};

pub struct Vcpu {
    vm: Arc<VmShared>,
    id: u8,
    apic: LocalApic,
    tsc: GuestTsc,
    cpuid: cpuid::Table,
    msrs: PlainMsrs,
    /// The guest's PT unit and PMU.
    perfmon: Perfmon<GuestRam>,
    /// The host's trace sessions.
    tracing: VcpuTracing,
    nmi_trigger: Option<NmiTrigger>,
    logger: Option<RtitLogger>,
    blockers: KvmBlockers,
    /// If the software CPU was stopped for backpressure: until when, and what may interrupt.
    stall: Option<(Instant, Accepts)>,
}

impl Vcpu {
    /// A vCPU that will run on this thread.
    fn new(id: u8, vm: Arc<VmShared>) -> Self {
        let crystal_ratio = vm.cpus.clock.crystal_ratio();
        let counters = vm.cpus.model.has_counters().then_some(crystal_ratio);
        let mut perfmon = Perfmon::new(pt_unit(id, &vm), counters);
        perfmon.set_host_source(vm.accel.host_pt.map(|it| it.tip_order));
        Self {
            apic: LocalApic::new(
                &vm.platform.apics,
                id,
                vm.cpus.apic_timer_ratio(),
                std::thread::current(),
            ),
            tsc: GuestTsc::new(vm.cpus.tsc.clone()),
            cpuid: vm.cpus.cpuid(id),
            msrs: PlainMsrs::new(&vm.cpus),
            perfmon,
            tracing: VcpuTracing::new(id, vm.traces.clone()),
            nmi_trigger: vm.injection.nmi_trigger(),
            logger: vm.injection.logger(id),
            blockers: KvmBlockers::new(),
            stall: None,
            id,
            vm,
        }
    }

    /// Resets all but the core, the APIC and the TSC, before the `first` instruction.
    fn power_on(&mut self, first: TraceContext) {
        self.msrs = PlainMsrs::new(&self.vm.cpus);
        self.perfmon.reset();
        self.perfmon.pt_mut().into_iter().for_each(|unit| self.vm.injection.boot(unit, first));
        self.update_blockers();
    }

    /// All flow must have been delivered.
    fn handle_trace_requests(&mut self, state: &VcpuState) -> Result<(), Error> {
        if self.tracing.has_requests() {
            let has_changed = self.tracing.handle_requests(state, self.tsc.now())?;
            // The request's answer shows the blockers.
            self.update_blockers();
            if has_changed {
                self.tracing.acknowledge(state);
            }
        }
        Ok(())
    }

    /// Must be called when flow starts to come from another source.
    fn change_source(&mut self) {
        self.perfmon.change_source();
        self.tracing.tracers().for_each(VcpuTracer::change_source);
    }

    /// Must be called whenever the vCPU may have begun or ceased to need the software CPU.
    fn update_blockers(&mut self) {
        let (host, records) = (self.perfmon.host_source(), self.vm.accel.records_with_host_pt);
        let blockers = KvmBlockers::new()
            .with_guest_trace(self.perfmon.trace_needs_emulation())
            .with_guest_counters(self.perfmon.is_counting())
            .with_host_tracing(self.tracing.needs_software_cpu(host, records))
            .with_injection(self.vm.injection.needs_software_cpu());
        if std::mem::replace(&mut self.blockers, blockers) != blockers {
            self.vm.control.accel_switch.set_blockers(self.id, blockers);
        }
    }

    fn crash(&self, crash: Crash) {
        self.tracing.crash();
        self.vm.control.shutdown.request(Outcome::Crash(crash));
    }

    /// Whether a PMI has fallen due since the last call.
    #[inline]
    fn take_pmi(&mut self) -> bool {
        let is_due = self.perfmon.take_pmi();
        if is_due {
            self.tracing.hit(Tracepoint::Pmi);
        }
        is_due
    }

    /// Logs the events that the PT unit caused outside an MSR access.
    #[inline]
    fn log_unit_events(&mut self) {
        if let Some(logger) = &self.logger {
            logger.after_flow(self.perfmon.take_log());
        }
    }
}

fn pt_unit(id: u8, vm: &VmShared) -> Option<IntelPt<GuestRam>> {
    let (model, memory) = (vm.cpus.model, vm.platform.ram.memory().clone());
    let features = model.pt?;
    let account = vm.traces.ledger().account(id, "guest");
    let mut unit = IntelPt::new(memory, features, vm.cpus.trace_clock(), account);
    vm.injection.configure(&mut unit, id);
    vm.platform.encoder_threads.iter().for_each(|threads| unit.use_threads(threads.clone()));
    // The early PMIs of backpressure would hide a fault that was asked for.
    if model.has_backpressure && !vm.injection.has_injections() {
        unit.use_backpressure();
    }
    if model.vmx.is_some_and(|vmx| !vmx.pt_in_vmx) {
        unit.forbid_under_vmx();
    }
    Some(unit)
}

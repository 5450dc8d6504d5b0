//! What the vCPUs of a machine have in common.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use apic::ApicBus;
use event_manager::RemoteEndpoint;
use flow::ledger::Ledger;
use memory::Ram;
use x86::cpuid::{self, Clock};

use super::dormancy::Dormancy;
use super::kvm::KvmVm;
use super::observations::Observations;
use super::pause::Pause;
use super::placement::Placement;
use super::prefault::Prefault;
use super::trial::Trial;
use super::tsc::GuestTsc;
use super::{Interrupts, Processor, Subscriber};
use crate::boot::Boot;
use crate::devices::Devices;
use crate::error::Error;
use crate::host::HostPt;
use crate::sandbox::{Role, Sandbox};
use crate::stats::loss::Accounts;
use crate::stats::{self, Stats};
use crate::switch::Switch;

#[derive(Clone)]
pub struct Board {
    pub ram: Ram,
    pub prefault: Prefault,
    pub kvm: Option<Arc<KvmVm>>,
    pub placement: Arc<Placement>,
    pub interrupts: Interrupts,
    pub devices: Arc<Devices>,
    pub cpus: u8,
    pub dormancy: Arc<Dormancy>,
    pub apics: ApicBus,
    pub clock: Clock,
    /// The counter with which each vCPU starts.
    pub tsc: GuestTsc,
    pub processor: Processor,
    pub switch: Switch,
    pub ledger: Ledger,
    /// The host's unit, if it is the source of traces under KVM.
    pub host_pt: Option<HostPt>,
    /// Whether it also serves the consumers that follow the guest's tasks and code.
    pub records_with_host_pt: bool,
    pub observations: Arc<Observations>,
    pub pause: Arc<Pause>,
    pub sandbox: Sandbox,
    pub trial: Arc<Trial>,
    /// What a reset loads, unless it ends the run.
    pub reload: Option<Arc<Boot>>,
    pub events: RemoteEndpoint<Subscriber>,
}

impl Board {
    pub fn cpuid(&self, id: u8) -> cpuid::Table {
        self.processor.advertise(cpuid::Table::new(id, self.cpus, self.clock))
    }

    /// The figures of the run so far.
    pub fn stats(&self) -> Stats {
        let placement = &self.placement;
        let [time_on_soft_ns, time_on_kvm_ns] = placement.times().map(|it| it.as_nanos() as u64);
        Stats {
            accel: if self.kvm.is_some() { "kvm" } else { "soft" },
            trace_source: stats::trace_source(self.host_pt.is_some()),
            handovers: placement.handovers.load(SeqCst),
            handover_ns: placement.handover_ns.load(SeqCst),
            kvm_exits: placement.kvm_exits.load(SeqCst),
            time_on_kvm_ns,
            time_on_soft_ns,
            samplers: self.observations.sampler_stats(),
            accounts: Accounts::new(&self.ledger, self.clock),
        }
    }

    /// Starts a thread that may do only what its `role` needs.
    pub fn spawn(
        &self,
        name: &'static str,
        role: Role,
        work: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let sandbox = self.sandbox.clone();
        super::spawn(name, &self.switch, move || {
            sandbox.confine(role, None).map_err(Error::Sandbox)?;
            work()
        })
    }

    /// Whether every vCPU is to leave the guest.
    #[inline]
    pub fn recalls(&self) -> bool {
        self.switch.is_off() || self.placement.is_called() || self.pause.is_wanted()
    }
}

/// The clocks that timing packets count.
pub fn trace_clock(clock: Clock) -> intel_pt::Clock {
    let tsc_per_crystal_tick = clock.crystal_ratio() as u16;
    intel_pt::Clock { tsc_per_crystal_tick, core_bus_ratio: clock.bus_ratio() }
}

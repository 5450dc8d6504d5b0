//! A vCPU's trace unit, and the PMU through which it interrupts.

use apic::LocalApic;
use cpu::GuestRam;
use intel_pt::IntelPt;
use pmu::Pmu;
use x86::cpuid::{Clock, Table};

pub struct Tracing {
    pub unit: IntelPt<GuestRam>,
    pub pmu: Pmu,
}

impl Tracing {
    pub fn new(memory: GuestRam, clock: Clock) -> Self {
        let clock = intel_pt::Clock {
            tsc_per_crystal_tick: clock.crystal_ratio() as u16,
            core_bus_ratio: clock.bus_ratio(),
        };
        Self { unit: IntelPt::new(memory, clock), pmu: Pmu::default() }
    }

    pub fn advertise(cpuid: Table) -> Table {
        cpuid.with_pmu(pmu::cpuid()).with_pt(&[0, 1].map(intel_pt::cpuid))
    }

    /// KVM gives no flow, and cannot pass RDPMC on.
    pub fn needs_software_cpu(&self) -> bool {
        self.unit.is_enabled() || self.pmu.is_counting()
    }

    /// Passes on a PMI if the unit has one due.
    #[inline]
    pub fn route_pmi(&mut self, apic: &mut LocalApic) {
        if self.unit.take_pmi() && self.pmu.raise_trace_pmi() {
            apic.raise_pmi();
        }
    }
}

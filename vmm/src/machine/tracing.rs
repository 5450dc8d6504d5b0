//! A vCPU's trace unit and its PMU, which both take its flow and interrupt it through one line.

use cpu::GuestRam;
use intel_pt::IntelPt;
use pmu::Pmu;
use pt::flow::{Batch, Demand, Place};
use x86::GeneralProtection;

use super::board::Board;

pub struct Tracing {
    pub unit: Option<IntelPt<GuestRam>>,
    pub pmu: Pmu,
    has_pmu: bool,
    pmi_due: bool,
}

impl Tracing {
    pub fn new(id: u8, board: &Board) -> Self {
        let (processor, memory) = (board.processor, board.ram.memory());
        let unit = processor.pt.map(|features| {
            let account = board.ledger.account(id, "guest");
            IntelPt::new(memory.clone(), features, board.trace_clock(), account)
        });
        let counting = processor.counters.then(|| Pmu::new(board.clock.crystal_ratio()));
        let pmu = counting.unwrap_or_else(Pmu::without_events);
        Self { unit, pmu, has_pmu: processor.has_pmu(), pmi_due: false }
    }

    pub fn owns_msr(&self, index: u32) -> bool {
        intel_pt::owns_msr(index) && self.unit.is_some() || pmu::owns_msr(index) && self.has_pmu
    }

    pub fn read_msr(&self, index: u32) -> Result<u64, GeneralProtection> {
        match &self.unit {
            Some(unit) if intel_pt::owns_msr(index) => unit.read_msr(index),
            _ => self.pmu.read_msr(index),
        }
    }

    pub fn write_msr(
        &mut self,
        index: u32,
        value: u64,
        next: Place,
        tsc: u64,
    ) -> Result<(), GeneralProtection> {
        match &mut self.unit {
            Some(unit) if intel_pt::owns_msr(index) => {
                unit.write_msr(index, value, next, tsc)?;
                self.pmi_due |= unit.take_pmi() && self.pmu.raise_trace_pmi();
                Ok(())
            }
            _ => self.pmu.write_msr(index, value, tsc),
        }
    }

    pub fn read_counter(&self, index: u32) -> Result<u64, GeneralProtection> {
        if self.has_pmu { self.pmu.read_counter(index) } else { Err(GeneralProtection) }
    }

    /// KVM gives no flow, and cannot pass RDPMC on.
    pub fn needs_software_cpu(&self) -> bool {
        self.unit.as_ref().is_some_and(IntelPt::is_enabled) || self.pmu.is_counting()
    }

    #[inline]
    pub fn demand(&self) -> Demand {
        self.unit.as_ref().map_or(Demand::OFF, IntelPt::demand).and(self.pmu.demand())
    }

    #[inline]
    pub fn flow(&mut self, batch: Batch<'_>) {
        self.pmi_due |= self.pmu.flow(&batch);
        if let Some(unit) = &mut self.unit {
            unit.flow(batch);
            self.pmi_due |= unit.take_pmi() && self.pmu.raise_trace_pmi();
        }
    }

    /// Whether a PMI has fallen due since the last call.
    #[inline]
    pub fn take_pmi(&mut self) -> bool {
        std::mem::take(&mut self.pmi_due)
    }
}

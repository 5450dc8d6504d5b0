//! A vCPU's trace unit and its PMU, which both take its flow and interrupt it through one line.

use cpu::GuestRam;
use intel_pt::IntelPt;
use pmu::Pmu;
use pt::flow::{Batch, Demand, Place};
use x86::GeneralProtection;

use super::board::{Board, trace_clock};

pub struct Tracing {
    pub unit: Option<IntelPt<GuestRam>>,
    pub pmu: Pmu,
    has_pmu: bool,
    /// The host's PT is at hand for whatever it can serve.
    pub has_host_source: bool,
    /// It can serve what the unit was last enabled for.
    suits_host: bool,
    pmi_due: bool,
}

impl Tracing {
    pub fn new(id: u8, board: &Board) -> Self {
        let (processor, memory) = (board.processor, board.ram.memory());
        let unit = processor.pt.map(|features| {
            let account = board.ledger.account(id, "guest");
            IntelPt::new(memory.clone(), features, trace_clock(board.clock), account)
        });
        let counting = processor.counters.then(|| Pmu::new(board.clock.crystal_ratio()));
        let pmu = counting.unwrap_or_else(Pmu::without_events);
        Self {
            unit,
            pmu,
            has_pmu: processor.has_pmu(),
            has_host_source: board.host_pt.is_some(),
            suits_host: false,
            pmi_due: false,
        }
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
        let suits_host = self.host_can_serve(index, value, next);
        match &mut self.unit {
            Some(unit) if intel_pt::owns_msr(index) => {
                unit.write_msr(index, value, next, tsc)?;
                self.suits_host = suits_host.unwrap_or(self.suits_host);
                self.pmi_due |= unit.take_pmi() && self.pmu.raise_trace_pmi();
                Ok(())
            }
            _ => self.pmu.write_msr(index, value, tsc),
        }
    }

    pub fn read_counter(&self, index: u32) -> Result<u64, GeneralProtection> {
        if self.has_pmu { self.pmu.read_counter(index) } else { Err(GeneralProtection) }
    }

    /// For a WRMSR that sets TraceEn, whether the host source can give what it asks for. That tells
    /// privilege levels by address, so the kernel must lie in the upper half.
    pub fn host_can_serve(&self, index: u32, value: u64, at: Place) -> Option<bool> {
        let request = self.unit.as_ref()?.request(index, value)?;
        let suits = pt::host::can_serve(&request.config) && !request.needs_prompt_pmis;
        Some(self.has_host_source && suits && Place::flat(at.ip, 0).cpl == at.cpl)
    }

    /// KVM cannot pass RDPMC on, and gives flow only through the host source.
    pub fn needs_software_cpu(&self) -> bool {
        let is_served = self.has_host_source && self.suits_host;
        self.unit.as_ref().is_some_and(IntelPt::is_enabled) && !is_served || self.pmu.is_counting()
    }

    pub fn change_source(&mut self) {
        self.unit.iter_mut().for_each(IntelPt::change_source);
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

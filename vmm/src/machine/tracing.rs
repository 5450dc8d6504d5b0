//! A vCPU's trace unit and its PMU, which both take its flow and interrupt it through one line.

use std::time::{Duration, Instant};

use flow::{Batch, Demand, TraceContext};
use intel_pt::IntelPt;
use memory::GuestRam;
use pmu::Pmu;
use x86::{GeneralProtection, VcpuState};

use super::board::{Board, trace_clock};
use super::trial::Clerk;

/// A time for which traced code stands still, because its ring is nearly full.
struct Stall {
    until: Instant,
    /// Less the time in which the vCPU served interrupts or ran other code.
    waited: Duration,
}

pub struct Tracing {
    pub unit: Option<IntelPt<GuestRam>>,
    pub pmu: Pmu,
    has_pmu: bool,
    /// The host's PT is at hand for whatever it can serve.
    pub has_host_source: bool,
    /// It can serve what the unit was last enabled for.
    suits_host: bool,
    pmi_due: bool,
    /// The kernel's, and that of the user code which it has interrupted.
    stalls: [Option<Stall>; 2],
    pub clerk: Option<Clerk>,
}

impl Tracing {
    pub fn new(id: u8, board: &Board) -> Self {
        let (processor, memory) = (board.processor, board.ram.memory());
        let unit = processor.pt.map(|features| {
            let account = board.ledger.account(id, "guest");
            let mut unit =
                IntelPt::new(memory.clone(), features, trace_clock(board.clock), account);
            board.trial.equip(&mut unit, id);
            // Its early PMIs would hide a fault that was asked for.
            if processor.has_backpressure && !board.trial.injects() {
                unit.use_backpressure();
            }
            if processor.vmx.is_some_and(|vmx| !vmx.pt_in_vmx) {
                unit.forbid_under_vmx();
            }
            unit
        });
        Self {
            unit,
            pmu: Pmu::without_events(),
            clerk: board.trial.audit.clone().map(|audit| Clerk::new(audit, id)),
            has_pmu: processor.has_pmu(),
            has_host_source: board.host_pt.is_some(),
            suits_host: false,
            pmi_due: false,
            stalls: Default::default(),
        }
    }

    /// Puts both in their state at power-on, for a vCPU at `place`.
    pub fn power_on(&mut self, board: &Board, place: TraceContext) {
        let counting =
            board.processor.has_counters().then(|| Pmu::new(board.clock.crystal_ratio()));
        self.pmu = counting.unwrap_or_else(Pmu::without_events);
        (self.suits_host, self.pmi_due) = (false, false);
        if let Some(unit) = &mut self.unit {
            unit.reset();
            board.trial.boot(unit, place);
        }
    }

    /// Hears that the vCPU has halted.
    pub fn sleep(&mut self) {
        self.unit.iter_mut().for_each(IntelPt::sleep);
        self.pass_on_notices();
    }

    /// Must follow each access to an MSR.
    pub fn after_msr(&mut self, state: &VcpuState) {
        if let (Some(clerk), Some(unit)) = (&mut self.clerk, &mut self.unit) {
            clerk.after_access(state, unit.take_notices());
        }
    }

    #[inline]
    fn pass_on_notices(&mut self) {
        if let (Some(clerk), Some(unit)) = (&self.clerk, &mut self.unit) {
            clerk.after_flow(unit.take_notices());
        }
    }

    pub fn owns_msr(&self, index: u32) -> bool {
        intel_pt::owns_msr(index) && self.unit.is_some() || pmu::owns_msr(index) && self.has_pmu
    }

    pub fn read_msr(&mut self, index: u32) -> Result<u64, GeneralProtection> {
        let value = match &self.unit {
            Some(unit) if intel_pt::owns_msr(index) => unit.read_msr(index),
            _ => self.pmu.read_msr(index),
        }?;
        self.clerk.iter_mut().for_each(|clerk| clerk.note_access(index, false, value));
        Ok(value)
    }

    pub fn write_msr(
        &mut self,
        index: u32,
        value: u64,
        next: TraceContext,
        tsc: u64,
    ) -> Result<(), GeneralProtection> {
        self.clerk.iter_mut().for_each(|clerk| clerk.note_access(index, true, value));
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
    pub fn host_can_serve(&self, index: u32, value: u64, at: TraceContext) -> Option<bool> {
        let request = self.unit.as_ref()?.request(index, value)?;
        let suits = pt::host::can_serve(&request.config) && !request.needs_prompt_pmis;
        Some(self.has_host_source && suits && TraceContext::flat(at.ip, 0).cpl == at.cpl)
    }

    /// KVM gives flow only through the host source.
    pub fn unit_needs_software_cpu(&self) -> bool {
        let is_served = self.has_host_source && self.suits_host;
        self.unit.as_ref().is_some_and(IntelPt::is_enabled) && !is_served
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
        self.pass_on_notices();
    }

    /// The time until which the code that runs now must stand still, if it must.
    #[inline]
    pub fn stalls_until(&mut self) -> Option<Instant> {
        let unit = self.unit.as_ref()?;
        let pause = unit.pause()?;
        let new = || Stall { until: Instant::now() + pause, waited: Duration::ZERO };
        Some(self.stalls[usize::from(unit.in_user_mode())].get_or_insert_with(new).until)
    }

    /// Hears that the vCPU has `waited` for that time, or up to an interrupt.
    pub fn note_wait(&mut self, waited: Duration) {
        let Some(unit) = &mut self.unit else { return };
        let stall = &mut self.stalls[usize::from(unit.in_user_mode())];
        stall.iter_mut().for_each(|stall| stall.waited += waited);
        if let Some(stall) = stall.take_if(|stall| stall.until <= Instant::now()) {
            unit.resume(stall.waited);
            self.pmi_due |= unit.take_pmi() && self.pmu.raise_trace_pmi();
            self.pass_on_notices();
        }
    }

    /// Whether a PMI has fallen due since the last call.
    #[inline]
    pub fn take_pmi(&mut self) -> bool {
        std::mem::take(&mut self.pmi_due)
    }
}

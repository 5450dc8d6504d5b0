//! The architectural performance monitoring unit of one vCPU.
//!
//! It carries the trace unit's interrupt, which Linux handles only on a CPU with a PMU. Its
//! counters hold what is written to them but count nothing, so CPUID offers no event.

#![forbid(unsafe_code)]

mod spec;

use spec::{COUNTER_BITS, COUNTERS, EventSelect, FixedCounters, GlobalStatus, InUse, Summary, msr};
use x86::GeneralProtection;
use x86::cpuid::Leaf;

/// A bit for each counter.
const ALL_COUNTERS: u8 = (1 << COUNTERS) - 1;

const SETTABLE_STATUS: GlobalStatus = GlobalStatus::new()
    .with_overflows(ALL_COUNTERS)
    .with_trace_pmi(true)
    .with_lbr_frozen(true)
    .with_counters_frozen(true)
    .with_uncore_overflow(true)
    .with_buffer_overflow(true);

/// CPUID leaf 0xA.
pub fn cpuid() -> Leaf {
    const EVENTS: u8 = 7;
    // Before version 5, Linux assumes that there are fixed counters.
    let summary = Summary::new()
        .with_version(5)
        .with_counters(COUNTERS as u8)
        .with_counter_bits(COUNTER_BITS)
        .with_events(EVENTS);
    let fixed = FixedCounters::new().with_any_thread_deprecated(true);
    Leaf { eax: summary.into(), ebx: (1 << EVENTS) - 1, ecx: 0, edx: fixed.into() }
}

/// Whether the MSR is the PMU's to answer.
pub const fn owns_msr(index: u32) -> bool {
    matches!(
        index,
        msr::PMC0..=msr::LAST_PMC
            | msr::PERFEVTSEL0..=msr::LAST_PERFEVTSEL
            | msr::FIXED_CTR_CTRL..=msr::GLOBAL_INUSE
    )
}

/// Whether a WRMSR enables a counter, after which the guest may use RDPMC.
pub fn starts_counting(index: u32, value: u64) -> bool {
    matches!(index, msr::PERFEVTSEL0..=msr::LAST_PERFEVTSEL)
        && EventSelect::from(value as u32).enable()
}

/// The unit. Its default is the state after reset.
#[derive(Clone, Debug)]
pub struct Pmu {
    counts: [u64; COUNTERS],
    selects: [EventSelect; COUNTERS],
    global_control: u64,
    status: GlobalStatus,
}

impl Default for Pmu {
    fn default() -> Self {
        Self {
            counts: [0; COUNTERS],
            selects: [EventSelect::new(); COUNTERS],
            global_control: ALL_COUNTERS.into(),
            status: GlobalStatus::new(),
        }
    }
}

impl Pmu {
    /// Answers RDMSR.
    pub fn read_msr(&self, index: u32) -> Result<u64, GeneralProtection> {
        match index {
            msr::PMC0..=msr::LAST_PMC => self.read_counter(index - msr::PMC0),
            msr::PERFEVTSEL0..=msr::LAST_PERFEVTSEL => {
                Ok(self.selects[(index - msr::PERFEVTSEL0) as usize].into_bits().into())
            }
            msr::FIXED_CTR_CTRL | msr::GLOBAL_STATUS_RESET | msr::GLOBAL_STATUS_SET => Ok(0),
            msr::GLOBAL_STATUS => Ok(self.status.into()),
            msr::GLOBAL_CTRL => Ok(self.global_control),
            msr::GLOBAL_INUSE => Ok(self.in_use().into()),
            _ => Err(GeneralProtection),
        }
    }

    /// Takes a WRMSR.
    pub fn write_msr(&mut self, index: u32, value: u64) -> Result<(), GeneralProtection> {
        let only = |allowed: u64| (value & !allowed == 0).then_some(value).ok_or(GeneralProtection);
        match index {
            // Only the lower half is written, and its sign fills the rest.
            msr::PMC0..=msr::LAST_PMC => {
                self.counts[(index - msr::PMC0) as usize] =
                    value as i32 as u64 & ((1 << COUNTER_BITS) - 1);
            }
            msr::PERFEVTSEL0..=msr::LAST_PERFEVTSEL => {
                self.selects[(index - msr::PERFEVTSEL0) as usize] =
                    (only(u32::MAX.into())? as u32).into();
            }
            msr::FIXED_CTR_CTRL if value == 0 => {}
            msr::GLOBAL_CTRL => self.global_control = only(ALL_COUNTERS.into())?,
            msr::GLOBAL_STATUS_RESET => {
                let reset = only(SETTABLE_STATUS.with_condition_changed(true).into())?;
                self.status = (self.status.into_bits() & !reset).into();
            }
            msr::GLOBAL_STATUS_SET => {
                self.status = (self.status.into_bits() | only(SETTABLE_STATUS.into())?).into();
            }
            _ => return Err(GeneralProtection),
        }
        Ok(())
    }

    /// Whether any counter is enabled.
    pub fn is_counting(&self) -> bool {
        self.selects.iter().any(EventSelect::enable)
    }

    /// Answers RDPMC, whose privilege check is the processor's.
    pub fn read_counter(&self, index: u32) -> Result<u64, GeneralProtection> {
        self.counts.get(index as usize).copied().ok_or(GeneralProtection)
    }

    /// Records that the trace unit wants a PMI. Returns whether to send one through the local
    /// APIC's LVTPC, which is so unless the guest has yet to acknowledge the last.
    #[must_use]
    pub fn raise_trace_pmi(&mut self) -> bool {
        let pending = self.status.trace_pmi();
        self.status.set_trace_pmi(true);
        !pending
    }

    fn in_use(&self) -> InUse {
        let selects = self.selects.iter();
        let counters = selects.clone().rfold(0, |bits, s| bits << 1 | u8::from(s.event() != 0));
        InUse::new().with_counters(counters).with_pmi(selects.clone().any(EventSelect::interrupt))
    }
}

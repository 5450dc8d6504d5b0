//! Reports what happens in the trace unit, and where in the guest.

use std::collections::HashSet;
use std::sync::Arc;

use intel_pt::{Notice, register_name};
use parking_lot::Mutex;
use recording::guest::Symbols;
use x86::VcpuState;

use super::TrialPlan;
use crate::switch::Switch;
use crate::text;

/// The guest chooses how many different ones there are.
const MAX_REPORTS: usize = 100;

/// Enough to get past the kernel's wrappers of WRMSR.
const CALLERS: usize = 4;

/// That of a machine.
pub struct Audit {
    strict: bool,
    log: bool,
    /// Present if a report ends the run.
    switch: Option<Switch>,
    symbols: Arc<Mutex<Symbols>>,
    reported: Mutex<HashSet<String>>,
}

impl Audit {
    pub fn new(plan: &TrialPlan, symbols: Arc<Mutex<Symbols>>, switch: Switch) -> Self {
        let switch = plan.fails_on_report.then_some(switch);
        Self { strict: plan.strict, log: plan.log, switch, symbols, reported: Mutex::default() }
    }

    fn report(&self, violation: String) {
        let mut reported = self.reported.lock();
        if reported.len() < MAX_REPORTS && reported.insert(violation.clone()) {
            text::report(&format!("strict: {violation}"));
            self.switch.iter().for_each(|switch| switch.complain(violation.clone()));
            if reported.len() == MAX_REPORTS {
                text::report("strict: no more is reported");
            }
        }
    }
}

/// One vCPU's part in it.
pub struct Clerk {
    audit: Arc<Audit>,
    vcpu: u8,
    /// An access whose place is not known yet: the MSR, whether it is a write, and the value.
    access: Option<(u32, bool, u64)>,
    /// The vCPU at its last write, which enabled whatever trace there is.
    last_write: Option<VcpuState>,
}

impl Clerk {
    pub fn new(audit: Arc<Audit>, vcpu: u8) -> Self {
        Self { audit, vcpu, access: None, last_write: None }
    }

    pub fn note_access(&mut self, index: u32, is_write: bool, value: u64) {
        self.access = intel_pt::owns_msr(index).then_some((index, is_write, value));
    }

    /// Takes the `notices` that the access caused.
    pub fn after_access(&mut self, state: &VcpuState, notices: Vec<Notice>) {
        let Some((index, is_write, value)) = self.access.take() else { return };
        let place = || self.audit.symbols.lock().describe(state, CALLERS);
        if self.audit.log {
            let (verb, name) = (if is_write { "write" } else { "read" }, register_name(index));
            self.log(format_args!("{verb} {name} = {value:#x} at {}", place()));
        }
        self.take(notices, || format!("at {}", place()));
        if is_write {
            self.last_write = Some(state.clone());
        }
    }

    /// Takes `notices` that came of tracing. The stack of the last write has changed since.
    pub fn after_flow(&self, notices: Vec<Notice>) {
        let place = |state| self.audit.symbols.lock().describe(state, 1);
        let enabler = || self.last_write.as_ref().map_or("boot".into(), place);
        self.take(notices, || format!("in a trace enabled at {}", enabler()));
    }

    pub fn log(&self, event: std::fmt::Arguments<'_>) {
        if self.audit.log {
            text::show(&format!("rtit: cpu{} {event}", self.vcpu));
        }
    }

    fn take(&self, notices: Vec<Notice>, place: impl Fn() -> String) {
        for notice in notices {
            self.log(format_args!("{notice}"));
            if self.audit.strict && notice.is_violation() {
                self.audit.report(format!("{notice}, {}", place()));
            }
        }
    }
}

//! `--log rtit` and `--strict`: what happens in the trace unit, and where in the guest.

use std::collections::HashSet;
use std::sync::Arc;

use intel_pt::{LogEntry, register_name};
use introspect::Symbolizer;
use parking_lot::Mutex;
use util::text;
use x86::VcpuState;

use super::InjectConfig;
use crate::shutdown::ShutdownRequest;

/// A limit, since the guest controls how many distinct violations there are.
const MAX_REPORTS: usize = 100;

/// The depth of a logged stack: enough to get past the kernel's wrappers of WRMSR.
const CALLERS: usize = 4;

/// What the vCPUs' loggers share.
pub struct RtitLog {
    strict: bool,
    log: bool,
    /// Present if a violation ends the run.
    shutdown: Option<ShutdownRequest>,
    symbols: Arc<Mutex<Symbolizer>>,
    reported: Mutex<HashSet<String>>,
}

impl RtitLog {
    pub fn new(
        config: &InjectConfig,
        symbols: Arc<Mutex<Symbolizer>>,
        shutdown: ShutdownRequest,
    ) -> Self {
        let shutdown = config.fails_on_report.then_some(shutdown);
        Self {
            strict: config.strict,
            log: config.log,
            shutdown,
            symbols,
            reported: Mutex::default(),
        }
    }

    fn report(&self, violation: String) {
        let mut reported = self.reported.lock();
        if reported.len() < MAX_REPORTS && reported.insert(violation.clone()) {
            text::report(&format!("strict: {violation}"));
            self.shutdown.iter().for_each(|it| it.fail_on(violation.clone()));
            if reported.len() == MAX_REPORTS {
                text::report("strict: no more is reported");
            }
        }
    }
}

/// Logs for one vCPU.
pub struct RtitLogger {
    shared: Arc<RtitLog>,
    vcpu: u8,
    /// The access that is retiring: the MSR, whether it is a write, and the value.
    access: Option<(u32, bool, u64)>,
    /// The vCPU at its last write, which enabled whatever trace there is.
    last_write: Option<VcpuState>,
}

impl RtitLogger {
    pub fn new(shared: Arc<RtitLog>, vcpu: u8) -> Self {
        Self { shared, vcpu, access: None, last_write: None }
    }

    pub fn note_access(&mut self, index: u32, is_write: bool, value: u64) {
        self.access = intel_pt::owns_msr(index).then_some((index, is_write, value));
    }

    /// Logs the access, and the `events` that it caused in the unit.
    pub fn after_access(&mut self, state: &VcpuState, events: Vec<LogEntry>) {
        let Some((index, is_write, value)) = self.access.take() else { return };
        let stack = || self.shared.symbols.lock().describe(state, CALLERS);
        if self.shared.log {
            let (verb, name) = (if is_write { "write" } else { "read" }, register_name(index));
            self.log(format_args!("{verb} {name} = {value:#x} at {}", stack()));
        }
        self.log_events(events, || format!("at {}", stack()));
        if is_write {
            self.last_write = Some(state.clone());
        }
    }

    /// Logs `events` that tracing has caused. The stack of the last write has changed since.
    pub fn after_flow(&self, events: Vec<LogEntry>) {
        let function = |state| self.shared.symbols.lock().describe(state, 1);
        let enabled_at = || self.last_write.as_ref().map_or("boot".into(), function);
        self.log_events(events, || format!("in a trace enabled at {}", enabled_at()));
    }

    pub fn log(&self, event: std::fmt::Arguments<'_>) {
        if self.shared.log {
            text::show(&format!("rtit: cpu{} {event}", self.vcpu));
        }
    }

    fn log_events(&self, events: Vec<LogEntry>, location: impl Fn() -> String) {
        for event in events {
            self.log(format_args!("{event}"));
            if self.shared.strict && event.is_violation() {
                self.shared.report(format!("{event}, {}", location()));
            }
        }
    }
}

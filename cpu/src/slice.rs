//! Time slices, and the delivery of flow. A full branch log ends the slice.

use flow::{Batch, Branch, Detail, Event, Kind, MappedCode, Outcomes, TraceContext};

use crate::jit::{LOG_RECORDS, TableId};
use crate::vcpu::Core;

/// Slices do not shrink below this, however little room a sink has.
const MIN_RECORDS: u64 = 8;

/// Blocks go on logging targets for this many slices after the last demand for them. That spans the
/// gaps of a per-thread event, at each of which everything would otherwise be translated again.
const TARGETS_TIMEOUT: u32 = 1 << 18;

/// The stretch of execution between two polls for signals.
#[derive(Default)]
pub struct Slice {
    traced: bool,
    /// Every instruction is stepped, since a block might hold more than the sinks allow.
    pub steps: bool,
    /// The bus may have a new signal.
    pub poll_due: bool,
    /// An interrupt may be waiting for RFLAGS.IF.
    pub awaits_window: bool,
    /// The PAUSE instructions since the thread last yielded.
    pub pauses: u32,
    /// The bus wants a stop before the instruction at a probe.
    pub stops_at_probe: bool,
    /// The index of a host's watchpoint that the instruction has hit.
    pub watchpoint_hit: Option<usize>,
    /// Translations have been dropped because their code was overwritten.
    pub has_dropped_code: bool,
}

/// The state of tracing that lasts from one run to the next.
#[derive(Default)]
pub struct TraceState {
    /// For this many more slices, blocks log the target of every taken branch.
    targets_timeout: u32,
    /// Whether the bus wants to be told of pages with code.
    pub reports_code_pages: bool,
    /// Those that it has not been told of yet.
    new_code_pages: Vec<MappedCode>,
}

impl Core<'_> {
    /// Empties the log, and sizes the next slice by what the sinks want now.
    pub fn start_slice(&mut self) {
        let demand = self.bus.demand();
        // A record seldom makes more trace than its own size.
        let fitting =
            (demand.room / size_of::<Branch>() as u64).clamp(MIN_RECORDS, LOG_RECORDS as u64);
        let allowed = demand.instructions / u64::from(Branch::MAX_INSTRUCTIONS);
        self.trace.targets_timeout = match demand.detail {
            Detail::Targets => TARGETS_TIMEOUT,
            _ => self.trace.targets_timeout.saturating_sub(1),
        };
        self.jit.set_logs_targets(self.trace.targets_timeout != 0);
        self.jit.reset_log(fitting.min(allowed).max(1) as usize);
        self.slice.traced = !demand.is_off();
        self.slice.steps = allowed == 0;
        self.slice.poll_due = true;
        self.slice.has_dropped_code = false;
    }

    /// Like [`flush_flow`](Self::flush_flow), at a place that the guest's instructions do not determine.
    pub fn end_slice(&mut self) {
        if self.slice.traced && self.wants_flow() {
            let (end, tsc) = (Event::At(self.linear_ip()), self.end_time());
            self.bus.flow_so_far(Batch { branches: self.jit.logged(), end, tsc });
        }
        self.start_slice();
    }

    /// Delivers the log and then `end`, if anyone traces.
    #[inline]
    pub fn end_batch(&mut self, end: Event) {
        if self.slice.traced {
            if self.wants_flow() {
                let tsc = self.end_time();
                self.bus.flow(Batch { branches: self.jit.logged(), end, tsc });
            }
            self.start_slice();
        }
    }

    /// The time of the batch that ends now. Tells the bus if code may have changed under it.
    #[inline]
    fn end_time(&mut self) -> u64 {
        // The clock is read first, so a change that is not pending yet is reported at a later time.
        let tsc = self.bus.tsc();
        if self.trace.reports_code_pages
            && (self.slice.has_dropped_code || self.invalidations.has_dropped_code())
        {
            self.bus.on_stale_code();
        }
        tsc
    }

    /// The bus of a deterministic vCPU always does, to count its steps.
    #[inline]
    fn wants_flow(&self) -> bool {
        self.is_deterministic() || !self.bus.demand().is_off()
    }

    /// Delivers all flow up to the instruction at RIP.
    #[inline]
    pub fn flush_flow(&mut self) {
        self.end_batch(Event::At(self.linear_ip()));
    }

    /// Must be called when a table's page enters the TLB at `address`.
    #[inline]
    pub fn note_mapped_code(&mut self, table: TableId, address: u64) {
        if self.trace.reports_code_pages {
            let code = self.jit.mapped_code(table, address);
            self.trace.new_code_pages.retain(|it| it.address != code.address);
            if !self.bus.knows_code(self.state, code) {
                self.trace.new_code_pages.push(code);
            }
        }
    }

    /// Must be called when more of its bytes are translated or stepped.
    pub fn note_new_code(&mut self, table: TableId, address: u64) {
        self.jit.renew_version(table);
        self.note_mapped_code(table, address);
    }

    /// Tells the bus of the pages with code that are new to it, and says whether there were any.
    #[inline]
    pub fn report_code_pages(&mut self) -> bool {
        let has_new = !self.trace.new_code_pages.is_empty();
        if has_new {
            self.report_new_code_pages();
        }
        has_new
    }

    #[inline(never)]
    fn report_new_code_pages(&mut self) {
        self.end_slice();
        // The bus notes the time, and then reads the page. What it reads must hold from then on.
        let _stores = self.ram.code_watch().exclude_stores();
        for code in self.trace.new_code_pages.drain(..) {
            self.bus.on_code_page(self.state, code);
        }
    }

    #[inline]
    pub fn log(&mut self, outcomes: Outcomes, kind: Kind, address: u64, instructions: u8) {
        self.jit.log(Branch::new(outcomes, kind, address).with_instructions(instructions));
    }

    #[inline]
    pub fn linear_ip(&self) -> u64 {
        self.state.code_address(self.state.rip)
    }

    #[inline]
    pub fn trace_context(&self) -> TraceContext {
        TraceContext::of(self.state)
    }
}

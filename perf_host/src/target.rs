//! Names an event of one thread, and opens it.

use std::fs;

use perf_event_open_sys::bindings::{self as sys, perf_event_attr};

use crate::{Error, Event, Scope};

const TRACEFS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

/// The events that perf knows by a plain name.
const NAMED: [(&str, u32, u32); 9] = [
    ("cpu-clock", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_CPU_CLOCK),
    ("task-clock", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_TASK_CLOCK),
    ("page-faults", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_PAGE_FAULTS),
    ("context-switches", sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_CONTEXT_SWITCHES),
    ("cycles", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_CPU_CYCLES),
    ("instructions", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_INSTRUCTIONS),
    ("branches", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_BRANCH_INSTRUCTIONS),
    ("branch-misses", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_BRANCH_MISSES),
    ("cache-misses", sys::PERF_TYPE_HARDWARE, sys::PERF_COUNT_HW_CACHE_MISSES),
];

/// An event that is to watch the thread which opens it, on any CPU.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    kind: u32,
    config: u64,
    kernel: bool,
}

impl Target {
    /// The event with this `type` and `config`, in user and kernel code.
    pub fn this_thread(kind: u32, config: u64) -> Self {
        Self { kind, config, kernel: true }
    }

    /// Likewise, for an event such as `cpu-clock` or a tracepoint such as `sched:sched_switch`.
    pub fn named(name: &str) -> Result<Self, Error> {
        if let Some(&(_, kind, config)) = NAMED.iter().find(|event| event.0 == name) {
            return Ok(Self::this_thread(kind, config.into()));
        }
        let Some((system, event)) = name.split_once(':').filter(|_| !name.contains(['/', '.']))
        else {
            let known = NAMED.map(|event| event.0).join(", ");
            return Err(Error::new(
                format!("{name:?} is none of {known}"),
                "name one of them, or a tracepoint",
            ));
        };
        let read = |root| fs::read_to_string(format!("{root}/events/{system}/{event}/id")).ok();
        let id = TRACEFS.into_iter().find_map(|root| read(root)?.trim().parse().ok());
        id.map(|id| Self::this_thread(sys::PERF_TYPE_TRACEPOINT, id)).ok_or_else(|| {
            Error::new(
                format!("the host has no tracepoint {name} that you can see"),
                "mount tracefs on /sys/kernel/tracing, readable to you, and load the tracepoint's module",
            )
        })
    }

    /// Whether it is a tracepoint, which only ever fires in the kernel.
    pub fn is_tracepoint(self) -> bool {
        self.kind == sys::PERF_TYPE_TRACEPOINT
    }

    /// Leaves the kernel out, which needs less permission.
    pub fn user_only(self) -> Self {
        Self { kernel: false, ..self }
    }

    /// Opens it, disabled, with whatever else `configure` sets.
    pub(crate) fn open(self, configure: impl FnOnce(&mut perf_event_attr)) -> Result<Event, Error> {
        // A longer structure would be refused by an older kernel only if its rest were not zero.
        let size = size_of::<perf_event_attr>() as u32;
        let mut attr =
            perf_event_attr { type_: self.kind, config: self.config, size, ..Default::default() };
        attr.set_disabled(1);
        attr.set_exclude_kernel((!self.kernel).into());
        attr.set_exclude_hv(1);
        configure(&mut attr);
        Event::open(attr, Scope::THIS_THREAD, None)
            .map_err(|error| Error::opening(error, self.kernel))
    }
}

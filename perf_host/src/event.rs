//! Opens events, and starts and stops them.

#![allow(unsafe_code, reason = "perf_event_open and its ioctls have no safe wrapper")]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{fs, io};

use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};

use crate::Error;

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

/// An event, and the thread on which it is to be watched, whichever CPU runs that.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    kind: u32,
    config: u64,
    thread: i32,
    kernel: bool,
}

impl Target {
    /// On the thread that opens it, in user and kernel code.
    pub fn this_thread(kind: u32, config: u64) -> Self {
        Self { kind, config, thread: 0, kernel: true }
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

    /// On another thread.
    pub fn on_thread(self, thread: i32) -> Self {
        Self { thread, ..self }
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
        // SAFETY: `attr` is as large as it says, and holds no pointer.
        match unsafe {
            perf_event_open(&mut attr, self.thread, -1, -1, sys::PERF_FLAG_FD_CLOEXEC.into())
        } {
            ..0 => Err(Error::opening(io::Error::last_os_error(), self.kernel)),
            // SAFETY: the descriptor is new, so nothing else owns it.
            fd => Ok(Event(unsafe { OwnedFd::from_raw_fd(fd) })),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Event(OwnedFd);

impl Event {
    pub fn set_enabled(&self, enabled: bool) -> Result<(), Error> {
        let request = if enabled { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: both take a number, and the descriptor is an event's.
        match unsafe { request(self.0.as_raw_fd(), 0) } {
            0 => Ok(()),
            _ => Err(Error::refused("start or stop a perf event", io::Error::last_os_error())),
        }
    }

    pub fn signal_this_thread(&self, signal: i32) -> Result<(), Error> {
        const F_SETSIG: i32 = 10;
        const F_SETOWN_EX: i32 = 15;
        const F_OWNER_TID: i32 = 0;
        let fd = self.0.as_raw_fd();
        // SAFETY: only F_SETOWN_EX reads memory: a struct of two ints, for as long as the call lasts.
        let is_set = unsafe {
            libc::fcntl(fd, F_SETOWN_EX, &[F_OWNER_TID, libc::gettid()]) == 0
                && libc::fcntl(fd, F_SETSIG, signal) == 0
                && libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC) == 0
        };
        is_set
            .then_some(())
            .ok_or_else(|| Error::refused("have a perf event signal", io::Error::last_os_error()))
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

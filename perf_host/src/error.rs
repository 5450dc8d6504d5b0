//! What went wrong, and what to do about it.

use std::io;

/// Why an event cannot be opened or used.
#[derive(Debug, thiserror::Error)]
#[error("{reason}; {cure}")]
#[non_exhaustive]
pub struct Error {
    /// The cause.
    pub reason: String,
    /// What would remove it.
    pub cure: &'static str,
    /// The kernel's error number, if it gave one.
    pub errno: Option<i32>,
}

impl Error {
    pub(crate) fn new(reason: impl Into<String>, cure: &'static str) -> Self {
        Self { reason: reason.into(), cure, errno: None }
    }

    /// The kernel refused to do `action`, for a reason that has no better explanation.
    pub(crate) fn refused(action: &str, error: io::Error) -> Self {
        let explained = Self::new(format!("cannot {action}: {error}"), "see the kernel's log");
        Self { errno: error.raw_os_error(), ..explained }
    }

    pub(crate) fn switching(error: io::Error) -> Self {
        Self::refused("start or stop a perf event", error)
    }

    pub(crate) fn opening(error: io::Error, traces_kernel: bool) -> Self {
        let (reason, cure) = match error.raw_os_error() {
            Some(libc::EACCES) => {
                let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid");
                let level = level.as_deref().map_or("too high", str::trim);
                let cure = match traces_kernel {
                    true => "run sysctl kernel.perf_event_paranoid=1 as root",
                    false => "run sysctl kernel.perf_event_paranoid=2 as root",
                };
                (format!("perf_event_paranoid is {level}, which forbids this event"), cure)
            }
            Some(libc::EPERM | libc::ENOSYS) => (
                "perf_event_open is not permitted here".into(),
                "give the container CAP_PERFMON, and a seccomp profile that allows the call",
            ),
            Some(libc::EBUSY) => (
                "another event has the PMU: one on this thread, or one on whole CPUs".into(),
                "end the other tracer, such as a perf record -a",
            ),
            Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP) => (
                "this host does not have the event".into(),
                "choose one that perf list shows, such as cpu-clock",
            ),
            _ => return Self::refused("open a perf event", error),
        };
        Self { reason, cure, errno: error.raw_os_error() }
    }

    pub(crate) fn mapping(error: io::Error, bytes: usize) -> Self {
        if error.raw_os_error() != Some(libc::EPERM) {
            return Self::refused(&format!("map a ring of {} KiB", bytes >> 10), error);
        }
        let reason =
            format!("the locked-memory limit leaves no room for a ring of {} KiB", bytes >> 10);
        Self {
            reason,
            cure: "raise ulimit -l, or kernel.perf_event_mlock_kb",
            errno: Some(libc::EPERM),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_has_its_own_cure() {
        for (errno, words) in [
            (libc::EACCES, "paranoid=1"),
            (libc::EPERM, "CAP_PERFMON"),
            (libc::EBUSY, "other tracer"),
            (libc::ENOENT, "perf list"),
            (libc::EMFILE, "log"),
        ] {
            let error = Error::opening(io::Error::from_raw_os_error(errno), true);
            assert!(error.cure.contains(words) && error.errno == Some(errno), "{error}");
        }
    }
}

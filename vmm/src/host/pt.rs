//! Whether this user could trace a vCPU's thread with the host's own PT unit.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Lack;

/// The AUX buffer that perf takes when it may.
const BUFFER_BYTES: u64 = 4 << 20;

struct Facts {
    has_pmu: bool,
    paranoid: i64,
    may_monitor: bool,
    /// How much of perf's buffers the user may have, if there is a limit.
    lockable_bytes: Option<u64>,
}

pub fn hardware_trace_lacks() -> Vec<Lack> {
    let setting = |name| {
        fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<i64>().ok()
    };
    let own = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let paranoid = setting("perf_event_paranoid").unwrap_or(2);
    let cpus = std::thread::available_parallelism().map_or(1, |count| count.get() as u64);
    let allowance = setting("perf_event_mlock_kb").unwrap_or(0).max(0) as u64 * 1024 * cpus;
    let limit = getrlimit(Resource::Memlock).current.map(|bytes| bytes.saturating_add(allowance));
    lacks(&Facts {
        has_pmu: Path::new("/sys/bus/event_source/devices/intel_pt").exists(),
        paranoid,
        // Above 2, which is Debian's addition, CAP_PERFMON is not enough.
        may_monitor: own.contains(CapabilitySet::SYS_ADMIN)
            || own.contains(CapabilitySet::PERFMON) && paranoid <= 2,
        lockable_bytes: limit.filter(|_| paranoid >= 0 && !own.contains(CapabilitySet::IPC_LOCK)),
    })
}

fn lacks(&Facts { has_pmu, paranoid, may_monitor, lockable_bytes }: &Facts) -> Vec<Lack> {
    let pmu = (!has_pmu).then(|| Lack {
        reason: "the host has no intel_pt PMU".into(),
        cure: "use an Intel host that is not itself a VM",
    });
    let permission = (paranoid > 1 && !may_monitor).then(|| Lack {
        reason: format!("perf_event_paranoid is {paranoid}, which forbids tracing the kernel"),
        cure: "run sysctl kernel.perf_event_paranoid=1 as root",
    });
    let memory = lockable_bytes.filter(|&bytes| bytes < BUFFER_BYTES).map(|bytes| Lack {
        reason: format!("the locked-memory limit leaves {} KiB for trace buffers", bytes / 1024),
        cure: "raise ulimit -l to 4096 or more",
    });
    [pmu, permission, memory].into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lack_is_named_alone() {
        let ready = || Facts {
            has_pmu: true,
            paranoid: 1,
            may_monitor: false,
            lockable_bytes: Some(BUFFER_BYTES),
        };
        for (facts, words) in [
            (ready(), None),
            (Facts { has_pmu: false, ..ready() }, Some("no intel_pt PMU")),
            (Facts { paranoid: 2, ..ready() }, Some("perf_event_paranoid is 2")),
            (Facts { paranoid: 3, may_monitor: true, lockable_bytes: None, ..ready() }, None),
            (Facts { lockable_bytes: Some(65536), ..ready() }, Some("leaves 64 KiB")),
        ] {
            let lacks = lacks(&facts);
            assert_eq!(lacks.len(), words.iter().len(), "{lacks:?}");
            assert!(
                lacks.iter().zip(words).all(|(lack, words)| lack.reason.contains(words)),
                "{lacks:?}"
            );
        }
    }
}

//! What a bug report needs to know of the host. None of it names the machine or its user.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use serde_json::{Map, Value, json};

/// Files, and directories of them.
const SETTINGS: [&str; 9] = [
    "/proc/sys/kernel/perf_event_paranoid",
    "/proc/sys/kernel/perf_event_mlock_kb",
    "/sys/devices/system/clocksource/clocksource0/current_clocksource",
    "/sys/module/kvm/parameters",
    "/sys/module/kvm_intel/parameters",
    "/sys/module/kvm_amd/parameters",
    "/sys/bus/event_source/devices/intel_pt",
    "/sys/bus/event_source/devices/intel_pt/caps",
    "/etc/os-release",
];

pub fn describe() -> Value {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let first_processor = cpuinfo.lines().take_while(|line| !line.is_empty());
    let fields = first_processor.filter_map(|line| line.split_once(':'));
    let processor: Map<_, _> = fields.map(|it| (it.0.trim().into(), it.1.trim().into())).collect();
    let settings: Map<_, _> =
        SETTINGS.into_iter().filter_map(|path| Some((path.into(), read(path.as_ref())?))).collect();
    json!({
        "kernel": rustix::system::uname().release().to_string_lossy(),
        "cores": std::thread::available_parallelism().map_or(1, usize::from),
        "locked_memory_limit": getrlimit(Resource::Memlock).current,
        "processor": processor,
        "settings": settings,
    })
}

fn read(path: &Path) -> Option<Value> {
    let text = |path: &Path| Some(Value::from(fs::read_to_string(path).ok()?.trim()));
    let Ok(files) = path.read_dir() else { return text(path) };
    let named =
        |file: fs::DirEntry| Some((file.file_name().into_string().ok()?, text(&file.path())?));
    Some(Value::Object(files.flatten().filter_map(named).collect()))
}

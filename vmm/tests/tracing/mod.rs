//! What the tests of the trace unit share: building `guest-tests/`, and reading what perf wrote.

pub mod bare_metal;
mod branch;
pub mod decode;
pub mod exactness;
pub mod host_stream;
pub mod perf_data;

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use tempfile::TempDir;

pub use self::branch::{BRANCH_FIELDS, Branch};
pub use self::perf_data::Recording;
use crate::common::{Output, PTVMM, Vm};

/// No C library, no start-up code and fixed addresses.
pub const FREESTANDING: [&str; 7] = [
    "-nostdlib",
    "-static",
    "-ffreestanding",
    "-fno-pie",
    "-no-pie",
    "-fno-stack-protector",
    "-fcf-protection=none",
];

/// Defines `record NAME ARGUMENTS`, which records into `$scratch`, in the guest's own memory, and then
/// leaves the file for the host.
///
/// perf spends most of its time reading the kernel's symbols: for BPF events, and whenever it may.
/// With build-ids in its mappings, as newer versions have by default, it saves no vDSO for the host's perf.
pub const RECORD: &str = r#"scratch=$(mktemp -d /run/scratch.XXXXXX)
record() {
    name=$1; shift
    case "$*" in *--kcore*) echo 0;; *) echo 2;; esac >/proc/sys/kernel/kptr_restrict
    perf record --no-bpf-event --no-buildid-mmap -o "$scratch/$name" "$@" && cp -r "$scratch/$name" .
}
"#;

/// A command that builds `source`, a path in `guest-tests/`.
pub fn cc(source: &str, output: &Path) -> Command {
    static ANALYZED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut command = Command::new("cc");
    // It doubles the time, so each source gets it once.
    command.args(ANALYZED.lock().unwrap().insert(source.into()).then_some("-fanalyzer"));
    command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../guest-tests"));
    command.args(["-O2", "-Wall", "-Wextra", "-Werror", source, "-o"]).arg(output);
    command
}

/// Runs a command on the host, asserts that it succeeds, and gives its stdout.
#[track_caller]
pub fn on_host(command: &mut Command) -> String {
    Output::from(command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"))).success()
}

/// Puts `workload` and its library, from `guest-tests/itrace/`, into the guest's directory.
pub fn build_workload(vm: &Vm) {
    const FILES: [&str; 2] = ["liblibrary.so", "workload"];
    static BUILT: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
        let directory = TempDir::new().unwrap();
        let [library, workload] = FILES.map(|it| directory.path().join(it));
        on_host(cc("itrace/library.c", &library).args(["-shared", "-fPIC"]));
        let options = ["-pthread", "-llibrary", "-Wl,-rpath,$ORIGIN,-z,now", "-L"];
        on_host(cc("itrace/workload.c", &workload).args(options).arg(directory.path()));
        [library, workload].map(|it| fs::read(it).unwrap())
    });
    for (name, bytes) in FILES.into_iter().zip(&*BUILT) {
        fs::set_permissions(vm.write(name, bytes), Permissions::from_mode(0o755)).unwrap();
    }
}

/// Likewise `bursts`, whose trace overfills a small ring.
pub fn build_bursts(vm: &Vm) {
    on_host(cc("itrace/bursts.c", &vm.dir().join("bursts")).args(FREESTANDING));
}

/// Debian's perf, on the host.
pub fn perf() -> Command {
    Command::new(images::Cache::for_user().unwrap().perf_directory().unwrap().join("perf"))
}

/// What `perf script` on the host makes of a `file` in the guest's directory.
#[track_caller]
pub fn script(vm: &Vm, file: &str, arguments: &str) -> String {
    on_host(
        perf()
            .args(["script", "-i", file])
            .args(arguments.split_whitespace())
            .current_dir(vm.dir()),
    )
}

/// `ptvmm report` in the guest's directory, not yet started.
pub fn ptvmm_report(vm: &Vm, arguments: &[&str]) -> Command {
    let mut command = Command::new(PTVMM);
    command.arg("report").args(arguments).current_dir(vm.dir());
    command
}

/// The JSON report on `file`.
pub fn report(vm: &Vm, file: &str) -> serde_json::Value {
    serde_json::from_str(&on_host(&mut ptvmm_report(vm, &[file, "--json"]))).unwrap()
}

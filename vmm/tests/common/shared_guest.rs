//! One long-lived guest for each set of options, in which the scripts of many tests take turns.
//!
//! That saves a boot for each, and perf's code stays translated.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::{Arc, Mutex};

use super::{Output, Vm};

/// Holds the working directory of each test. A guest's writes there reach the host.
pub const DIRECTORY: &str = "/var/tmp";

/// Runs each directory's script, and puts back what scripts change. It ends with this program.
const SERVER: &str = r#"cd /proc/sys/kernel
    settings=$(grep -H . kptr_restrict perf_cpu_time_max_percent perf_event_max_sample_rate perf_event_paranoid)
    while read -r seconds directory; do
        (cd "$directory"; exec timeout -k 5 "$seconds" sh -e .script </dev/null >.stdout 2>.stderr)
        status=$?
        for it in $settings; do echo "${it#*:}" >"${it%:*}"; done
        rm -rf /run/scratch.*; sync; echo $status
    done"#;

struct Guest(Child, BufReader<ChildStdout>);

impl Guest {
    fn boot(args: &[OsString]) -> Self {
        let vm = Vm { args: args.into(), ..Vm::new() }.time_limit(6 * 3600);
        let mut command = vm.command(&["sh", "-c", SERVER]);
        command.current_dir(DIRECTORY).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().expect("ptvmm starts");
        let statuses = BufReader::new(child.stdout.take().unwrap());
        Self(child, statuses)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub fn run(vm: &Vm, script: &str) -> Output {
    type Slot = Arc<Mutex<Option<Guest>>>;
    static GUESTS: Mutex<BTreeMap<Vec<OsString>, Slot>> = Mutex::new(BTreeMap::new());

    vm.write(".script", script);
    let slot = GUESTS.lock().unwrap().entry(vm.args.clone()).or_default().clone();
    let mut slot = slot.lock().unwrap();
    let Guest(child, statuses) = slot.get_or_insert_with(|| Guest::boot(&vm.args));
    let mut status = String::new();
    _ = writeln!(child.stdin.as_ref().unwrap(), "{} {}", vm.time_limit, vm.dir().display());
    _ = statuses.read_line(&mut status);
    let status = status.trim().parse().ok();
    // A script that has failed may have left processes behind.
    slot.take_if(|_| status != Some(0));
    drop(slot);
    let status = status.expect("the shared guest has ended; its message is on stderr");
    Output { status, stdout: vm.read(".stdout"), stderr: vm.read(".stderr") }
}

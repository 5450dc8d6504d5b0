//! Records with the guest's perf, and decodes with the same perf on the host, which is far quicker.

use super::{RECORD, Recording, script};
use crate::common::Vm;

/// Instructions between two of the samples that show where a decoded trace went.
const SAMPLE_PERIOD: usize = 1000;

/// Text that keeps gzip busy for some tens of millions of instructions.
const MAKE_INPUT: &str = "seq 20000 >input";

/// One `perf record` and what became of it.
pub struct Run {
    pub recording: Recording,
    /// The file that held the code of each sample.
    pub samples: Vec<String>,
    pub errors: Vec<String>,
}

impl Run {
    pub fn instructions_in(&self, file: &str) -> usize {
        self.samples.iter().filter(|sample| sample.contains(file)).count() * SAMPLE_PERIOD
    }

    #[track_caller]
    pub fn assert_whole(&self) {
        assert_eq!(self.recording.truncations, 0);
        assert!(self.errors.is_empty(), "{}", self.errors.join("\n"));
    }
}

/// In one guest, gives each of `arguments` to `perf record`, and decodes. The kernel must log no warning.
pub fn record<const N: usize>(vm: Vm, arguments: [&str; N]) -> [Run; N] {
    record_in(&vm.time_limit(300), arguments)
}

/// Likewise, within the limit that `vm` has.
pub fn record_in<const N: usize>(vm: &Vm, arguments: [&str; N]) -> [Run; N] {
    let mut commands = format!("{RECORD}{MAKE_INPUT}\n");
    for (n, arguments) in arguments.iter().enumerate() {
        commands += &format!("record {n}.data {arguments} >/dev/null\n");
    }
    assert_clean(&vm.shell(&(commands + "dmesg")).success());

    std::array::from_fn(|n| {
        let decoded =
            script(vm, &format!("{n}.data"), &format!("--itrace=i{SAMPLE_PERIOD}ie -F ip,dso"));
        let lines = decoded.lines().map(str::to_owned);
        let (errors, samples) = lines.partition(|line| line.contains("instruction trace error"));
        Run { recording: Recording::read(&vm.dir().join(format!("{n}.data"))), samples, errors }
    })
}

#[track_caller]
pub fn assert_clean(dmesg: &str) {
    assert!(dmesg.contains("Intel PMU driver"), "{dmesg}");
    assert_no_warning(dmesg);
}

/// For a guest that has no PMU.
#[track_caller]
pub fn assert_no_warning(dmesg: &str) {
    const WARNINGS: [&str; 8] = [
        "WARNING:",
        "BUG:",
        "Oops",
        "Call Trace",
        "unchecked MSR access",
        "NMI received for unknown reason",
        "ToPA ERROR",
        "Marking TSC unstable",
    ];
    assert!(dmesg.contains("Linux version"), "{dmesg}");
    assert!(!WARNINGS.iter().any(|warning| dmesg.contains(warning)), "{dmesg}");
}

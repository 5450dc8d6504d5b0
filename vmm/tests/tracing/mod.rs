//! What the tests of the trace unit share: building `guest-tests/`, and reading what perf wrote.

#![allow(dead_code, reason = "each test binary uses a part of this")]

pub mod bare_metal;
pub mod decode;
pub mod exactness;
pub mod weave;

use std::path::Path;
use std::process::Command;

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

/// A command that builds `source`, a path in `guest-tests/`.
pub fn cc(source: &str, output: &Path) -> Command {
    let mut command = Command::new("cc");
    command.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../guest-tests"));
    command.args(["-O2", "-Wall", "-Wextra", "-Werror", "-fanalyzer", source, "-o"]).arg(output);
    command
}

/// Runs a command on the host, asserts that it succeeds, and gives its stdout.
#[track_caller]
pub fn on_host(command: &mut Command) -> String {
    Output::from(command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"))).success()
}

/// Puts `workload` and its library, from `guest-tests/itrace/`, into the guest's directory.
pub fn build_workload(vm: &Vm) {
    on_host(cc("itrace/library.c", &vm.dir().join("liblibrary.so")).args(["-shared", "-fPIC"]));
    let mut build = cc("itrace/workload.c", &vm.dir().join("workload"));
    on_host(build.args(["-pthread", "-llibrary", "-Wl,-rpath,$ORIGIN,-z,now", "-L"]).arg(vm.dir()));
}

/// Debian's perf, on the host.
pub fn perf() -> Command {
    Command::new(images::Cache::for_user().unwrap().perf_directory().unwrap().join("perf"))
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

/// One end of a [`Branch`].
#[derive(Clone, Debug, PartialEq)]
pub struct End {
    pub address: u64,
    pub symbol: String,
}

/// A line of `perf script --ns -F tid,time,flags,ip,sym,addr`.
#[derive(Clone, Debug)]
pub struct Branch {
    pub tid: i32,
    pub nanoseconds: u64,
    pub kind: String,
    pub from: End,
    pub to: End,
}

impl Branch {
    /// Any other line, such as an error's, fails the test.
    pub fn all(decoded: &str) -> Vec<Self> {
        decoded.lines().map(|line| Self::parse(line).unwrap_or_else(|| panic!("{line}"))).collect()
    }

    pub fn parse(line: &str) -> Option<Self> {
        let words: Vec<_> = line.split_whitespace().collect();
        let [tid, time, kind @ .., from, from_symbol, "=>", to, to_symbol] = &words[..] else {
            return None;
        };
        let end = |address, symbol: &str| {
            Some(End { address: u64::from_str_radix(address, 16).ok()?, symbol: symbol.into() })
        };
        Some(Self {
            tid: tid.parse().ok()?,
            nanoseconds: time.replace(['.', ':'], "").parse().ok()?,
            kind: kind.join(" "),
            from: end(from, from_symbol)?,
            to: end(to, to_symbol)?,
        })
    }

    pub fn calls(&self, symbol: &str) -> bool {
        self.kind == "call" && self.to.symbol == symbol
    }
}

/// The trace in a perf.data file. That of several CPUs is mixed.
#[derive(Default)]
pub struct Recording {
    pub trace: Vec<u8>,
    /// How often the guest's kernel reported that its buffer was full.
    pub truncations: usize,
    /// The offset and size of each stretch that the kernel reported, and whether loss followed it.
    pub stretches: Vec<(usize, usize, bool)>,
}

impl Recording {
    pub fn read(path: &Path) -> Self {
        const DATA_SECTION: usize = 40;
        const RECORD_AUX: usize = 11;
        const RECORD_AUXTRACE: usize = 71;
        const AUX_TRUNCATED: usize = 1;

        // With --kcore, perf writes a directory.
        let path = if path.is_dir() { &path.join("data") } else { path };
        let file = std::fs::read(path).expect("perf wrote its file");
        let field = |at: usize, len: usize| {
            file[at..at + len].iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
        };
        let mut at = field(DATA_SECTION, 8);
        let end = at + field(DATA_SECTION + 8, 8);
        let mut recording = Self::default();
        while at < end {
            let mut next = at + field(at + 6, 2);
            assert!(next > at, "an empty record at {at}");
            match field(at, 4) {
                RECORD_AUX => {
                    let truncated = field(at + 24, 8) & AUX_TRUNCATED != 0;
                    recording.truncations += usize::from(truncated);
                    recording.stretches.push((field(at + 8, 8), field(at + 16, 8), truncated));
                }
                RECORD_AUXTRACE => {
                    let payload = &file[next..][..field(at + 8, 8)];
                    recording.trace.extend(payload);
                    next += payload.len();
                }
                _ => {}
            }
            at = next;
        }
        recording
    }
}

//! What the tests of the trace unit share: building `guest-tests/`, and reading what perf wrote.

#![allow(dead_code, reason = "each test binary uses a part of this")]

pub mod decode;
pub mod exactness;

use std::path::Path;
use std::process::Command;

use crate::common::Output;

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

/// The trace in a perf.data file. That of several CPUs is mixed.
#[derive(Default)]
pub struct Recording {
    pub trace: Vec<u8>,
    /// How often the guest's kernel reported that its buffer was full.
    pub truncations: usize,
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
                RECORD_AUX => recording.truncations += field(at + 24, 8) & AUX_TRUNCATED,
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

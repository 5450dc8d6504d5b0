//! A perf.data, as `ptvmm report` reads it.

use std::fs;
use std::num::NonZero;
use std::path::Path;

use report::{InputOptions, Outputs, report};
use tempfile::TempDir;

use crate::{kernel_memory, scratch};

fn recordings() -> TempDir {
    let directory = scratch();
    kernel_memory::observe(&kernel_memory::seeds()[0], directory.path());
    directory
}

/// The input takes the place of a recording's own file, so that there is code to decode it with.
pub fn run(bytes: &[u8]) -> bool {
    thread_local!(static RECORDINGS: TempDir = recordings());
    let (recording, nowhere) =
        (RECORDINGS.with(|it| it.path().join("trace")), Some(Path::new("/dev/null")));
    fs::write(recording.join("data"), bytes).unwrap();
    let options = InputOptions { threads: NonZero::new(1), ..InputOptions::default() };
    let outputs = Outputs {
        flame_graph: nowhere,
        pprof: nowhere,
        timeline: nowhere,
        lcov: nowhere,
        ..Outputs::default()
    };
    report(&recording, &options, outputs)
        .is_ok_and(|report| !report.to_string().is_empty() && report.instructions > 0)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let directory = recordings();
    ["trace/data", "samples/data"].map(|file| fs::read(directory.path().join(file)).unwrap()).into()
}

//! Figures about a run, and the file of `--stats`.

pub mod loss;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::error::Error;

const WRITE: &str = "write the statistics to";

/// The name of the source that a run has first call on.
pub fn trace_source(uses_host_pt: bool) -> &'static str {
    if uses_host_pt { "host" } else { "emulated" }
}

/// `docs/accelerators.md` explains the fields.
#[derive(Serialize)]
pub struct Stats {
    pub accel: &'static str,
    pub trace_source: &'static str,
    pub handovers: u64,
    pub handover_ns: u64,
    pub kvm_exits: u64,
    pub time_on_kvm_ns: u64,
    pub time_on_soft_ns: u64,
    pub samplers: Vec<recording::SamplerStats>,
    #[serde(flatten)]
    pub accounts: loss::Accounts,
}

/// Created before the guest starts, so that a bad path costs no run.
pub struct StatsFile {
    path: PathBuf,
    file: File,
}

impl StatsFile {
    pub fn create(path: &Path) -> Result<Self, Error> {
        let file = File::create(path).map_err(Error::file(WRITE, path))?;
        Ok(Self { path: path.into(), file })
    }

    pub fn write(mut self, stats: &Stats) -> Result<(), Error> {
        let written = serde_json::to_string_pretty(stats)
            .map_err(io::Error::from)
            .and_then(|json| writeln!(self.file, "{json}"));
        written.map_err(Error::file(WRITE, &self.path))
    }
}

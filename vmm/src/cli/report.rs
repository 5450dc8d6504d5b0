//! The options of `ptvmm report` and `ptvmm diff`.

use std::ffi::OsString;
use std::num::NonZero;
use std::ops::Range;
use std::path::PathBuf;

use clap::{ArgGroup, Args};

use crate::config::values;

pub const DIFF_STATUSES: &str = "\
Exit status:
  0    The runs take the same path
  1    They part
  2    The options are wrong
  125  A trace cannot be read, or lacks too much to tell";

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("profile").multiple(true))]
pub struct ReportOptions {
    /// A recording, a perf.data, a file of bare packets, or - for stdin
    pub file: PathBuf,

    /// Write JSON
    #[arg(long)]
    pub json: bool,

    /// List the address of every instruction instead
    #[arg(long, conflicts_with = "json")]
    pub instructions: bool,

    /// Write the counts of lines, functions and branches, for genhtml
    #[arg(long, value_name = "FILE")]
    pub lcov: Option<PathBuf>,

    /// Draw the instructions in each call stack, as SVG
    #[arg(long, value_name = "FILE")]
    pub flamegraph: Option<PathBuf>,

    /// Write the same as folded stacks
    #[arg(long, value_name = "FILE")]
    pub folded: Option<PathBuf>,

    /// Write the same for pprof
    #[arg(long, value_name = "FILE")]
    pub pprof: Option<PathBuf>,

    /// Write a timeline of the calls for ui.perfetto.dev, in Chrome's format if FILE ends in .json
    #[arg(long, value_name = "FILE")]
    pub perfetto: Option<PathBuf>,

    /// Write one binary's branches, for perf2bolt --pa
    #[arg(long, value_name = "FILE", group = "profile")]
    pub bolt: Option<PathBuf>,

    /// Write them for llvm-profgen --unsymbolized-profile
    #[arg(long, value_name = "FILE", group = "profile")]
    pub llvm_profile: Option<PathBuf>,

    /// That binary [default: the program that ran the most instructions]
    #[arg(long, value_name = "NAME", requires = "profile")]
    pub binary: Option<PathBuf>,

    #[command(flatten)]
    pub read: ReadOptions,
}

#[derive(Debug, Args)]
pub struct DiffOptions {
    /// A recording or a perf.data
    pub a: PathBuf,

    /// That of another run
    pub b: PathBuf,

    /// Write JSON
    #[arg(long)]
    pub json: bool,

    /// Compare only the code of these files [default: all user code but the C library's]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub binary: Vec<PathBuf>,

    #[command(flatten)]
    pub read: ReadOptions,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Reading the trace")]
pub struct ReadOptions {
    /// Only the tasks with these names
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub comm: Vec<OsString>,

    /// Only these processes
    #[arg(long, value_name = "PID", value_delimiter = ',', value_parser = |it: &str| it.trim().parse::<u32>())]
    pub pid: Vec<u32>,

    /// Only between these times, in seconds as report and perf show them. Either may be left out
    #[arg(long, value_name = "START,END", value_parser = values::time_range)]
    pub time: Option<Range<u64>>,

    /// Do not leave out ptvmm's own init
    #[arg(long)]
    pub with_init: bool,

    /// Also look here for programs, debug files and a vmlinux. Repeat it for more
    #[arg(long, value_name = "DIR")]
    pub symfs: Vec<PathBuf>,

    /// Decode on this many threads [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZero<usize>>,
}

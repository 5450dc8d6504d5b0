//! Times the same programs natively, in QEMU's software CPU, and in ptvmm with and without tracing.
//! `docs/reference/performance.md` explains the method.

mod accelerators;
#[allow(unused, reason = "the tests use the rest")]
#[path = "../../tests/background/mod.rs"]
mod background;
mod baseline;
mod cloud;
#[allow(unused, reason = "the tests use the rest")]
#[path = "../../tests/common/mod.rs"]
mod common;
mod coverage;
mod inputs;
mod platform;
mod plugin;
mod qemu;
mod recording;
mod replay;
mod results;
mod rewriting;
mod rivals;
mod scaling;
mod shell;
mod sources;
#[allow(unused, reason = "the tests use the rest")]
#[path = "../../tests/tracing/mod.rs"]
mod tracing;
mod whole_trace;
mod workload;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

use clap::Parser;

use platform::{Bench, Platform};
use results::Results;
use workload::{Group, WORKLOADS};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The row for the time from launch to exit.
const BOOT: &str = "boot";

/// The rows that have no columns.
const RIVALS: &str = "rivals";
const PLUGIN: &str = "plugin";
const SCALING: &str = "scaling";
const VCPUS: &str = "vcpus";
const KVM: &str = "kvm";
const REWRITE: &str = "rewrite";
const DECODE: &str = "decode";
const LCOV: &str = "lcov";
const FLIGHT: &str = "flight";
const SUITE: &str = "suite";
const DEVICES: &str = "devices";
const CLOUD_BOOT: &str = "cloud-boot";
const ATTACH: &str = "attach";
const MEMORY: &str = "memory";
const JIT_MEMORY: &str = "jit-memory";
const RESTORE: &str = "restore";
const REPLAY_LOG: &str = "replay-log";
const REVERSE: &str = "reverse";

#[derive(Parser)]
struct Options {
    /// Run only these rows (gzip, boot, ...) and columns (native, qemu, ptvmm, traced, recorded)
    only: Vec<String>,
    /// Show the median of this many runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Compare the workloads and the boot with those of this other ptvmm, and measure nothing else
    #[arg(long)]
    baseline: Option<PathBuf>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    /// The `items` that the command line names, or all if it names none of them.
    fn select<T: Copy>(&self, items: &[T], name: impl Fn(T) -> &'static str) -> Vec<T> {
        let is_named = |item: &T| self.only.iter().any(|word| word == name(*item));
        let all = !items.iter().any(is_named);
        items.iter().copied().filter(|item| all || is_named(item)).collect()
    }
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let rows: Vec<_> = WORKLOADS
        .iter()
        .map(|workload| workload.name)
        .chain([
            BOOT, RIVALS, PLUGIN, SCALING, VCPUS, KVM, REWRITE, DECODE, LCOV, FLIGHT, SUITE,
            DEVICES, CLOUD_BOOT, ATTACH, MEMORY, JIT_MEMORY, RESTORE, REPLAY_LOG, REVERSE,
        ])
        .collect();
    let known = [&rows[..], &Platform::ALL.map(Platform::name)].concat();
    if let Some(word) = options.only.iter().find(|word| !known.contains(&word.as_str())) {
        return Err(format!("{word:?} is none of: {}", known.join(", ")).into());
    }
    let rows = options.select(&rows, |row| row);
    let platforms = options.select(&Platform::ALL, Platform::name);
    let workloads: Vec<_> = WORKLOADS.iter().filter(|it| rows.contains(&it.name)).collect();

    let new_directory = || tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"));
    let (ptvmm, directory) = (Path::new(platform::PTVMM), new_directory()?);
    if let Some(baseline) = &options.baseline {
        let other = new_directory()?;
        let builds = [
            &Bench::prepare(ptvmm, directory.path(), false)?,
            &Bench::prepare(baseline, other.path(), false)?,
        ];
        let has_boot = rows.contains(&BOOT);
        return baseline::compare(builds, &workloads, has_boot, &platforms, options.rounds);
    }
    let bench = Bench::prepare(
        ptvmm,
        directory.path(),
        platforms.contains(&Platform::Qemu)
            || rows.contains(&DEVICES)
            || rows.contains(&CLOUD_BOOT),
    )?;
    // Beside these two, the names of workloads choose that row's.
    let names_own_table = options.only.iter().any(|word| [PLUGIN, REPLAY_LOG].contains(&&**word));
    let has_table = !workloads.is_empty() && !names_own_table || rows.contains(&BOOT);
    let mut results = Results::new(workloads);
    // Platforms take turns, so that a change in the host's load meets them all.
    for round in 1..=options.rounds {
        for &platform in platforms.iter().filter(|_| has_table) {
            eprintln!("round {round} of {}: {}", options.rounds, platform.name());
            if rows.contains(&BOOT) {
                results.measure_boot(&bench, platform)?;
            }
            for group in Group::ALL {
                results.measure(&bench, platform, group)?;
            }
        }
    }
    results.print(&platforms);
    if rows.contains(&RIVALS) {
        rivals::compare(&bench, directory.path(), options.rounds)?;
    }
    if rows.contains(&PLUGIN) {
        let workloads = options.select(&Vec::from_iter(WORKLOADS), |it| it.name);
        plugin::compare(&workloads, directory.path(), options.rounds)?;
    }
    if rows.contains(&SCALING) {
        scaling::measure(&bench, directory.path(), options.rounds)?;
    }
    if rows.contains(&VCPUS) {
        accelerators::second_vcpu(directory.path(), options.rounds)?;
    }
    if rows.contains(&KVM) {
        accelerators::kvm(directory.path())?;
    }
    if rows.contains(&REWRITE) {
        rewriting::compare(options.rounds)?;
    }
    if rows.contains(&DECODE) {
        recording::decoders(options.rounds)?;
    }
    if rows.contains(&LCOV) {
        coverage::lcov(options.rounds)?;
    }
    if rows.contains(&FLIGHT) {
        recording::flight_recorder(directory.path(), options.rounds)?;
    }
    if rows.contains(&DEVICES) {
        cloud::devices(bench.qemu()?, options.rounds)?;
    }
    if rows.contains(&CLOUD_BOOT) {
        cloud::cloud_boot(bench.qemu()?);
    }
    if rows.contains(&ATTACH) {
        cloud::attachment();
    }
    if rows.contains(&MEMORY) {
        cloud::memory();
    }
    if rows.contains(&JIT_MEMORY) {
        recording::flight_recorder_memory();
    }
    if rows.contains(&RESTORE) {
        replay::restore(directory.path(), options.rounds)?;
    }
    if rows.contains(&REPLAY_LOG) {
        let workloads = options.select(&Vec::from_iter(WORKLOADS), |it| it.name);
        replay::logging(directory.path(), &workloads, options.rounds)?;
        if workloads.len() == WORKLOADS.len() {
            replay::log_size(directory.path())?;
        }
    }
    // It takes twenty minutes, so it runs only if it is named.
    if options.only.iter().any(|it| it == REVERSE) {
        replay::reverse_step(directory.path())?;
    }
    if rows.contains(&SUITE) {
        let mut suite = Command::new(platform::PTVMM);
        suite.args(["test", "--accel=soft"]).current_dir(directory.path());
        println!("`ptvmm test` takes {:.0} s.", timed(&mut suite, options.rounds).0);
    }
    Ok(())
}

/// The median time of `command`, and its output.
fn timed(command: &mut Command, rounds: u8) -> (f64, String) {
    let mut output = String::new();
    let time = |_| {
        let start = Instant::now();
        output = tracing::on_host(command);
        start.elapsed().as_secs_f64()
    };
    (median((0..rounds).map(time).collect()), output)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

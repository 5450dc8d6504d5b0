//! Times the same programs natively, in QEMU's software CPU, and in ptvmm with and without tracing.
//! `docs/performance.md` explains the method.

mod accelerators;
mod cloud;
#[path = "../../tests/common/mod.rs"]
mod common;
mod perf_data;
mod platform;
mod qemu;
mod recording;
mod rewriting;
mod shell;
#[path = "../../tests/tenant/mod.rs"]
mod tenant;
#[path = "../../tests/tracing/mod.rs"]
mod tracing;
mod workload;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use clap::Parser;

use platform::{Bench, Platform};
use workload::{WORKLOADS, Workload};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The row for the time from launch to exit.
const BOOT: &str = "boot";

/// The rows that have no columns.
const VCPUS: &str = "vcpus";
const KVM: &str = "kvm";
const REWRITE: &str = "rewrite";
const DECODE: &str = "decode";
const FLIGHT: &str = "flight";
const SUITE: &str = "suite";
const DEVICES: &str = "devices";
const ATTACH: &str = "attach";
const MEMORY: &str = "memory";

#[derive(Parser)]
struct Options {
    /// Run only these rows (gzip, boot, ...) and columns (native, qemu, ptvmm, traced)
    only: Vec<String>,
    /// Show the median of this many runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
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

#[derive(Default)]
struct Results {
    times: BTreeMap<(&'static str, Platform), Vec<Duration>>,
    /// The digest of each workload's first output, which all later ones must equal.
    digests: BTreeMap<&'static str, String>,
    trace_bytes: Option<u64>,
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
        .chain([BOOT, VCPUS, KVM, REWRITE, DECODE, FLIGHT, SUITE, DEVICES, ATTACH, MEMORY])
        .collect();
    let known = [&rows[..], &Platform::ALL.map(Platform::name)].concat();
    if let Some(word) = options.only.iter().find(|word| !known.contains(&word.as_str())) {
        return Err(format!("{word:?} is none of: {}", known.join(", ")).into());
    }
    let rows = options.select(&rows, |row| row);
    let platforms = options.select(&Platform::ALL, Platform::name);
    let workloads: Vec<_> = WORKLOADS.iter().filter(|it| rows.contains(&it.name)).collect();

    let directory = tempfile::tempdir_in(Path::new(env!("CARGO_TARGET_TMPDIR")))?;
    let bench = Bench::prepare(
        directory.path(),
        platforms.contains(&Platform::Qemu) || rows.contains(&DEVICES),
    )?;
    let mut results = Results::default();
    // Platforms take turns, so that a change in the host's load meets them all.
    for round in 1..=options.rounds {
        for &platform in &platforms {
            eprintln!("round {round} of {}: {}", options.rounds, platform.name());
            if rows.contains(&BOOT) {
                results.times.entry((BOOT, platform)).or_default().extend(bench.boot(platform)?);
            }
            if !workloads.is_empty() {
                results.measure(&bench, platform, &workloads)?;
            }
        }
    }
    if !results.times.is_empty() {
        results.print(&workloads, &platforms);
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
    if rows.contains(&FLIGHT) {
        recording::flight_recorder(directory.path(), options.rounds)?;
    }
    if rows.contains(&DEVICES) {
        cloud::devices(bench.qemu()?, options.rounds)?;
    }
    if rows.contains(&ATTACH) {
        cloud::attachment();
    }
    if rows.contains(&MEMORY) {
        cloud::memory();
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
    values[values.len() / 2]
}

impl Results {
    fn measure(
        &mut self,
        bench: &Bench,
        platform: Platform,
        workloads: &[&Workload],
    ) -> Result<()> {
        let mut shell = bench.shell(platform)?;
        for &Workload { name, script } in workloads.iter().copied() {
            let (time, _) = shell.run(script)?;
            self.times.entry((name, platform)).or_default().push(time);
            let (_, digest) = shell.run(workload::DIGEST_OUTPUT)?;
            if *self.digests.entry(name).or_insert_with(|| digest.clone()) != digest {
                return Err(format!("{name} gave another output on {}", platform.name()).into());
            }
        }
        shell.exit()?;
        if platform == Platform::Traced {
            self.trace_bytes = Some(bench.take_trace()?);
        }
        Ok(())
    }

    fn median(&self, row: &'static str, platform: Platform) -> Option<f64> {
        let times = self.times.get(&(row, platform)).filter(|times| !times.is_empty())?;
        Some(median(times.iter().map(Duration::as_secs_f64).collect()))
    }

    fn geometric_mean(&self, workloads: &[&Workload], platform: Platform) -> Option<f64> {
        let logarithms = workloads.iter().map(|it| self.median(it.name, platform).map(f64::ln));
        let sum: f64 = logarithms.sum::<Option<_>>()?;
        (!workloads.is_empty()).then(|| (sum / workloads.len() as f64).exp())
    }

    /// A Markdown table of seconds, with each time as a multiple of the native one.
    fn print(&self, workloads: &[&Workload], platforms: &[Platform]) {
        let line = |label: &str, cell: &dyn Fn(Platform) -> String| {
            let cells: String =
                platforms.iter().map(|&it| format!(" {:>16} |", cell(it))).collect();
            println!("| {label:14} |{cells}");
        };
        let row = |label: &str, seconds: &dyn Fn(Platform) -> Option<f64>| {
            if platforms.iter().all(|&platform| seconds(platform).is_none()) {
                return;
            }
            let native = seconds(Platform::Native);
            line(label, &|platform| match (seconds(platform), native) {
                (None, _) => String::new(),
                (Some(time), Some(native)) if platform != Platform::Native => {
                    format!("{time:.2} s ({:.1}x)", time / native)
                }
                (Some(time), _) => format!("{time:.2} s"),
            });
        };
        line("", &|platform| platform.heading().into());
        println!("|{:-<16}|{}", "", format!("{:->18}|", ":").repeat(platforms.len()));
        for workload in workloads {
            row(workload.name, &|platform| self.median(workload.name, platform));
        }
        row("geometric mean", &|platform| self.geometric_mean(workloads, platform));
        row(BOOT, &|platform| self.median(BOOT, platform));

        println!();
        if let Some(bytes) = self.trace_bytes {
            println!("A traced round wrote {} MiB of trace, and none was lost.", bytes >> 20);
        }
        let compare = |what, ours: Option<f64>, qemu: Option<f64>| {
            if let Some((ours, qemu)) = ours.zip(qemu) {
                println!("{what} takes {:.2} times as long as QEMU.", ours / qemu);
            }
        };
        let mean = |platform| self.geometric_mean(workloads, platform);
        compare("Traced, ptvmm", mean(Platform::Traced), mean(Platform::Qemu));
        let boot = |platform| self.median(BOOT, platform);
        compare("From launch to exit, ptvmm", boot(Platform::Untraced), boot(Platform::Qemu));
    }
}

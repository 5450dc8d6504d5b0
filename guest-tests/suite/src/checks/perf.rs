//! perf itself records the workload, and decodes it.

use std::fs::File;
use std::process::Command;
use std::{io, thread};

use rustix::event::{EventfdFlags, eventfd};

use crate::decode::Decoded;
use crate::perf_data::FILE;
use crate::result::{Context, TestError, TestResult, needs, require};
use crate::workload::{self, COUNT_SIZE};
use crate::{PERF, PROGRAM, intel_pt, system};

fn output(command: &mut Command) -> TestResult<String> {
    let output = command.output().context("run perf")?;
    require!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn recorder(options: &[&str], numbers: u32) -> TestResult<Command> {
    intel_pt::pmu()?;
    system::needs_file(PERF, "a perf; give --perf")?;
    needs(eventfd(0, EventfdFlags::empty()).is_ok(), "CONFIG_EVENTFD")?;
    let mut perf = Command::new(PERF);
    perf.args(["record", "--no-buildid", "--no-bpf-event"]).args(options);
    perf.args([PROGRAM, "count", "0", &numbers.to_string()]);
    Ok(perf)
}

fn record_with(options: &[&str], numbers: u32) -> TestResult {
    output(&mut recorder(&[&["-o", FILE], options].concat(), numbers)?).map(drop)
}

/// `input` is the file, or `-`: perf misreads the trace in a pipe's format anywhere but in a pipe.
fn script(input: &str, itrace: &str, fields: &str) -> TestResult<String> {
    let mut file = File::open(FILE).context("open perf.data")?;
    let (stdin, mut pipe) = io::pipe().context("make a pipe")?;
    thread::spawn(move || io::copy(&mut file, &mut pipe));
    let text = output(
        Command::new(PERF).args(["script", "-i", input, itrace, "-F", fields]).stdin(stdin),
    )?;
    match text.lines().find(|line| line.contains("instruction trace error")) {
        Some(error) => Err(TestError::Fail(format!("perf says: {}", error.trim()))),
        None => Ok(text),
    }
}

fn hexadecimal(word: &str) -> Option<u64> {
    u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()
}

/// The numbers that the calls encode, and how many calls go elsewhere.
fn calls(input: &str) -> TestResult<(Decoded, usize)> {
    let mut decoded = Decoded::of_code_at(workload::count_address());
    let text = script(input, "--itrace=ce", "addr")?;
    let elsewhere = text
        .split_whitespace()
        .filter_map(hexadecimal)
        .filter(|&ip| ip != 0 && !decoded.enter(ip))
        .count();
    Ok((decoded, elsewhere))
}

pub fn record() -> TestResult {
    record_with(&["-e", "intel_pt//u"], 300)?;
    calls(FILE)?.0.expect_numbers(0..300).map(drop)
}

pub fn pipe() -> TestResult {
    let file = File::create(FILE).context("create perf.data")?;
    output(recorder(&["-o", "-", "-e", "intel_pt//u"], 300)?.stdout(file))?;
    calls("-")?.0.expect_numbers(0..300).map(drop)
}

pub fn snapshot() -> TestResult {
    record_with(&["--snapshot=e", "-m,64K", "-e", "intel_pt/tsc,noretcomp/u"], 2000)?;
    calls(FILE)?.0.expect_newest(2000, 20).map(drop)
}

pub fn filter() -> TestResult {
    let filter = format!(
        "filter {:#x}/{COUNT_SIZE:#x}@{PROGRAM}",
        system::offset_in_program(workload::count_address())?
    );
    let recorded = record_with(&["-e", "intel_pt//u", "--filter", &filter], 300);
    if !intel_pt::has("num_address_ranges") && !matches!(recorded, Err(TestError::Skip(_))) {
        require!(recorded.is_err(), "perf takes a filter on a processor without ranges");
        return Ok(());
    }
    recorded?;
    let (decoded, elsewhere) = calls(FILE)?;
    // The last return shows where it goes.
    require!(elsewhere <= 1, "{elsewhere} calls outside the filter are traced");
    decoded.expect_numbers(0..300).map(drop)
}

pub fn stacks_from_samples() -> TestResult {
    record_with(&["--aux-sample=8192", "-e", "{intel_pt//u,page-faults/period=1/u}"], 2000)?;
    let is_in_count = |ip: u64| ip.wrapping_sub(workload::count_address()) < COUNT_SIZE;
    let stacks = script(FILE, "--itrace=L16e", "ip,brstack")?;
    let is_whole = |line: &&str| {
        let sources =
            line.split_whitespace().filter_map(|branch| hexadecimal(branch.split_once('/')?.0));
        sources.filter(|&ip| is_in_count(ip)).count() >= 12
    };
    require!(
        stacks.lines().any(|line| is_whole(&line)),
        "--itrace=L builds no branch stack of the workload"
    );
    let chains = script(FILE, "--itrace=G4e", "ip")?;
    // Some versions of perf print a frame's address, and others its offset.
    let caller = [workload::touch_caller(), system::offset_in_program(workload::touch_caller())?];
    let mut frames = chains.split_whitespace().filter_map(hexadecimal);
    require!(
        frames.any(|it| caller.contains(&it)),
        "--itrace=G builds no call chain of the workload"
    );
    Ok(())
}

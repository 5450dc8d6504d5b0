//! The host source's way from the host's stream to the guest's buffer, beside libipt's mere parsing.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use pt::host::ClockSample;

use crate::Result;
use crate::common::Vm;
use crate::tracing::exactness::{build_and_step, build_with_libipt};
use crate::tracing::host_stream::{HostStream, Pipeline, instructions};
use crate::tracing::on_host;

/// As much as the host hands over at a time.
const WATERMARK: usize = 16 << 10;

/// Each stream is repeated up to this size.
const BYTES: usize = 64 << 20;

/// Resident memory, in KiB.
fn resident() -> Result<u64> {
    let pages = std::fs::read_to_string("/proc/self/statm")?;
    Ok(4 * pages.split(' ').nth(1).ok_or("no resident size")?.parse::<u64>()?)
}

fn generated(vm: &Vm) -> (Vec<u8>, ClockSample) {
    let names = ["recursion", "jump_table", "retpoline"];
    let native = names.into_iter().zip(build_and_step(vm, &names));
    let programs: Vec<_> =
        native.map(|(name, it)| instructions(&vm.dir().join(name), &it)).collect();
    let mut stream = HostStream::new(1, 100_000, u32::MAX);
    for program in programs.iter().cycle() {
        stream.run(program);
        if stream.bytes.len() > BYTES / 8 {
            break;
        }
    }
    let now = stream.now();
    (stream.bytes, now)
}

pub fn compare(rounds: u8) -> Result<()> {
    let vm = Vm::new();
    let libipt = build_with_libipt("libipt_packets", vm.dir());
    let real = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../shared/traces/kvm-host/pt_example_trace.bin");
    let mut streams = vec![("generated, mostly guest code", generated(&vm))];
    match std::fs::read(&real) {
        Ok(bytes) => streams.push(("real, mostly host code", (bytes, ClockSample::default()))),
        Err(error) => println!("SKIPPED {}: {error}", real.display()),
    }
    for (name, (bytes, now)) in streams {
        let bytes = bytes.repeat(BYTES / bytes.len());
        let file = vm.write("stream", &bytes);
        let (mut ours, mut theirs, mut growth) = (Vec::new(), Vec::new(), 0);
        for _ in 0..rounds {
            let mut pipeline = Pipeline::new(true);
            let mut pass = || bytes.chunks(WATERMARK).for_each(|piece| pipeline.feed(piece, now));
            pass();
            let (before, start) = (resident()?, Instant::now());
            pass();
            ours.push(start.elapsed().as_secs_f64());
            growth = growth.max(resident()?.saturating_sub(before));
            let report = on_host(Command::new(&libipt).arg(&file));
            theirs.push(report.split_whitespace().nth(1).ok_or("no time")?.parse::<f64>()?);
        }
        let [ours, theirs] =
            [ours, theirs].map(|times| bytes.len() as f64 / 1e6 / crate::median(times));
        println!(
            "Host stream ({name}): {ours:.0} MB/s to ToPA, {:.1} times libipt's {theirs:.0} MB/s; \
            a second pass grew memory by {growth} KiB.",
            ours / theirs
        );
    }
    Ok(())
}

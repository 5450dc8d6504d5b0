//! What the host's own tracing costs: the flight recorder, and decoding beside perf and libipt.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::background::BackgroundVm;
use crate::common::Vm;
use crate::platform::{PTVMM, ptvmm};
use crate::shell::Shell;
use crate::tracing::exactness::build_with_libipt;
use crate::tracing::{Recording, cc, on_host, perf};
use crate::workload::{self, WORKLOADS};
use crate::{Result, median, timed};

/// The trace is of the kernel, whose code libipt can read from the recording's one kcore.
pub fn decoders(rounds: u8) -> Result<()> {
    let vm = Vm::new().arg("--record=trace,kernel").time_limit(300);
    vm.shell("for n in $(seq 20); do ls -l /usr/bin >/dev/null; done").success();
    let trace = vm.dir().join("trace");
    let raw = vm.write("raw", Recording::read(&trace).trace);

    let report = |threads| {
        timed(
            Command::new(PTVMM).args(["report", "--json", "--with-init", threads]).arg(&trace),
            rounds,
        )
    };
    let ((ours, summary), (parallel, _)) = (report("--threads=1"), report("--threads=2"));
    let mut blocks = Command::new(build_with_libipt("libipt_blocks", vm.dir()));
    let (libipt, count) = timed(blocks.arg(trace.join("kcore_dir/kcore")).arg(raw), rounds);
    let (perf, _) = timed(perf().args(["script", "--itrace=i1000000ie", "-i"]).arg(&trace), rounds);

    let instructions = serde_json::from_str::<Value>(&summary)?["instructions"].as_f64();
    let instructions = instructions.ok_or("no count of instructions")?;
    // Where a stream just ends, decoders go on differently far.
    if (count.trim().parse::<f64>()? - instructions).abs() > 100.0 {
        return Err(format!("libipt decoded {count} instructions, and ptvmm {instructions}").into());
    }
    println!("Decoding {:.0} million instructions:", instructions / 1e6);
    for (decoder, time) in
        [("ptvmm", ours), ("ptvmm, 2 threads", parallel), ("libipt", libipt), ("perf", perf)]
    {
        let rate = instructions / 1e6 / time;
        println!("  {decoder:17} {rate:4.0} million a second, {:.2} times libipt", libipt / time);
    }
    Ok(())
}

/// Prints the geometric mean of the workloads' times with the flight recorder over those without.
pub fn flight_recorder(directory: &Path, rounds: u8) -> Result<()> {
    let mean = |options: &[&str]| -> Result<f64> {
        let mut command = ptvmm(options, ["/bin/sh", "-c", Shell::SERVER]);
        let mut shell = Shell::start(command.current_dir(directory))?;
        shell.run(workload::ENVIRONMENT)?;
        let logarithms = WORKLOADS.iter().map(|it| Ok(shell.run(it.script)?.0.as_secs_f64().ln()));
        let sum = logarithms.sum::<Result<f64>>()?;
        shell.exit().map(|()| (sum / WORKLOADS.len() as f64).exp())
    };
    let ratios = (0..rounds).map(|_| Ok(mean(&["--flight-recorder=flight"])? / mean(&[])?));
    let ratio = median(ratios.collect::<Result<_>>()?);
    println!("With the flight recorder the workloads take {ratio:.2} times as long.");
    Ok(())
}

/// Prints the peak of ptvmm's own memory while a JIT runs under flight recorders, over that without one.
pub fn flight_recorder_memory() {
    const GUEST_MIB: u64 = 256;
    let peak = |ring_mib: Option<u64>, rewrites: u32| {
        let vm = Vm::new().arg(format!("--memory={GUEST_MIB}M")).time_limit(900);
        let ring = ring_mib.map(|size| format!("--flight-recorder=flight,size={size}M"));
        let vm = ring.into_iter().fold(vm, Vm::arg);
        on_host(&mut cc("record/jit.c", &vm.dir().join("jit")));
        let mut guest = BackgroundVm::of(vm.command(&["./jit", &rewrites.to_string(), "0"]), vm, 0);
        guest.peak_memory(GUEST_MIB) / 1024
    };
    let without = peak(None, 500_000);
    println!("While a JIT runs, ptvmm's own memory is {without} MiB. A flight recorder adds:");
    for (ring, rewrites) in [(1, 500_000), (4, 500_000), (4, 5_000_000), (16, 5_000_000)] {
        let more = peak(Some(ring), rewrites).saturating_sub(without);
        println!("  {more:3} MiB with a ring of {ring:2} MiB, for {rewrites} rewrites");
    }
}

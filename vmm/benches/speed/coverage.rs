//! What `ptvmm report --lcov` costs, beside a plain report and perf's source lines.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::common::{Vm, tools};
use crate::tracing::{on_host, perf, ptvmm_report, report};
use crate::{Result, timed};

/// Arguments of zlib's `enough`. The second makes over twenty times the trace.
const SIZES: [&str; 2] = ["108 8 13", "250 8 13"];
const PERF_TIME_LIMIT: Duration = Duration::from_secs(120);

pub fn lcov(rounds: u8) -> Result<()> {
    let vm = Vm::new().arg("--record=trace,user").time_limit(600);
    let source = tools(&["zlib1g-dev"]).path("usr/share/doc/zlib1g-dev/examples/enough.c");
    on_host(Command::new("cc").args(["-O2", "-g", "-o"]).arg(vm.dir().join("enough")).arg(source));
    for size in SIZES {
        vm.shell(&format!("exec ./enough {size}")).success();
        let millions = report(&vm, "trace")["instructions"].as_f64().ok_or("no count")? / 1e6;
        let lcov = || ptvmm_report(&vm, &["trace", "--lcov=lcov"]);
        let (plain, time) =
            (timed(&mut ptvmm_report(&vm, &["trace"]), rounds).0, timed(&mut lcov(), rounds).0);
        let (ratio, memory) = (time / plain, peak_memory(&mut lcov())? >> 10);
        println!(
            "--lcov of {millions:.0} million instructions: {time:.2} s, {ratio:.2} times a plain report, {memory} MiB"
        );
        if size == SIZES[0] {
            let mut script = perf();
            script
                .args(["script", "--itrace=i1i", "-F", "ip,srcline", "-i"])
                .arg(vm.dir().join("trace"));
            let (mut child, start) = (script.stdout(Stdio::null()).spawn()?, Instant::now());
            while start.elapsed() < PERF_TIME_LIMIT && child.try_wait()?.is_none() {
                std::thread::sleep(Duration::from_millis(100));
            }
            let (perfs, status) = (start.elapsed().as_secs_f64(), child.try_wait()?);
            child.kill()?;
            child.wait()?;
            let end = status.map_or("stopped".into(), |it| it.to_string());
            println!(
                "  perf script -F srcline: {end} after {perfs:.0} s, {:.0} times as long",
                perfs / time
            );
        }
    }
    Ok(())
}

/// In KiB.
fn peak_memory(command: &mut Command) -> Result<u64> {
    let (mut child, mut peak) = (command.stdout(Stdio::null()).spawn()?, 0);
    while child.try_wait()?.is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id()))?;
        let line =
            status.lines().find_map(|it| it.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        peak = line.map_or(Ok(peak), str::parse)?;
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(peak)
}

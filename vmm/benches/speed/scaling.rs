//! Whether cost grows faster than the work, and what a full code cache costs.

use std::path::Path;
use std::process::Command;

use crate::platform::{Bench, PTVMM, Platform, TIME_LIMIT, ptvmm};
use crate::workload::Group;
use crate::{Result, median, timed};

/// A few tenths of a second of the program `rounds`.
const SHORT_RUN: u32 = 500_000;

/// In MiB. The last is too much for the code cache.
const FOOTPRINTS: [u32; 5] = [3, 30, 45, 60, 90];

pub fn measure(bench: &Bench, directory: &Path, rounds: u8) -> Result<()> {
    let in_new_guest = |platform, script: String| {
        let time = |_| {
            let mut shell = bench.shell(platform, Group::User)?;
            let (time, _) = shell.run(&script)?;
            shell.exit().map(|()| time.as_secs_f64())
        };
        (0..rounds).map(time).collect::<Result<_>>().map(median)
    };
    let tenfold = |what: &str, time: &dyn Fn(u32) -> Result<f64>| {
        let (small, large) = (time(1)?, time(10)?);
        println!("Ten times {what}: {small:.2} s become {large:.2} s, {:.1} times.", large / small);
        Result::Ok(())
    };
    let on_host = |command: &mut Command| timed(command.current_dir(directory), rounds).0;

    tenfold("the traced run", &|n| {
        in_new_guest(Platform::Traced, format!("./rounds {}", n * SHORT_RUN))
    })?;
    tenfold("the RAM, to boot", &|n| {
        let options =
            ["run", "--accel=soft", "--timeout", TIME_LIMIT, &format!("--memory={n}G"), "true"];
        Ok(on_host(Command::new(PTVMM).args(options)))
    })?;
    tenfold("the recording, to boot and make", &|n| {
        Ok(on_host(&mut ptvmm(
            &[&format!("--record=trace{n}")],
            ["./rounds", &(n * SHORT_RUN).to_string()],
        )))
    })?;
    tenfold("the recording, to report", &|n| {
        Ok(on_host(Command::new(PTVMM).args(["report", &format!("trace{n}")])))
    })?;
    for mib in FOOTPRINTS {
        let time = in_new_guest(Platform::Untraced, format!("./sprawl {mib} 4"))?;
        println!(
            "Four rounds through {mib} MiB of code: {:.0} ms for each MiB.",
            time * 1e3 / f64::from(mib)
        );
    }
    Ok(())
}

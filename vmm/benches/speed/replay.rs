//! What snapshots, replay logs and going backwards cost.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::background::BackgroundVm;
use crate::common::{Vm, gdb};
use crate::platform::{PTVMM, TIME_LIMIT, ptvmm};
use crate::shell::Shell;
use crate::tracing::on_host;
use crate::workload::{self, Group, WORKLOADS, Workload};
use crate::{Result, baseline, median, timed};

const SERVER: [&str; 3] = ["/bin/sh", "-c", Shell::SERVER];

/// How long the run is that gdb steps back in.
const LONG_RUN_SECONDS: u32 = 600;

/// A repeated `ptvmm run -- true`, and the restore of a guest that has filled 1 GiB.
pub fn restore(directory: &Path, rounds: u8) -> Result<()> {
    let mut repeated = Command::new(PTVMM);
    repeated
        .args(["run", "--accel=soft", "--timeout", TIME_LIMIT, "--", "true"])
        .current_dir(directory);
    on_host(&mut repeated);
    println!("A repeated `ptvmm run -- true` takes {:.2} s.", timed(&mut repeated, 3 * rounds).0);

    let fill = format!(
        "mount -t tmpfs -o size=1G none /mnt; yes | head -c 880M >/mnt/filled; {}",
        Shell::SERVER
    );
    let (vm, (input, _open)) = (Vm::new().arg("--api-socket=api"), std::io::pipe()?);
    let mut command = vm.command(&["sh", "-c", &fill]);
    command.stdin(input);
    let mut guest = BackgroundVm::of(command, vm, 0);
    guest.until("it is full", |it| !it.vm.read("stdout").is_empty());
    let began = Instant::now();
    let bytes = guest.ctl(&["snapshot", "saved"])["bytes"].as_u64().ok_or("no size")?;
    let saving = began.elapsed().as_secs_f64();
    let restore = |_| {
        let mut command = Command::new(PTVMM);
        command
            .args(["run", "--accel=soft", "--timeout", TIME_LIMIT, "--restore=saved"])
            .current_dir(guest.vm.dir());
        let began = Instant::now();
        let mut shell = Shell::spawn(&mut command)?;
        shell.run("true").map(|_| began.elapsed().as_secs_f64())
    };
    let time = median((0..rounds).map(restore).collect::<Result<_>>()?);
    println!(
        "A snapshot with {} MiB takes {saving:.2} s, and its guest answers {time:.2} s after a restore began.",
        bytes >> 20
    );
    Ok(())
}

/// The workloads' time with a log over that without.
pub fn logging(directory: &Path, workloads: &[&Workload], rounds: u8) -> Result<()> {
    let start = |options: &[&str]| -> Result<Shell> {
        let mut shell = Shell::start(ptvmm(options, SERVER).current_dir(directory))?;
        shell.run(workload::ENVIRONMENT).map(|_| shell)
    };
    let round = |number: u8| -> Result<Vec<f64>> {
        let mut shells = [start(&["--replay-log=log"])?, start(&[])?];
        let mut ratio = |script| baseline::ratio(number, |index| Ok(shells[index].run(script)?.0));
        let ratios = workloads.iter().map(|it| ratio(it.script)).collect();
        shells.into_iter().try_for_each(Shell::exit).and(ratios)
    };
    let rounds = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    let ratio = |index: usize| median(rounds.iter().map(|it| it[index]).collect());
    for group in Group::ALL {
        let members: Vec<_> =
            (0..workloads.len()).filter(|&it| workloads[it].group == group).collect();
        if members.is_empty() {
            continue;
        }
        let mean =
            (members.iter().map(|&it| ratio(it).ln()).sum::<f64>() / members.len() as f64).exp();
        let each: Vec<_> =
            members.iter().map(|&it| format!("{} {:.2}", workloads[it].name, ratio(it))).collect();
        println!(
            "With a replay log, {} is {mean:.2} times as long: {}.",
            group.mean(),
            each.join(", ")
        );
    }
    Ok(())
}

pub fn log_size(directory: &Path) -> Result<()> {
    // The difference between two runs leaves the kernel, the program and its input out.
    let size_and_steps = |count: u32| -> Result<(f64, f64)> {
        let script = format!("for _ in $(seq {count}); do gzip -n <words >/dev/null; done");
        on_host(ptvmm(&["--replay-log=log"], ["sh", "-ec", &script]).current_dir(directory));
        let steps =
            under_gdb(directory, "continue\nmonitor steps")?.lines().find_map(|it| it.parse().ok());
        Ok((fs::metadata(directory.join("log"))?.len() as f64, steps.ok_or("no count of steps")?))
    };
    let (short, long) = (size_and_steps(1)?, size_and_steps(6)?);
    let (start, rate) = (short.0 / 1e6, 1000.0 * (long.0 - short.0) / (long.1 - short.1));
    println!(
        "A log starts with {start:.0} MB, and grows by {rate:.3} bytes for 1,000 instructions."
    );
    Ok(())
}

/// The slowest of some reverse steps, at the end of a long run.
pub fn reverse_step(directory: &Path) -> Result<()> {
    let scripts: Vec<_> = WORKLOADS.iter().map(|it| it.script).collect();
    let script = format!(
        "{}; end=$(($(date +%s) + {LONG_RUN_SECONDS})); while [ $(date +%s) -lt $end ]; do {}; done",
        workload::ENVIRONMENT,
        scripts.join("; ")
    );
    let mut run = Command::new(PTVMM);
    run.args([
        "run",
        "--accel=soft",
        "--timeout=20m",
        "--replay-log=log",
        "--",
        "sh",
        "-ec",
        &script,
    ]);
    on_host(run.current_dir(directory));
    let steps = "shell date +time%s.%N\nreverse-stepi\n".repeat(20) + "shell date +time%s.%N\n";
    let output = under_gdb(directory, &format!("continue\n{steps}monitor steps"))?;
    let times: Vec<f64> =
        output.lines().filter_map(|it| it.strip_prefix("time")?.parse().ok()).collect();
    let slowest = times.windows(2).map(|it| it[1] - it[0]).reduce(f64::max).ok_or("no times")?;
    let (size, steps) = (
        fs::metadata(directory.join("log"))?.len() >> 20,
        output.lines().find_map(|it| it.parse::<u64>().ok()),
    );
    let billions = steps.ok_or("no count of steps")? / 1_000_000_000;
    println!(
        "After {LONG_RUN_SECONDS} s, {billions} billion steps and {size} MiB of log, a reverse step takes at most {slowest:.2} s."
    );
    Ok(())
}

/// Replays the file `log`, and gives what gdb has printed for these commands.
fn under_gdb(directory: &Path, commands: &str) -> Result<String> {
    let mut replay = Command::new(PTVMM);
    replay.args(["replay", "log", "--gdb=gdb.sock", "--timeout=1h"]).current_dir(directory);
    let mut replay = replay.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let output =
        gdb(directory, "/bin/true", &format!("file\ntarget remote gdb.sock\n{commands}\nkill"));
    replay.wait()?;
    Ok(output)
}

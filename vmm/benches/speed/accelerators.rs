//! What a second vCPU gains on the software CPU, and what KVM's exits and hand-overs cost.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::platform::{PTVMM, TIME_LIMIT, ptvmm};
use crate::shell::Shell;
use crate::{Result, workload};

/// How long a guest idles or computes, in seconds.
const SPELL: u32 = 10;

/// Prints the time of two equal jobs on one vCPU over their time on two.
pub fn second_vcpu(directory: &Path, rounds: u8) -> Result<()> {
    const JOBS: &str = "gzip <words >/dev/null & gzip <words >/dev/null; wait";
    let time = |cpus| -> Result<f64> {
        let mut command = ptvmm(&["--cpus", cpus], ["/bin/sh", "-c", Shell::SERVER]);
        let mut shell = Shell::start(command.current_dir(directory))?;
        shell.run(workload::ENVIRONMENT)?;
        let (time, _) = shell.run(JOBS)?;
        shell.exit().map(|()| time.as_secs_f64())
    };
    let ratios = (0..rounds).map(|_| Ok(time("1")? / time("2")?)).collect::<Result<Vec<_>>>()?;
    println!("Two vCPUs run two jobs {:.2} times as fast as one.", crate::median(ratios));
    Ok(())
}

/// Prints the exits that an idle and a busy guest add to a boot's, and the time of a hand-over.
pub fn kvm(directory: &Path) -> Result<()> {
    let doctor = Command::new(PTVMM).args(["doctor", "--json"]).output()?;
    let has_kvm = serde_json::from_slice::<Value>(&doctor.stdout)?["accel"] == "kvm";
    let run = |forced_handovers: u32, script: &str| -> Result<Value> {
        let lab = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/lab/run.sh");
        let mut command = Command::new(if has_kvm { "env" } else { lab });
        command.env("PTVMM", PTVMM).current_dir(directory).stdin(Stdio::null());
        command.args(["env", &format!("PTVMM_FORCE_HANDOVERS={forced_handovers}"), PTVMM]);
        command.args([
            "run",
            "--accel=kvm",
            "--memory=512M",
            "--stats=stats",
            "--timeout",
            TIME_LIMIT,
        ]);
        let status = command.args(["sh", "-c", script]).status()?;
        if !status.success() {
            return Err(format!("`{script}` on KVM ended with {status}").into());
        }
        Ok(serde_json::from_slice(&fs::read(directory.join("stats"))?)?)
    };
    let number =
        |stats: &Value, field| stats[field].as_f64().ok_or(format!("no {field} in {stats}"));

    let place = if has_kvm { "On this host's KVM" } else { "In the lab" };
    let boot = number(&run(0, "sleep 0")?, "kvm_exits")?;
    println!("{place}, a boot takes {boot} exits to ptvmm.");
    let spin = format!("timeout {SPELL} sh -c 'while :; do :; done'; [ $? = 124 ]");
    for (doing, script) in [("idling", format!("sleep {SPELL}")), ("computing", spin)] {
        let more = number(&run(0, &script)?, "kvm_exits")? - boot;
        println!("{SPELL} s of {doing} add {:.1} a second.", more / f64::from(SPELL));
    }
    let stats = run(100, "sleep 0")?;
    let each = number(&stats, "handover_ns")? / number(&stats, "handovers")? / 1e6;
    println!("A hand-over stops the guest for {each:.1} ms.");
    Ok(())
}

//! What the plugin costs QEMU, while its guest is not tracing and while it is.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;

use crate::common::qemu_guest::{QemuGuest, qemu};
use crate::platform::TRACE;
use crate::shell::Shell;
use crate::workload::{DIGEST_OUTPUT, ENVIRONMENT, Workload};
use crate::{Result, median, whole_trace};

const TIME_LIMIT: u64 = 3600;

/// In the guest's own memory, since perf must not sleep in its writes.
const TRACE_FILE: &str = "/run/perf.data";

fn start(has_plugin: bool, directory: &Path) -> Result<(Shell, QemuGuest)> {
    let (guest, mut command) = QemuGuest::prepare("6.12", directory, "sh server", TIME_LIMIT);
    if has_plugin {
        command.arg("-plugin").arg(qemu().plugin_option());
    }
    let mut shell = Shell::start(&mut command)?;
    shell.run(&format!("perf=$(command -v perf); {ENVIRONMENT}; PATH=$PATH:${{perf%/*}}"))?;
    Ok((shell, guest))
}

/// The times of one workload in each of the `shells`, of which the last is traced meanwhile. They take
/// turns, so that a change in the host's load meets them all.
fn measure(
    workload: &Workload,
    shells: &mut [Shell; 3],
    directory: &Path,
    rounds: u8,
) -> Result<[Vec<f64>; 3]> {
    let event = workload.group.event();
    let options = format!("--no-bpf-event -o {TRACE_FILE}");
    let (mut times, mut digests): ([Vec<f64>; 3], BTreeSet<_>) = Default::default();
    for _ in 0..rounds {
        // The guest's memory holds the trace of only one round.
        shells[2].run(&format!("(set -- {event} {options} -- sh server; {TRACE})"))?;
        for (shell, times) in shells.iter_mut().zip(&mut times) {
            times.push(shell.run(workload.script)?.0.as_secs_f64());
            digests.insert(shell.run(DIGEST_OUTPUT)?.1);
        }
        shells[2].run("exit")?;
        shells[2].run(&format!("mv {TRACE_FILE} perf.data"))?;
        whole_trace::size(&File::open(directory.join("perf.data"))?)?;
    }
    if digests.len() > 1 {
        return Err(format!("{} gave another output with the plugin", workload.name).into());
    }
    Ok(times)
}

pub fn compare(workloads: &[&Workload], directory: &Path, rounds: u8) -> Result<()> {
    fs::write(directory.join("server"), Shell::SERVER)?;
    let [plain, idle, traced] = [false, true, true].map(|has_plugin| start(has_plugin, directory));
    let (plain, idle, traced) = (plain?, idle?, traced?);
    let mut shells = [plain.0, idle.0, traced.0];
    println!("| | QEMU | With the plugin | Traced |\n|---|--:|--:|--:|");
    let mut logarithms = [0.0; 2];
    for workload in workloads {
        let [without, with @ ..] = measure(workload, &mut shells, directory, rounds)?;
        let ratios = with.map(|it| median(it.iter().zip(&without).map(|(a, b)| a / b).collect()));
        let [untraced, traced] = ratios;
        println!(
            "| {} | {:.2} s | {untraced:.2}x | {traced:.2}x |",
            workload.name,
            median(without)
        );
        logarithms.iter_mut().zip(ratios).for_each(|(sum, ratio)| *sum += ratio.ln());
    }
    let [untraced, traced] = logarithms.map(|sum| (sum / workloads.len() as f64).exp());
    println!("| **mean** | | {untraced:.2}x | {traced:.2}x |");
    fs::remove_file(directory.join("perf.data"))?;
    shells.into_iter().try_for_each(Shell::exit)
}

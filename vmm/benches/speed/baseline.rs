//! Whether a change has made any workload slower than another build of ptvmm runs it.

use crate::platform::{Bench, Platform};
use crate::shell::Shell;
use crate::workload::{Group, Workload};
use crate::{BOOT, Result, median};

/// Prints the time of the first of the `builds` over that of the second.
pub fn compare(
    builds: [&Bench; 2],
    workloads: &[&Workload],
    has_boot: bool,
    platforms: &[Platform],
    rounds: u8,
) -> Result<()> {
    println!("| | | Over the baseline | Middle half of the rounds |\n|---|---|--:|--:|");
    for &platform in platforms.iter().filter(|&&it| it >= Platform::Untraced) {
        for group in Group::ALL {
            let members = Vec::from_iter(workloads.iter().copied().filter(|it| it.group == group));
            if members.is_empty() {
                continue;
            }
            let rounds = (0..rounds).map(|it| round(builds, &members, platform, it));
            let rounds = rounds.collect::<Result<Vec<_>>>()?;
            for (index, workload) in members.iter().enumerate() {
                print(workload.name, platform, rounds.iter().map(|it| it[index]).collect());
            }
        }
        if has_boot && platform == Platform::Untraced {
            let boot = |build: usize| builds[build].boot(platform)?.ok_or("no boot".into());
            print(BOOT, platform, (0..rounds).map(|it| ratio(it, boot)).collect::<Result<_>>()?);
        }
    }
    Ok(())
}

/// The ratio for each of the `workloads`, which are of one group, in two new guests.
fn round(
    builds: [&Bench; 2],
    workloads: &[&Workload],
    platform: Platform,
    number: u8,
) -> Result<Vec<f64>> {
    let [new, old] = builds.map(|it| it.shell(platform, workloads[0].group));
    let mut shells = [new?, old?];
    let time = |it: &&Workload| ratio(number, |build| Ok(shells[build].run(it.script)?.0));
    let ratios = workloads.iter().map(time).collect::<Result<_>>()?;
    shells.into_iter().try_for_each(Shell::exit)?;
    for build in builds {
        build.take_output(platform)?;
    }
    Ok(ratios)
}

/// The host's speed drifts, so the builds run one right after the other, and take turns at going first.
pub fn ratio(round: u8, mut time: impl FnMut(usize) -> Result<std::time::Duration>) -> Result<f64> {
    let mut times = [0.0; 2];
    for build in [round % 2, 1 - round % 2].map(usize::from) {
        times[build] = time(build)?.as_secs_f64();
    }
    Ok(times[0] / times[1])
}

fn print(row: &str, platform: Platform, mut ratios: Vec<f64>) {
    ratios.sort_by(f64::total_cmp);
    let quarter = ratios.len() / 4;
    let (low, high) = (ratios[quarter], ratios[ratios.len() - 1 - quarter]);
    println!("| {row} | {} | {:.2} | {low:.2} to {high:.2} |", platform.name(), median(ratios));
}

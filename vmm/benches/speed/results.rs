//! The table of workloads and platforms.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::platform::{Bench, Platform};
use crate::workload::{DIGEST_OUTPUT, Group, Workload};
use crate::{BOOT, Result, median};

pub struct Results {
    workloads: Vec<&'static Workload>,
    times: BTreeMap<(&'static str, Platform), Vec<Duration>>,
    /// The digest of each workload's first output, which all later ones must equal.
    digests: BTreeMap<&'static str, String>,
    /// For each group.
    trace_bytes: [u64; 2],
}

impl Results {
    pub fn new(workloads: Vec<&'static Workload>) -> Self {
        Self { workloads, times: BTreeMap::new(), digests: BTreeMap::new(), trace_bytes: [0; 2] }
    }

    fn members(&self, group: Group) -> Vec<&'static Workload> {
        self.workloads.iter().copied().filter(|it| it.group == group).collect()
    }

    pub fn measure_boot(&mut self, bench: &Bench, platform: Platform) -> Result<()> {
        self.times.entry((BOOT, platform)).or_default().extend(bench.boot(platform)?);
        Ok(())
    }

    pub fn measure(&mut self, bench: &Bench, platform: Platform, group: Group) -> Result<()> {
        let workloads = self.members(group);
        if workloads.is_empty() {
            return Ok(());
        }
        let mut shell = bench.shell(platform, group)?;
        for &Workload { name, script, .. } in workloads {
            let (time, _) = shell.run(script)?;
            self.times.entry((name, platform)).or_default().push(time);
            let (_, digest) = shell.run(DIGEST_OUTPUT)?;
            if *self.digests.entry(name).or_insert_with(|| digest.clone()) != digest {
                return Err(format!("{name} gave another output on {}", platform.name()).into());
            }
        }
        shell.exit()?;
        if let Some(size) = bench.take_output(platform)? {
            self.trace_bytes[group as usize] = size;
        }
        Ok(())
    }

    fn median(&self, row: &'static str, platform: Platform) -> Option<f64> {
        let times = self.times.get(&(row, platform)).filter(|times| !times.is_empty())?;
        Some(median(times.iter().map(Duration::as_secs_f64).collect()))
    }

    fn geometric_mean(&self, group: Group, platform: Platform) -> Option<f64> {
        let workloads = self.members(group);
        let logarithms = workloads.iter().map(|it| self.median(it.name, platform).map(f64::ln));
        let sum: f64 = logarithms.sum::<Option<_>>()?;
        (!workloads.is_empty()).then(|| (sum / workloads.len() as f64).exp())
    }

    /// A Markdown table of seconds, with each time as a multiple of the native one; then the ratios that matter.
    pub fn print(&self, platforms: &[Platform]) {
        if self.times.is_empty() {
            return;
        }
        let line = |label: &str, cell: &dyn Fn(Platform) -> String| {
            let cells: String =
                platforms.iter().map(|&it| format!(" {:>16} |", cell(it))).collect();
            println!("| {label:15} |{cells}");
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
        println!("|{:-<17}|{}", "", format!("{:->18}|", ":").repeat(platforms.len()));
        for group in Group::ALL {
            for workload in self.members(group) {
                row(workload.name, &|platform| self.median(workload.name, platform));
            }
            row(group.mean(), &|platform| self.geometric_mean(group, platform));
        }
        row(BOOT, &|platform| self.median(BOOT, platform));

        println!();
        let compare = |what: &str, time: Option<f64>, other: Option<f64>| {
            time.zip(other)
                .into_iter()
                .for_each(|(time, other)| println!("{what}: {:.2}", time / other));
        };
        for group in Group::ALL {
            let (event, mean) = (group.event(), |platform| self.geometric_mean(group, platform));
            compare(&format!("QEMU over {event}"), mean(Platform::Qemu), mean(Platform::Traced));
            compare(
                &format!("{event} over untraced"),
                mean(Platform::Traced),
                mean(Platform::Untraced),
            );
            if let bytes @ 1.. = self.trace_bytes[group as usize] {
                println!("{event} wrote {} MiB a round, and lost none.", bytes >> 20);
            }
        }
        let boot = |platform| self.median(BOOT, platform);
        compare("ptvmm's boot over QEMU's", boot(Platform::Untraced), boot(Platform::Qemu));
    }
}

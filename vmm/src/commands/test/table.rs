//! The results for people: a row as each test ends, and then the failures in full.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressStyle};

use super::verdict::{Report, Status, Tested};

pub struct Table {
    has_rows: bool,
    names_cpus: bool,
    bar: ProgressBar,
}

impl Table {
    pub fn new(has_rows: bool, tests: usize, names_cpus: bool) -> Self {
        let style = ProgressStyle::with_template("Testing {wide_bar} {pos}/{len}, {elapsed}");
        let bar = ProgressBar::new(tests as u64).with_style(style.expect("the template is valid"));
        bar.tick();
        Self { has_rows, names_cpus, bar }
    }

    pub fn add(&mut self, tested: &Tested) {
        let word = match tested.status {
            Status::Passed => "pass",
            Status::Failed => "FAIL",
            Status::Skipped => "skip",
            Status::KnownFailure => "known",
        };
        let cpu = if self.names_cpus { format!("{:11}", tested.cpu) } else { String::new() };
        let (name, seconds, note) =
            (tested.name, tested.seconds, tested.reason.as_deref().unwrap_or(tested.about));
        if self.has_rows {
            // If nobody reads the rows, the conclusion will say so.
            _ = self
                .bar
                .suspend(|| writeln!(io::stdout(), "{word:7}{cpu}{name:29}{seconds:5.1}s  {note}"));
        }
        self.bar.inc(1);
    }

    pub fn finish(self) {
        self.bar.finish_and_clear();
    }
}

pub fn conclusion(report: &Report) -> String {
    let mut text = String::new();
    for (status, heading) in [(Status::KnownFailure, "Known failure"), (Status::Failed, "FAILED")] {
        for tested in report.tests.iter().filter(|it| it.status == status) {
            text += &format!(
                "\n{heading}: {} on {}, which tests that {}\n",
                tested.name, tested.cpu, tested.about
            );
            text.extend(tested.details().map(|(label, detail)| format!("  {label:11}{detail}\n")));
        }
    }
    let Report { passed, failed, skipped, known_failures, .. } = report;
    let kernel =
        report.kernel.as_ref().map_or("The kernel did not boot".into(), |it| format!("Linux {it}"));
    let nothing =
        if *passed == 0 && *failed == 0 { "; a run in which nothing passes fails" } else { "" };
    text + &format!(
        "\n{kernel}: {passed} passed, {failed} failed, {skipped} skipped, {known_failures} known{nothing}\n"
    )
}

//! `ptvmm test`.

mod daily_use;
mod output;
mod qemu;
mod regressions;
mod stock;

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::common::{Output, PTVMM};

/// Runs `ptvmm test` in `directory`.
fn test(directory: &Path, arguments: &[&str]) -> Output {
    let mut command = Command::new(PTVMM);
    let has_accel = arguments.iter().any(|it| it.starts_with("--accel"));
    command
        .arg("test")
        .args((!has_accel).then_some("--accel=soft"))
        .args(arguments)
        .current_dir(directory);
    command.stdin(Stdio::null()).output().expect("ptvmm starts").into()
}

/// A run's report in JSON.
struct Report(Value, TempDir);

impl Drop for Report {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.1.disable_cleanup(true);
            eprintln!("the consoles and replay logs stay in {:?}", self.1.path());
        }
    }
}

impl Report {
    fn of(arguments: &[&str]) -> Self {
        let directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let output = test(directory.path(), &[&["--format=json"], arguments].concat());
        let report: Value =
            serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let has_not_booted = report["kernel"].is_null() && report["failed"] != 0;
        output.expect_status(if has_not_booted { 125 } else { (report["success"] != true).into() });
        Self(report, directory)
    }

    /// `name: reason` of each test with this status.
    fn with(&self, status: &str) -> Vec<String> {
        let tests = self.0["tests"].as_array().unwrap().iter().filter(|it| it["status"] == status);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        tests.map(|it| format!("{}: {}", text(&it["name"]), text(&it["reason"]))).collect()
    }

    /// Without repeats.
    fn names(&self, status: &str) -> Vec<String> {
        let name = |line: String| line.split_once(": ").unwrap().0.to_owned();
        let names: std::collections::BTreeSet<_> =
            self.with(status).into_iter().map(name).collect();
        names.into_iter().collect()
    }

    #[track_caller]
    fn assert_success(&self) {
        assert_eq!(self.with("failed"), [""; 0]);
        assert_eq!(self.0["success"], true);
    }
}

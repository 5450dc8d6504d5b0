//! `ptvmm doctor --check`: runs a part of the kernel suite in each way that this host offers.

use std::fs;
use std::path::Path;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use suite_runner::{Status, TestResult};
use util::error::with_causes;
use util::text;

use super::{HostSupport, host_info, print};
use crate::cli::{DoctorOptions, TestOptions};
use crate::commands::test;
use crate::error::{Error, Unavailable};
use crate::host::file_uses::FileUses;
use crate::host::output_file::OutputFile;

/// The first test single-steps before anything is traced, so under KVM its reference comes from
/// real hardware.
const TRACING: &[&str] = &[
    "flow::exact",
    "flow::kernel",
    "flow::compat",
    "flow::signals",
    "samples::software",
    "time::sleep",
];

/// One way to run and trace a guest.
struct Check {
    name: &'static str,
    options: [&'static str; 2],
    tests: &'static [&'static str],
    /// Whether a hand-over to the software CPU is expected.
    hands_over: bool,
    missing: fn(&HostSupport) -> Option<&Unavailable>,
}

const CHECKS: [Check; 4] = [
    Check {
        name: "software CPU",
        options: ["--accel=soft", "--trace-source=emulated"],
        tests: TRACING,
        hands_over: false,
        missing: |support| support.soft.as_ref(),
    },
    Check {
        name: "KVM",
        options: ["--accel=kvm", "--trace-source=emulated"],
        tests: suite::UNTRACED_TESTS,
        hands_over: false,
        missing: |support| support.kvm.as_ref(),
    },
    Check {
        name: "hand-over",
        options: ["--accel=kvm", "--trace-source=emulated"],
        tests: TRACING,
        hands_over: true,
        missing: |support| support.kvm.as_ref().or(support.soft.as_ref()),
    },
    Check {
        name: "host PT",
        options: ["--accel=kvm", "--trace-source=host"],
        // No test with AUX samples or CYC packets, which would need the software CPU.
        tests: &[
            "flow::exact",
            "flow::kernel",
            "flow::compat",
            "flow::signals",
            "time::switch_records",
        ],
        hands_over: false,
        missing: |support| support.kvm.as_ref().or(support.host_pt.as_ref()),
    },
];

pub fn run(options: &DoctorOptions, support: &HostSupport) -> Result<u8, Error> {
    let mut uses = FileUses::default();
    options.kernel.iter().for_each(|kernel| uses.input("--kernel", kernel.as_ref()));
    uses.output("--output", &options.output);
    uses.standard_outputs();
    uses.check()?;
    let file = OutputFile::open("write the report to", &options.output)?;
    let progress = |text: &str| if options.json { Ok(()) } else { print(text) };

    progress(&(support.to_text() + "\n"))?;
    let mut results = Vec::new();
    for check in &CHECKS {
        let result = match (check.missing)(support) {
            Some(missing) => {
                json!({"name": check.name, "status": "skipped", "reason": missing.reason})
            }
            None => check.run(options)?,
        };
        let [status, reason] = ["status", "reason"].map(|it| result[it].as_str().unwrap_or(""));
        let line = format!("{:14}{status:9}{}", check.name, text::printable(reason.as_bytes()));
        progress(&format!("{}\n", line.trim_end()))?;
        results.push(result);
    }
    let count = |status: &str| results.iter().filter(|it| it["status"] == status).count();
    let success = count("failed") == 0 && count("passed") > 0;
    let mut report = support.to_json();
    // Its paths may name the user.
    report["qemu"] = json!({"works": support.qemu.is_ok()});
    report["version"] = env!("CARGO_PKG_VERSION").into();
    report["success"] = success.into();
    report["checks"] = results.into();
    report["host"] = host_info::describe();
    let report = format!("{report:#}\n");
    file.replace(report.as_bytes())?;
    let name = text::printable(options.output.as_os_str().as_encoded_bytes());
    print(&if options.json { report } else { format!("\nAttach {name} to a bug report.\n") })?;
    Ok((!success).into())
}

impl Check {
    fn run(&self, doctor: &DoctorOptions) -> Result<Value, Error> {
        let scratch = tempfile::tempdir().map_err(Error::host("make a temporary directory"))?;
        let mut config =
            test::config(&TestOptions::from_words(self.options.iter().chain(self.tests)))?;
        config.kernel.clone_from(&doctor.kernel);
        config.artifacts = scratch.path().into();
        config.replay_logs = false;
        let stats = config.stats.insert(scratch.path().join("stats")).clone();
        let began = Instant::now();
        let (tests, boot_error) = match test::collect(config) {
            Ok(tests) => (tests, None),
            Err(error @ Error::Suite(suite_runner::Error::Guest(_))) => {
                (Vec::new(), Some(with_causes(&error)))
            }
            Err(error) => return Err(error),
        };
        let stats: Value =
            serde_json::from_slice(&fs::read(stats).unwrap_or_default()).unwrap_or_default();
        let failed = tests.iter().find(|it| it.status != Status::Passed);
        let failed =
            failed.map(|it| format!("{}: {}", it.name, it.reason.as_deref().unwrap_or("")));
        let reason = boot_error.or(failed).or_else(|| match stats["handovers"].as_u64() {
            Some(count) if (count > 0) == self.hands_over => None,
            Some(0) => Some("the guest never left KVM".into()),
            Some(_) => Some("the guest was moved to the software CPU".into()),
            None => Some("the guest left no statistics".into()),
        });
        Ok(json!({
            "name": self.name,
            "status": if reason.is_some() { "failed" } else { "passed" },
            "reason": reason,
            "seconds": began.elapsed().as_secs_f64(),
            "guest_kernel": tests.first().map(|it| &it.release),
            "tests": tests.iter().map(inline_files).collect::<Vec<_>>(),
            "stats": stats,
        }))
    }
}

/// A test's result, with the contents of its files in place of their names.
fn inline_files(result: &TestResult) -> Value {
    let read = |path: &Option<String>| fs::read(Path::new(path.as_ref()?)).ok();
    let mut value = json!(result);
    value["console"] =
        read(&result.console).map(|it| String::from_utf8_lossy(&it).into_owned()).into();
    value["perf_data"] = read(&result.perf_data).map(|it| BASE64_STANDARD.encode(it)).into();
    value
}

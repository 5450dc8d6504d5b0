//! Runs perf on `guest-tests/itrace/workload.c`, and reads the branches that it decodes.

use crate::common::Vm;
use crate::tracing::decode::assert_clean;
use crate::tracing::{BRANCH_FIELDS, Branch, RECORD, build_workload, script};

pub struct Guest(pub Vm);

impl Guest {
    pub fn new(kernel: &str) -> Self {
        Self::on(Vm::shared(kernel))
    }

    pub fn on(vm: Vm) -> Self {
        build_workload(&vm);
        Self(vm.time_limit(300))
    }

    /// Runs the scripts in one guest, and gives the output of each. The kernel must log no warning.
    /// They may use [`RECORD`].
    pub fn run<const N: usize>(&self, scripts: [&str; N]) -> [String; N] {
        let parts: String = scripts
            .iter()
            .enumerate()
            .map(|(n, script)| format!("{{ {script}\n}} >{n}.out\n"))
            .collect();
        assert_clean(&self.0.shell(&format!("{RECORD}{parts}dmesg")).success());
        std::array::from_fn(|n| self.0.read(&format!("{n}.out")))
    }

    /// `perf script`, on the host.
    pub fn script(&self, file: &str, arguments: &str) -> String {
        script(&self.0, file, arguments)
    }

    /// Every branch, and every error.
    pub fn branches(&self, file: &str) -> String {
        self.script(file, &format!("--itrace=be {BRANCH_FIELDS}"))
    }

    /// Every call, and every error.
    pub fn calls(&self, file: &str) -> String {
        self.script(file, &format!("--itrace=ce {BRANCH_FIELDS}"))
    }
}

/// Each branch as `kind from>to`, by symbol. Interrupts, which come when they will, are left out.
pub fn outline(decoded: &str) -> Vec<String> {
    let mut branches = Branch::all(decoded).into_iter();
    let mut lines = Vec::new();
    while let Some(Branch { kind, from, to, .. }) = branches.next() {
        if kind == "tr end async" || kind == "hw int" {
            branches.next();
        } else {
            lines.push(format!("{kind} {}>{}", from.symbol, to.symbol));
        }
    }
    lines
}

pub fn calls_of_middle(decoded: &str) -> usize {
    Branch::all(decoded).iter().filter(|branch| branch.calls("middle")).count()
}

/// What perf prints without the samples of other events than the trace.
pub fn without_samples(decoded: &str) -> String {
    decoded.split_inclusive('\n').filter(|line| line.contains("=>")).collect()
}

//! Runs perf on `guest-tests/itrace/workload.c`, and reads the branches that it decodes.

use crate::common::Vm;
use crate::tracing::decode::assert_clean;
use crate::tracing::{Branch, build_workload};

/// What scripts may use. `record` and `script` are perf's, on a file in the guest's own memory.
const PRELUDE: &str = r#"
record() { rm -rf /tmp/data; perf record -o /tmp/data "$@"; }
script() { perf script -i /tmp/data "$@"; }
branches() { script --ns --itrace=be -F tid,time,flags,ip,sym,addr "$@"; }
"#;

pub struct Guest(pub Vm);

impl Guest {
    pub fn new(kernel: &str) -> Self {
        Self::on(Vm::new().kernel(kernel))
    }

    pub fn on(vm: Vm) -> Self {
        build_workload(&vm);
        Self(vm.time_limit(300))
    }

    /// Runs the scripts in one boot, and gives the output of each. The kernel must not complain.
    pub fn run<const N: usize>(&self, scripts: [&str; N]) -> [String; N] {
        let parts: String = scripts
            .iter()
            .enumerate()
            .map(|(n, script)| format!("{{ {script}\n}} >{n}.out\n"))
            .collect();
        assert_clean(&self.0.shell(&format!("{PRELUDE}{parts}dmesg")).success());
        std::array::from_fn(|n| self.0.read(&format!("{n}.out")))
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

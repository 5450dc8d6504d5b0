//! The host records, samples and reports on guests that know nothing of it.

mod attribution;
mod flight;
mod growth;
mod kernels;
mod recording;
mod replacing;
mod reports;
mod sampling;

use serde_json::Value;

use crate::common::Vm;
use crate::tracing::{BRANCH_FIELDS, Branch, build_workload, ptvmm_report, report, script};

/// A guest with `workload`, these options, and `--stats`.
fn guest(kernel: &str, options: &[&str]) -> Vm {
    let vm = options.iter().fold(Vm::new().kernel(kernel).arg("--stats=stats"), Vm::arg);
    build_workload(&vm);
    vm
}

/// An error in decoding fails the test.
fn calls(vm: &Vm, file: &str) -> Vec<Branch> {
    Branch::all(&script(vm, file, &format!("--itrace=ce {BRANCH_FIELDS}")))
}

/// The account of the first vCPU with a kind of sink, which must balance.
fn account(vm: &Vm, sink: &str) -> Value {
    let stats = vm.stats();
    let account = stats["sinks"].as_array().unwrap().iter().find(|it| it["sink"] == sink).unwrap();
    let parts = ["delivered", "buffered", "overwritten", "lost"]
        .map(|it| number(&account[format!("{it}_bytes")]));
    assert_eq!(number(&account["produced_bytes"]), parts.iter().sum::<u64>());
    account.clone()
}

#[track_caller]
fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count"))
}

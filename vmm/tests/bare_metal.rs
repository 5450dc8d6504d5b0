//! The guests of `guest-tests/bare-metal/`, which check the architecture's rules from tables.

mod common;
mod tracing;

use common::Vm;
use tracing::{FREESTANDING, cc, on_host};

fn passes(guest: &str) {
    let vm = Vm::new().time_limit(30);
    let image = vm.dir().join(guest);
    let mut build = cc(&format!("bare-metal/{guest}.c"), &image);
    build.arg("bare-metal/runtime.c").args(FREESTANDING);
    on_host(build.args(["-mgeneral-regs-only", "-mno-red-zone", "-Wl,-Ttext-segment=0x200000"]));

    let report = vm.kernel(image).boot().success();
    let (passed, rest): (Vec<_>, Vec<_>) = report.lines().partition(|l| l.starts_with("ok - "));
    assert_eq!(rest.join("\n"), format!("1..{}", passed.len()), "\n{}", rest.join("\n"));
    assert!(!passed.is_empty());
}

#[test]
fn registers() {
    passes("registers");
}

#[test]
fn output() {
    passes("output");
}

#[test]
fn pmi() {
    passes("pmi");
}

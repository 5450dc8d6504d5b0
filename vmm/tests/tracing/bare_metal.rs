//! The guests of `guest-tests/bare-metal/`.

use super::{FREESTANDING, cc, on_host};
use crate::common::Vm;

/// Makes `guest` the kernel.
pub fn build(vm: Vm, guest: &str, flags: &[&str]) -> Vm {
    let image = vm.dir().join(guest);
    let mut build = cc(&format!("bare-metal/{guest}.c"), &image);
    build.arg("bare-metal/runtime.c").args(FREESTANDING).args(flags);
    on_host(build.args(["-mgeneral-regs-only", "-mno-red-zone", "-Wl,-Ttext-segment=0x200000"]));
    vm.kernel(image)
}

#[track_caller]
pub fn assert_passed(report: &str) {
    let (passed, rest): (Vec<_>, Vec<_>) = report.lines().partition(|l| l.starts_with("ok - "));
    assert_eq!(rest.join("\n"), format!("1..{}", passed.len()), "\n{}", rest.join("\n"));
    assert!(!passed.is_empty());
}

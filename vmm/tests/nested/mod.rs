//! A guest with `vmx=on` is an Intel host with KVM and PT.

mod host_source;
mod qemu;

use crate::common::Vm;
use crate::tracing::bare_metal::{assert_passed, build};

#[test]
fn the_instructions_and_the_exits_keep_the_rules() {
    assert_passed(&build(Vm::new().arg("--cpu=vmx=on"), "vmx", &[]).boot().success());
}

//! The guests of `guest-tests/bare-metal/`, which check the architecture's rules from tables.

use crate::common::Vm;
use crate::tracing::bare_metal::{assert_passed, build};

fn passes(guest: &str) {
    assert_passed(
        &build(Vm::new().arg("--cpu=ranges=4").time_limit(30), guest, &[]).boot().success(),
    );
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

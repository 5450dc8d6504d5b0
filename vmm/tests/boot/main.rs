//! The machine itself, with guests that need none of the host's files.

mod bad_input;
mod bare;
#[path = "../common/mod.rs"]
mod common;
mod linux;

use std::path::Path;
use std::process::Command;

use common::packaged;

/// Builds a static program.
fn compile(source: &Path, flags: &[&str]) -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("program");
    let mut cc = Command::new("cc");
    cc.args(["-static", "-O2", "-Wall", "-Wextra", "-Werror", "-fanalyzer"]).args(flags);
    assert!(cc.arg(source).arg("-o").arg(&program).status().unwrap().success());
    std::fs::read(program).unwrap()
}

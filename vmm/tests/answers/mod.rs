//! What `ptvmm report` and `ptvmm diff` answer from a trace.

mod coverage;
mod crashes;
mod diff;
mod exports;
mod generated_code;
mod lines;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::common::Vm;
use crate::tracing::{cc, on_host, ptvmm_report};

fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("guest-tests/report").join(name)
}

/// Builds a program of `guest-tests/report/` with debug information.
fn build(vm: &Vm, name: &str, program: &str, options: &[&str]) {
    on_host(cc(&format!("report/{name}"), &vm.dir().join(program)).arg("-g").args(options));
}

/// The number of the line that ends in this comment.
fn line_of(name: &str, comment: &str) -> u64 {
    let endings = [format!("/* {comment} */"), format!("// {comment}")];
    let text = fs::read_to_string(source(name)).unwrap();
    1 + text.lines().position(|line| endings.iter().any(|it| line.ends_with(it))).expect(comment)
        as u64
}

#[track_caller]
fn report_with(vm: &Vm, arguments: &[&str]) -> Value {
    serde_json::from_str(&on_host(ptvmm_report(vm, arguments).arg("--json"))).unwrap()
}

#[track_caller]
fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

/// The function and the line of each frame that is in the source file `name`.
fn frames_in(frames: &Value, name: &str) -> Vec<(String, u64)> {
    let own = list(frames).iter().filter(|it| it["source"] == source(name).to_str().unwrap());
    let function = |it: &Value| it["name"].as_str().unwrap().trim_end_matches(".cold").to_owned();
    own.map(|it| (function(it), it["line"].as_u64().unwrap())).collect()
}

/// The same of functions, each with the comment on its line.
fn marked(name: &str, frames: &[(&str, &str)]) -> Vec<(String, u64)> {
    frames.iter().map(|&(function, comment)| (function.into(), line_of(name, comment))).collect()
}

//! Compares what the decoders read in a trace with what the host's CPU runs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock};

use super::{FREESTANDING, RECORD, Recording, cc, on_host, script};
use crate::common::{Vm, tools};

pub const PROGRAMS: [&str; 8] = [
    "call_next",
    "jump_table",
    "longjmp",
    "page_fault",
    "recursion",
    "retpoline",
    "signal",
    "system_call",
];

pub fn build_libipt_judge(vm: &Vm) -> PathBuf {
    build_with_libipt("libipt", vm.dir())
}

/// Builds one of `guest-tests/judges/` in `directory`.
pub fn build_with_libipt(name: &str, directory: &Path) -> PathBuf {
    let libipt = tools(&["libipt-dev", "libipt2"]);
    let library = libipt.path("usr/lib/x86_64-linux-gnu/libipt.so.2");
    let judge = directory.join(name);
    let mut build = cc(&format!("judges/{name}.c"), &judge);
    build.arg("-I").arg(libipt.root().join("usr/include")).arg(&library);
    on_host(build.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(library.parent().unwrap()));
    judge
}

#[track_caller]
pub fn assert_same(decoder: &str, program: &str, decoded: &str, native: &str) {
    let [decoded, native] =
        [decoded, native].map(|list| list.lines().map(str::trim).collect::<Vec<_>>());
    let same = decoded.iter().zip(&native).take_while(|(a, b)| a == b).count();
    let around = |list: &[&str]| list[same.saturating_sub(3)..list.len().min(same + 3)].join(" ");
    assert!(
        decoded == native,
        "{decoder} differs at instruction {same} of {program}\ndecoded: {}\n native: {}",
        around(&decoded),
        around(&native),
    );
}

/// Builds the programs in the guest's directory, those named `…_32` as 32-bit code. Gives the
/// instructions of each, as run natively.
pub fn build_and_step(vm: &Vm, programs: &[&str]) -> Vec<String> {
    build_and_step_with(vm, programs, &[])
}

fn build_and_step_with(vm: &Vm, programs: &[&str], options: &[&'static str]) -> Vec<String> {
    let build_and_step = |program: &&str| {
        let path = vm.dir().join(program);
        // The options are about INT, which only 32-bit programs use. Without them, more tests share a run.
        let (source, flags, options) = match program.strip_suffix("_32") {
            Some(source) => (source, &["-m32", "-I/usr/include/x86_64-linux-gnu"][..], options),
            None => (*program, &[][..], &[][..]),
        };
        on_host(cc(&format!("exact/{source}.c"), &path).args(FREESTANDING).args(flags));
        let native = step(&path, options);
        assert!(native.lines().count() > 1000, "{program} hardly ran");
        native
    };
    programs.iter().map(build_and_step).collect()
}

/// Stepping takes seconds, so tests that have built the same bytes share its outcome.
fn step(program: &Path, options: &[&'static str]) -> String {
    type Run = (Vec<u8>, Vec<&'static str>);
    static STEPPED: Mutex<BTreeMap<Run, Arc<OnceLock<String>>>> = Mutex::new(BTreeMap::new());

    let run = (fs::read(program).unwrap(), options.to_vec());
    let outcome = STEPPED.lock().unwrap().entry(run).or_default().clone();
    let native = outcome.get_or_init(|| {
        let single_step = program.with_file_name("single_step");
        on_host(&mut cc("judges/single_step.c", &single_step));
        on_host(Command::new(single_step).arg(program).args(options))
    });
    native.clone()
}

/// Records each program in the guest with `options`, and has both decoders read its trace.
/// The guest ends with the command `then`.
pub fn assert_exact(vm: &Vm, options: &str, programs: &[&str], then: &str) -> Vec<Recording> {
    let libipt = build_libipt_judge(vm);
    // Hardware reports INT n as it does an interrupt, so decoders leave it out. libipt's own tests say so.
    let native = build_and_step_with(vm, programs, &["without-int"]);
    // libipt reads the stream of one CPU, so the program must stay on one: the last.
    vm.shell(&format!(
        "{RECORD} taskset -pc $(($(nproc) - 1)) $$
        for program in {}; do record $program.data --no-buildid {options} -- ./$program; done
        {then}",
        programs.join(" ")
    ))
    .success();

    let judge = |(program, native): (&&str, String)| {
        let decoded = script(vm, &format!("{program}.data"), "--itrace=i1ie -F ip");
        assert_same("perf", program, &decoded, &native);

        let path = vm.dir().join(program);
        let recording = Recording::read(&path.with_extension("data"));
        let raw = vm.write("raw", &recording.trace);
        let decoded = on_host(Command::new(&libipt).arg(&path).arg(raw));
        assert_same("libipt", program, &decoded, &native);
        recording
    };
    programs.iter().zip(native).map(judge).collect()
}

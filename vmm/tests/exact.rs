//! The trace holds exactly the instructions that the host's CPU runs for the same program.

mod common;
mod tracing;

use std::path::PathBuf;
use std::process::Command;

use common::Vm;
use tracing::{FREESTANDING, Recording, cc, on_host};

const PROGRAMS: [&str; 8] = [
    "call_next",
    "jump_table",
    "longjmp",
    "page_fault",
    "recursion",
    "retpoline",
    "signal",
    "system_call",
];

fn build_libipt_judge(vm: &Vm) -> PathBuf {
    let cache = images::Cache::for_user().unwrap();
    let libipt = cache.packages(&["libipt-dev", "libipt2"]).unwrap();
    let library = libipt.path("usr/lib/x86_64-linux-gnu/libipt.so.2");
    let judge = vm.dir().join("libipt");
    let mut build = cc("judges/libipt.c", &judge);
    build.arg("-I").arg(libipt.root().join("usr/include")).arg(&library);
    on_host(build.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(library.parent().unwrap()));
    judge
}

#[track_caller]
fn assert_same(decoder: &str, program: &str, decoded: &str, native: &str) {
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

/// Builds the programs in the guest's directory. Gives the instructions of each, as run natively.
fn build_and_step(vm: &Vm, programs: &[&str]) -> Vec<String> {
    let single_step = vm.dir().join("single_step");
    on_host(&mut cc("judges/single_step.c", &single_step));
    let step = |program| {
        let path = vm.dir().join(program);
        on_host(cc(&format!("exact/{program}.c"), &path).args(FREESTANDING));
        let native = on_host(Command::new(&single_step).arg(&path));
        assert!(native.lines().count() > 1000, "{program} hardly ran");
        native
    };
    programs.iter().map(step).collect()
}

/// Records each program in the guest with `options`, and has both decoders read its trace.
fn assert_exact(kernel: &str, options: &str, programs: &[&str]) -> Vec<Recording> {
    let vm = Vm::new().kernel(kernel).time_limit(180);
    let libipt = build_libipt_judge(&vm);
    let native = build_and_step(&vm, programs);
    vm.shell(&format!(
        "for program in {}; do
            perf record --no-buildid {options} -o /tmp/$program.data -- ./$program
            mv /tmp/$program.data .
            perf script -i $program.data --itrace=i1ie -F ip >$program.decoded
        done",
        programs.join(" ")
    ))
    .success();

    let judge = |(program, native): (&&str, String)| {
        assert_same("perf", program, &vm.read(&format!("{program}.decoded")), &native);

        let path = vm.dir().join(program);
        let recording = Recording::read(&path.with_extension("data"));
        let raw = vm.write("raw", &recording.trace);
        let decoded = on_host(Command::new(&libipt).arg(&path).arg(raw));
        assert_same("libipt", program, &decoded, &native);
        recording
    };
    programs.iter().zip(native).map(judge).collect()
}

#[test]
fn with_the_default_settings() {
    assert_exact("6.1", "-e intel_pt//u", &PROGRAMS);
}

#[test]
fn on_6_12() {
    assert_exact("6.12", "-e intel_pt//u", &PROGRAMS);
}

#[test]
fn without_return_compression_or_time() {
    let options = "--per-thread -e intel_pt/noretcomp,tsc=0,mtc=0/u";
    assert_exact("6.1", options, &["recursion", "retpoline", "page_fault"]);
}

#[test]
fn through_a_buffer_a_tenth_of_the_trace() {
    // perf shares the one vCPU with the program, and must get it whenever there is trace to save.
    let recordings = assert_exact("6.1", "--realtime=1 -m,32K -e intel_pt//u", &["dense"]);
    assert!(recordings[0].trace.len() >= 10 * (32 << 10), "{}", recordings[0].trace.len());
}

#[test]
fn between_stretches_of_traced_kernel() {
    let vm = Vm::new().time_limit(180);
    let native = build_and_step(&vm, &["signal"]).remove(0);
    let script = "perf record --kcore -e intel_pt// -o /tmp/data -- ./signal
        perf script -i /tmp/data --itrace=i1ie -F ip";
    let decoded = vm.shell(script).success();
    let (kernel, user): (Vec<_>, Vec<_>) =
        decoded.lines().partition(|line| line.trim_start().starts_with("ffff"));
    assert!(kernel.len() > user.len());
    assert_same("perf", "signal", &user.join("\n"), &native);
}

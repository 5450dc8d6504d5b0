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

/// Records each program in the guest with `options`, and has both decoders read its trace.
fn assert_exact(kernel: &str, options: &str, programs: &[&str]) -> Vec<Recording> {
    let vm = Vm::new().kernel(kernel).time_limit(180);
    let (libipt, single_step) = (build_libipt_judge(&vm), vm.dir().join("single_step"));
    on_host(&mut cc("judges/single_step.c", &single_step));
    for program in programs {
        on_host(cc(&format!("exact/{program}.c"), &vm.dir().join(program)).args(FREESTANDING));
    }

    vm.shell(&format!(
        "for program in {}; do
            perf record --no-buildid {options} -o /tmp/$program.data -- ./$program
            mv /tmp/$program.data .
            perf script -i $program.data --itrace=i1ie -F ip >$program.decoded
        done",
        programs.join(" ")
    ))
    .success();

    let judge = |&program: &&str| {
        let path = vm.dir().join(program);
        let native = on_host(Command::new(&single_step).arg(&path));
        assert!(native.lines().count() > 1000, "{program} hardly ran");
        assert_same("perf", program, &vm.read(&format!("{program}.decoded")), &native);

        let recording = Recording::read(&path.with_extension("data"));
        let raw = vm.write("raw", &recording.trace);
        assert_same(
            "libipt",
            program,
            &on_host(Command::new(&libipt).arg(&path).arg(raw)),
            &native,
        );
        recording
    };
    programs.iter().map(judge).collect()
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

//! `ptvmm report`.

mod code;
mod files;
mod packets;
mod stacks;

use std::fs::{self, File};
use std::path::Path;

use serde_json::Value;

use super::{guest, number, ptvmm_report, report, script};
use crate::common::{Output, Vm};
use crate::tracing::exactness::{assert_same, build_and_step};
use crate::tracing::{RECORD, Recording, build_workload, cc, on_host};

/// Builds a program of `guest-tests/report/` into the guest's directory.
fn build(vm: &Vm, source: &str, name: &str, options: &[&str]) {
    on_host(cc(&format!("report/{source}.c"), &vm.dir().join(name)).args(options));
}

fn run_report(vm: &Vm, arguments: &[&str]) -> Output {
    ptvmm_report(vm, arguments).output().unwrap().into()
}

/// How many instructions a report has in the functions whose names `fit`.
fn instructions_in(report: &Value, fits: impl Fn(&str) -> bool) -> u64 {
    let functions = report["functions"].as_array().unwrap().iter();
    functions
        .filter(|it| fits(it["name"].as_str().unwrap()))
        .map(|it| number(&it["instructions"]))
        .sum()
}

#[test]
fn a_guests_own_files_are_decoded_in_either_format() {
    let vm = Vm::shared("7.3").arg("--cpus=2");
    build_workload(&vm);
    let native = build_and_step(&vm, &["signal"]).remove(0);
    vm.shell(&format!(
        "{RECORD} record thread --per-thread -e intel_pt/tsc=0/u ./signal
        perf record -o - -e intel_pt//u ./signal >piped
        record family --kcore -m,32M -e intel_pt// ./workload family 50
        record lossy -m,8K -e intel_pt//u taskset 1 chrt --fifo 1 ./workload calls 90000",
    ))
    .success();
    let listing = |file| on_host(&mut ptvmm_report(&vm, &[file, "--instructions"]));
    assert_same("ptvmm", "signal", &listing("thread"), &native);
    let mut from_stdin = ptvmm_report(&vm, &["-", "--instructions"]);
    assert_same(
        "ptvmm",
        "signal",
        &on_host(from_stdin.stdin(File::open(vm.dir().join("piped")).unwrap())),
        &native,
    );

    let family = report(&vm, "family");
    assert_eq!(family["decode_errors"], 0, "{family}");
    assert_eq!(
        family["instructions"],
        script(&vm, "family", "--itrace=i1ie -F ip").lines().count()
    );

    let truncations = Recording::read(&vm.dir().join("lossy")).truncations;
    assert!(
        truncations > 0 && report(&vm, "lossy")["loss"]["guest_buffer_full"]["gaps"] == truncations
    );
}

#[test_with::path(../shared/traces)]
#[test]
fn real_hardwares_packets_are_counted_without_their_code() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/traces/quipper");
    let expected = fs::read(folder.join("expected.json")).unwrap();
    let (vm, expected) =
        (Vm::new(), serde_json::from_slice::<Value>(&expected).unwrap()["files"].take());
    let [first, second, both] = ["cpu0.pt", "cpu3.pt", "perf.data.intel_pt-4.14"]
        .map(|name| report(&vm, folder.join(name).to_str().unwrap()));
    assert_eq!(
        [&first["packets"], &second["packets"]],
        [&expected["cpu0.pt"]["packets"], &expected["cpu3.pt"]["packets"]]
    );
    assert_eq!(
        number(&both["packets"]["tnt.8"]),
        number(&first["packets"]["tnt.8"]) + number(&second["packets"]["tnt.8"])
    );
    assert!(
        first["instructions"] == 0
            && first["undecodable"][0]["reason"] == "the code is not at hand"
    );
}

#[test]
fn pictures_show_the_calls_and_keep_the_guests_names_as_text() {
    let vm = guest("6.12", &["--record=made"]);
    vm.shell(r#"cp workload '<a>&"b;c'; './<a>&"b;c' calls 2000"#).success();
    fs::rename(vm.dir().join("made"), vm.dir().join("moved")).unwrap();
    let text = on_host(&mut ptvmm_report(
        &vm,
        &["moved", "--flamegraph=graph", "--perfetto=timeline.json"],
    ));
    assert!(
        text.contains("undecodable   none") && text.contains("% ") && text.contains(" leaf ("),
        "{text}"
    );
    let one_thread = on_host(&mut ptvmm_report(&vm, &["moved", "--threads=1"]));
    assert_eq!(text, one_thread);

    let graph = vm.read("graph");
    assert!(
        graph.contains("<title>leaf (")
            && graph.contains("&lt;a&gt;&amp;")
            && !graph.contains("<a>&")
    );
    let timeline: Value = serde_json::from_str(&vm.read("timeline.json")).unwrap();
    let spans = |name: &'static str| {
        let calls =
            timeline["traceEvents"].as_array().unwrap().iter().filter(move |it| it["name"] == name);
        calls.map(|it| [&it["ts"], &it["dur"]].map(|it| it.as_f64().unwrap())).collect::<Vec<_>>()
    };
    let (outer, middle) = (spans("outer"), spans("middle"));
    assert_eq!((outer.len(), middle.len(), spans("leaf").len()), (2, 4000, 8000));
    assert!(outer[0][0] <= middle[0][0] && middle[1999][0] <= outer[0][0] + outer[0][1] + 0.001);
}

#[test]
fn damaged_input_gives_an_error_or_says_that_the_report_is_partial() {
    // A static program has no libraries whose symbols each report would read.
    let vm = Vm::new().arg("--record=trace,user,range=0x400000-0x40ffff");
    build_and_step(&vm, &["recursion", "signal"]);
    vm.shell("./recursion; ./signal").success();
    let whole = fs::read(vm.dir().join("trace/data")).unwrap();
    let run = |bytes: &[u8]| {
        vm.write("trace/data", bytes);
        Output::from(ptvmm_report(&vm, &["trace", "--perfetto=timeline.json"]).output().unwrap())
    };
    let mut rng = fastrand::Rng::with_seed(1);
    for len in
        [0, 7, 8, 50, 200].into_iter().chain((0..20).map(|_| rng.usize(300..whole.len() - 400)))
    {
        let output = run(&whole[..len]);
        let is_refused = output.status == 125 && output.stderr.starts_with("ptvmm: \"trace\" ");
        assert!(
            is_refused || output.status == 0 && output.stdout.starts_with("This report is partial"),
            "{output:?}"
        );
    }
    for round in 0..150 {
        let mut bytes = whole.clone();
        // The first bytes say how to read the rest.
        let reach = if round % 2 == 0 { 700 } else { bytes.len() };
        (0..rng.usize(1..12))
            .for_each(|_| bytes[rng.usize(8..reach)] = [0, 0xFF, rng.u8(..)][rng.usize(..3)]);
        let output = run(&bytes);
        assert!(
            output.status == 0 || output.status == 125 && !output.stderr.contains("panicked"),
            "{round}: {output:?}"
        );
    }
    let absent = Output::from(ptvmm_report(&vm, &["absent"]).output().unwrap());
    assert!(absent.expect_status(125).stderr.contains("No such file"));
}

//! The files for other tools. Those tools are the judges.

use std::fs;
use std::io::Read;
use std::process::Command;

use images::Packages;

use super::{list, report_with};
use crate::common::{Output, Vm, tools};
use crate::tracing::{RECORD, build_workload, on_host, ptvmm_report};

const OUTPUTS: [&str; 6] = [
    "data",
    "--pprof=pprof",
    "--perfetto=calls",
    "--bolt=bolt",
    "--llvm-profile=llvm",
    "--folded=folded",
];

fn recorded_workload() -> Vm {
    let vm = Vm::shared("6.12");
    build_workload(&vm);
    vm.shell(&format!("{RECORD} record data -e intel_pt//u ./workload calls 5000")).success();
    vm
}

fn shell(vm: &Vm, tools: &Packages, bin: &str, script: &str) -> String {
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("PATH=$0/{bin}:$PATH; {script}")]).arg(tools.root());
    on_host(
        shell
            .env("LD_LIBRARY_PATH", tools.library_path())
            .env("HOME", vm.dir())
            .current_dir(vm.dir()),
    )
}

/// protoc prints any message by the numbers of its fields.
#[test]
fn every_export_has_the_calls_that_were_made() {
    let (vm, protoc) = (recorded_workload(), tools(&["protobuf-compiler"]));
    let report = report_with(&vm, &OUTPUTS);
    assert!(
        vm.read("folded")
            .lines()
            .any(|it| it.starts_with("workload;_start;") && it.contains(";outer;middle;leaf "))
    );

    let pprof = shell(&vm, &protoc, "usr/bin", "gzip -d <pprof | protoc --decode_raw");
    let samples = pprof
        .split("\n2 {\n")
        .skip(1)
        .map(|it| it.split_once("\n  2: ").unwrap().1.lines().next().unwrap());
    assert_eq!(report["instructions"], samples.map(|it| it.parse::<u64>().unwrap()).sum::<u64>());
    assert!(pprof.contains("\n6: \"middle\"\n"));

    // Each packet of the file holds others, which follow the header of zlib.
    let (file, mut packets) = (fs::read(vm.dir().join("calls")).unwrap(), Vec::new());
    let mut rest = &file[..];
    while let Some(start) =
        rest.iter().take(16).zip(&rest[rest.len().min(1)..]).position(|it| it == (&0x78, &0x01))
    {
        let mut decoder = flate2::bufread::ZlibDecoder::new(&rest[start..]);
        decoder.read_to_end(&mut packets).unwrap();
        rest = decoder.into_inner();
    }
    vm.write("packets", packets);
    let calls = shell(&vm, &protoc, "usr/bin", "protoc --decode_raw <packets");
    let id = calls.split_once("\n      2: \"middle\"").unwrap().0.rsplit_once(' ').unwrap().1;
    assert_eq!(calls.matches(&format!("9: 1\n    10: {id}\n")).count(), 10_000);
    assert_eq!(calls.matches(" 9: 1\n").count(), calls.matches(" 9: 2\n").count());

    assert!(report["profiled"].as_str().unwrap().ends_with("/workload"));
    let symbols = on_host(Command::new("nm").arg(vm.dir().join("workload")));
    let middle =
        u64::from_str_radix(&symbols.lines().find(|it| it.ends_with(" middle")).unwrap()[..16], 16)
            .unwrap();
    let bolt = vm.read("bolt");
    let into_middle =
        bolt.lines().filter_map(|it| it.strip_prefix("B ")?.split_once(&format!(" {middle:x} ")));
    assert_eq!(
        into_middle.map(|it| it.1.split(' ').next().unwrap().parse::<u64>().unwrap()).sum::<u64>(),
        10_000
    );
    let (llvm, target) = (vm.read("llvm"), format!("->{:x}:", middle - 0x1000));
    let counts = llvm.lines().filter_map(|it| it.split_once(&target)?.1.parse::<u64>().ok());
    assert_eq!(counts.sum::<u64>(), 10_000);
    let refusal = Output::from(
        ptvmm_report(&vm, &["data", "--bolt=bolt", "--binary=absent"]).output().unwrap(),
    );
    assert!(
        refusal.expect_status(125).stderr.contains("give --binary one that did")
            && vm.read("bolt") == bolt
    );
}

#[test]
#[ignore = "slow: make test-all"]
fn gos_pprof_reads_the_profile() {
    let (vm, go) = (recorded_workload(), tools(&["golang-1.19-go"]));
    let report = report_with(&vm, &OUTPUTS);
    let top =
        shell(&vm, &go, "usr/lib/go-1.19/pkg/tool/linux_amd64", "pprof -top -nodefraction=0 pprof");
    assert!(top.contains(&format!("of {} total", report["instructions"])), "{top}");
    let leaf = list(&report["functions"]).iter().find(|it| it["name"] == "leaf").unwrap();
    let line = top.lines().find(|it| it.ends_with(" leaf")).unwrap();
    assert_eq!(line.split_whitespace().next().unwrap(), leaf["instructions"].to_string());
}

#[test]
#[ignore = "slow: make test-all"]
fn bolt_and_clang_rebuild_a_real_program_with_its_profile() {
    const RUN: &str = "60 8 12";
    let (vm, llvm) = (Vm::shared("6.12"), tools(&["bolt-19", "clang-19", "llvm-19"]));
    let shell = |script: &str| shell(&vm, &llvm, "usr/lib/llvm-19/bin", script);
    fs::copy(
        tools(&["zlib1g-dev"]).path("usr/share/doc/zlib1g-dev/examples/enough.c"),
        vm.dir().join("enough.c"),
    )
    .unwrap();
    let expected = shell(&format!(
        "clang -O2 -g -fdebug-info-for-profiling -Wl,-q enough.c -o enough; ./enough {RUN}"
    ));
    vm.shell(&format!("{RECORD} record data -m,64M -e intel_pt//u ./enough {RUN}")).success();
    report_with(&vm, &OUTPUTS);

    let converted = shell("perf2bolt --pa -p bolt -o fdata enough 2>&1");
    assert!(
        converted.contains("traces mismatching disassembled function contents: 0 "),
        "{converted}"
    );
    let optimized = shell(
        "llvm-bolt enough -o bolted -data=fdata -reorder-blocks=ext-tsp -split-functions -dyno-stats",
    );
    assert!(optimized.contains("taken branches (-") && !optimized.contains("stale"), "{optimized}");
    assert_eq!(shell(&format!("./bolted {RUN}")), expected);

    let profile = shell(
        "llvm-profgen --binary=enough --unsymbolized-profile=llvm --format=text --output=prof; cat prof",
    );
    assert!(profile.starts_with("examine:"), "{profile}");
    let remarks = shell(
        "clang -O2 -g -fprofile-sample-use=prof -Rpass-analysis=sample-profile enough.c -o rebuilt 2>&1",
    );
    assert!(remarks.contains("samples from profile"), "{remarks}");
    assert_eq!(shell(&format!("./rebuilt {RUN}")), expected);
}

//! A recording of a JIT grows with the bytes that change, and no further than it is told.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{number, ptvmm_report, report, script};
use crate::common::Vm;
use crate::tracing::{cc, on_host};

fn jit(options: &[&str]) -> Vm {
    let vm = options.iter().fold(Vm::new(), Vm::arg);
    on_host(&mut cc("record/jit.c", &vm.dir().join("jit")));
    vm
}

/// Without the holes in the kernel's core file.
fn size(path: &Path) -> u64 {
    let file = path.metadata().unwrap();
    match path.read_dir() {
        Ok(entries) => entries.map(|it| size(&it.unwrap().path())).sum(),
        Err(_) => file.len().min(512 * file.blocks()),
    }
}

fn address(text: &str) -> u64 {
    u64::from_str_radix(text.trim(), 16).expect(text)
}

/// The instructions that ran, by our decoder and by perf's.
fn listings(vm: &Vm, file: &str) -> [Vec<u64>; 2] {
    let ours = on_host(&mut ptvmm_report(vm, &[file, "--instructions"]));
    // Only at this period does perf walk each instruction by itself, so its cache is checked by the errors.
    assert_eq!(script(vm, file, "--itrace=e"), "");
    [ours, script(vm, file, "--itrace=i1ie -F ip")].map(|it| it.lines().map(address).collect())
}

/// The offsets of those in the function at `start`.
fn offsets(listing: &[u64], start: &str) -> Vec<u64> {
    let start = address(start);
    listing.iter().map(|it| it.wrapping_sub(start)).filter(|&it| it < 16).collect()
}

fn expected(versions: usize) -> Vec<u64> {
    [0, 5, 0, 1, 6].repeat(versions / 2)
}

#[test]
fn each_rewrite_costs_its_bytes_and_every_version_decodes() {
    const VERSIONS: usize = 10_000;
    let vm = jit(&["--record=trace,user"]);
    // At the start of a page, after zeros, across two pages, and never translated.
    let starts = vm
        .shell(&format!("for at in 0 2000 4093 '100 stepped'; do ./jit {VERSIONS} $at; done"))
        .success();
    assert_eq!(starts.lines().count(), 4);
    for listing in listings(&vm, "trace") {
        assert!(starts.lines().all(|start| offsets(&listing, start) == expected(VERSIONS)));
    }
    let code = size(&vm.dir().join("trace/ptvmm-code/pages"));
    assert!(code < 4 * VERSIONS as u64 * 100, "{code}");
}

#[test]
fn max_size_counts_the_code_too() {
    for (limit, level) in [(6 << 20, ""), (1 << 20, ",user")] {
        let vm = jit(&[&format!("--record=trace,max-size={limit}{level}")]);
        vm.run(&["./jit", "50000", "0"]).success();
        let (size, report) = (size(&vm.dir().join("trace")), report(&vm, "trace"));
        assert!((limit / 4 * 3..limit).contains(&size), "{size} of {limit}");
        let functions = report["functions"].as_array().unwrap();
        let has = |name| functions.iter().any(|it| it["name"] == name);
        assert!(has("main") && (has("__schedule") || level == ",user"), "{report}");
        assert!(report["decode_errors"] == 0 && report["partial"].is_null(), "{report}");
    }
}

#[test]
fn a_flight_recording_has_the_code_for_all_of_its_trace() {
    let vm = jit(&["--flight-recorder=flight,user,size=1M"]);
    let start = vm.run(&["./jit", "100000", "2000"]).success();
    let report = report(&vm, "flight");
    assert!(report["decode_errors"] == 0 && number(&report["trace_bytes"]) > 512 << 10, "{report}");
    assert!(size(&vm.dir().join("flight")) < 10 << 20);
    for offsets in listings(&vm, "flight").map(|it| offsets(&it, &start)) {
        assert!(offsets.len() > 10_000 && expected(100_000).ends_with(&offsets));
    }
}

//! Names, source lines, debug files and filters.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};

use super::coverage::Coverage;
use super::{build, line_of, list, report_with, source};
use crate::common::{Output, Vm};
use crate::tracing::{RECORD, on_host, ptvmm_report, script};

const SOURCE: &str = "shapes.cc";

fn on_files(vm: &Vm, script: &str) -> String {
    on_host(Command::new("sh").args(["-ec", script]).current_dir(vm.dir()))
}

fn build_shapes(vm: &Vm, options: &[&str]) {
    build(vm, SOURCE, "shapes", &[&["-fno-analyzer", "-lstdc++"], options].concat());
}

fn area(report: &Value) -> Option<&Value> {
    list(&report["functions"]).iter().find(|it| it["name"] == "geometry::Square::area")
}

#[test]
fn names_and_lines_are_those_of_perf_and_inlined_copies_add_up() {
    let vm = Vm::shared("7.3");
    build_shapes(&vm, &[]);
    vm.shell(&format!(
        "{RECORD} record data -e intel_pt//u --filter 'filter * @ ./shapes' ./shapes 100"
    ))
    .success();
    let report = report_with(&vm, &["data", "--lcov=lcov"]);
    assert_eq!(
        [&area(&report).unwrap()["source"], &area(&report).unwrap()["line"]],
        [&json!(source(SOURCE)), &json!(line_of(SOURCE, "area"))]
    );

    let names = list(&report["functions"]).iter().map(|it| it["name"].as_str().unwrap());
    let ours: BTreeSet<_> = names.filter(|it| it.starts_with("geometry")).collect();
    let listing = script(&vm, "data", "--itrace=i1i -F ip,sym,srcline");
    let perfs: BTreeSet<_> =
        // Some builds of perf add the parameters.
 listing.split([' ', '\n', '(']).filter(|it| it.starts_with("geometry") && *it != "geometry::Shape").collect();
    assert_eq!((ours.len(), &ours), (3, &perfs));

    let coverage = Coverage::of(&vm.read("lcov"), SOURCE);
    let lines =
        listing.split_whitespace().filter_map(|it| it.strip_prefix("shapes.cc:")?.parse().ok());
    let perfs: BTreeSet<u64> = lines.collect();
    assert!(
        perfs.len() > 5 && perfs.iter().all(|it| coverage.lines.get(it) != Some(&0)),
        "{perfs:?} {coverage:?}"
    );
    let counts =
        ["note", "first call", "area", "unused"].map(|it| coverage.lines[&line_of(SOURCE, it)]);
    assert_eq!(counts, [300, 150, 150, 0]);
    assert_eq!(coverage.functions["_ZN8geometry6unusedEv"], 0);
}

#[test]
fn debug_files_are_found_wherever_they_are_and_bad_ones_cost_only_the_lines() {
    let vm = Vm::shared("7.3");
    build_shapes(&vm, &["-Wl,--build-id"]);
    on_files(&vm, "mkdir kept symfs; objcopy --only-keep-debug --compress-debug-sections shapes kept/own
        cp kept/own kept/linked; strip shapes; cd kept; objcopy --add-gnu-debuglink=linked ../shapes");
    vm.shell(&format!(
        "{RECORD} record data -N -e intel_pt//u --filter 'filter * @ ./shapes' ./shapes 100"
    ))
    .success();
    let line = json!(line_of(SOURCE, "area"));
    let report = || report_with(&vm, &["data", "--symfs=symfs", "--lcov=lcov"]);
    let stripped = report();
    assert!(
        area(&stripped).is_none()
            && stripped["no_lines"][0]["reason"].as_str().unwrap().contains("--symfs")
    );

    let by_id =
        "symfs/.build-id/$(readelf -n shapes | sed -n 's,.*Build ID: \\(..\\),\\1/,p').debug";
    for place in
        ["linked", ".debug/linked", "symfs/shapes", "symfs/shapes.debug", "symfs$PWD/shapes", by_id]
    {
        on_files(&vm, &format!("install -D kept/own {place}"));
        assert_eq!(area(&report()).expect(place)["line"], line, "{place}");
        on_files(&vm, &format!("rm {place}"));
    }

    build(&vm, SOURCE, "linked", &["-fno-analyzer", "-lstdc++", "-O1"]);
    assert!(area(&report()).is_none(), "another build");
    for section in ["info", "abbrev", "line"] {
        on_files(
            &vm,
            &format!(
                "objcopy --decompress-debug-sections kept/own linked; yes | head -c 999 >junk
            objcopy --update-section .debug_{section}=junk linked"
            ),
        );
        let damaged = report();
        assert!(
            damaged["no_lines"][0]["reason"].as_str().unwrap().contains("damaged"),
            "{section}: {damaged}"
        );
        assert!(area(&damaged).is_some() && damaged["instructions"] == stripped["instructions"]);
    }
    let refusal = Output::from(ptvmm_report(&vm, &["data", "--symfs=absent"]).output().unwrap());
    assert!(refusal.expect_status(125).stderr.contains("no directory"));
}

#[test]
fn filters_select_what_perfs_do_in_every_output() {
    const LONG: &str = "shapes-with-a-long-name";
    let vm = Vm::new().arg("--record=trace,user");
    build_shapes(&vm, &["-static"]);
    let script_text = format!(
        "cp shapes {LONG}; ./shapes 100 & echo $!; wait; ./shapes 200; sleep 0.01; ./{LONG} 400"
    );
    let pid = vm.shell(&script_text).success();
    let count = |filter: &[&str]| {
        let outputs = ["trace", "--folded=folded", "--lcov=lcov", "--perfetto=calls.json"];
        let report = report_with(&vm, &[&outputs, filter].concat());
        let folded = vm.read("folded");
        let sum: u64 =
            folded.lines().map(|it| it.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum();
        let listed =
            on_host(ptvmm_report(&vm, &["trace", "--instructions"]).args(filter)).lines().count();
        assert_eq!(
            [report["instructions"].as_u64().unwrap(), listed as u64],
            [sum; 2],
            "{filter:?}"
        );
        let calls = vm.read("calls.json").matches("geometry::Square::area").count() as u64;
        assert_eq!(Coverage::of(&vm.read("lcov"), SOURCE).lines[&line_of(SOURCE, "area")], calls);
        (report, calls)
    };
    let perf = |options: &str| {
        script(&vm, "trace", &format!("--itrace=i1i -F ip {options}")).lines().count()
    };

    let (by_pid, calls) = count(&["--pid", pid.trim(), "--comm=shapes"]);
    assert_eq!(
        (&by_pid["instructions"], calls),
        (&json!(perf(&format!("--pid {} --comms shapes", pid.trim()))), 150)
    );
    assert_eq!(count(&["--comm", "shapes, absent"]).1, 450);
    let (long, calls) = count(&["--comm", LONG]);
    assert_eq!((&long["tasks"][0]["comm"], calls), (&json!(LONG[..15]), 600));

    let sleep = script(&vm, "trace", "--itrace=i1i -F time --ns --comms sleep");
    let time = sleep.lines().next().unwrap().trim().trim_end_matches(':');
    assert_eq!(
        [format!(",{time}"), format!("{time},")].map(|it| count(&["--time", &it]).1),
        [450, 600]
    );

    let [default, whole] =
        [&["trace"][..], &["trace", "--with-init"]].map(|it| report_with(&vm, it));
    let init = perf("--comms ptvmm-init");
    assert!(
        init > 0 && default["filtered_instructions"] == init && whole["filtered_instructions"] == 0
    );
    assert!(!default.to_string().contains(r#""file":"init""#) && whole["instructions"] == perf(""));
}

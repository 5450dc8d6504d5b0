//! A report on a guest's own perf.data finds the code that perf finds, and names what it lacks.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::{build, instructions_in, number, on_host, ptvmm_report, report, run_report, script};
use crate::common::Vm;
use crate::tracing::RECORD;

/// The report on `file`, which must have every instruction that perf decodes, and no other.
#[track_caller]
fn report_as_perf_does(vm: &Vm, file: &str) -> Value {
    let (report, listing) =
        (report(vm, file), script(vm, file, "--itrace=i1ie -F event --hide-call-graph"));
    let all = number(&report["instructions"]) + number(&report["filtered_instructions"]);
    assert!(!listing.contains("trace error"), "{file}");
    assert_eq!(all, listing.matches("instructions:").count() as u64, "{file}: {report}");
    let lacks = ["decode_errors", "missing", "partial"].map(|it| report[it].clone());
    assert_eq!(lacks, [json!(0), json!([]), Value::Null], "{file}");
    report
}

fn spins(report: &Value) -> u64 {
    instructions_in(report, |name| name == "spin")
}

#[test]
fn user_code_is_found_wherever_it_is_and_never_mistaken() {
    let vm = Vm::shared("6.12").time_limit(300);
    build(&vm, "code", "code", &[]);
    build(&vm, "code", "anonymous", &["-Wl,--build-id=none"]);
    vm.shell(&format!(
        "{RECORD} record plain -e intel_pt//u ./code
        record nameless -e intel_pt//u ./anonymous
        record compressed -z -e intel_pt//u ./code
        record dumped -e intel_pt//u ./code jit
        perf inject --jit -i dumped -o jit
        record clock -e cpu-clock ./code"
    ))
    .success();
    let plain = report_as_perf_does(&vm, "plain");
    let functions = plain["functions"].as_array().unwrap();
    assert!(spins(&plain) > 250_000 && functions.iter().any(|it| it["file"] == "[vdso]"));
    let compressed = report(&vm, "compressed");
    assert!(
        spins(&compressed) == spins(&plain) && compressed["decode_errors"] == 0,
        "{compressed}"
    );
    let jit = report_as_perf_does(&vm, "jit");
    assert_eq!(["v1", "v2"].map(|name| instructions_in(&jit, |it| it == name)), [102, 402]);
    let dumped = report(&vm, "dumped");
    assert!(dumped["missing"][0]["file"] == "//anon" && number(&dumped["missing"][0]["bytes"]) > 0);
    let refusal = run_report(&vm, &["clock"]).expect_status(125).stderr;
    assert!(refusal.contains("holds no Intel PT trace"), "{refusal}");
    let program = fs::read(vm.dir().join("code")).unwrap();
    run_report(&vm, &["plain", "--perfetto=code"]).expect_status(125);
    assert!(fs::read(vm.dir().join("code")).unwrap() == program);

    let touch = |name| {
        let later = SystemTime::now() + Duration::from_secs(3600);
        File::open(vm.dir().join(name)).unwrap().set_modified(later).unwrap();
    };
    touch("anonymous");
    let touched = report(&vm, "nameless");
    assert_eq!(spins(&touched), spins(&plain));
    assert_eq!(touched["unverified"], json!([vm.dir().join("anonymous")]));

    build(&vm, "code", "code", &["-DREBUILT"]);
    build(&vm, "code", "anonymous", &["-DREBUILT", "-Wl,--build-id=none"]);
    touch("anonymous");
    assert_eq!(report(&vm, "plain"), plain);
    let mut homeless = ptvmm_report(&vm, &["plain", "--json"]);
    let homeless = serde_json::from_str(&on_host(homeless.env("HOME", vm.dir()))).unwrap();
    for (report, name, reason) in [
        (homeless, "code", "another build-id"),
        (report(&vm, "nameless"), "anonymous", "has changed"),
    ] {
        let missing = report["missing"].as_array().unwrap();
        let own = missing.iter().find(|it| it["file"] == json!(vm.dir().join(name))).unwrap();
        assert!(
            spins(&report) == 0 && own["reason"].as_str().unwrap().contains(reason),
            "{report}"
        );
        let spans = report["undecodable"].as_array().unwrap();
        assert!(spans.iter().all(|it| number(&it["bytes"]) > 0));
        // A bit for each turn of the loop, and six to a byte.
        assert!(number(&report["undecodable_bytes"]) > 50 * 1000 / 6, "{report}");
    }
}

#[test]
fn the_kernels_code_is_found_with_ebpf_and_modules() {
    let vm = Vm::shared("6.1").time_limit(300);
    build(&vm, "code", "code", &[]);
    vm.shell(
        "perf record --no-buildid-mmap -o whole --kcore -m,32M -e intel_pt// ./code bpf
        perf record -o coreless -m,32M -e intel_pt// true",
    )
    .success();
    let whole = report_as_perf_does(&vm, "whole");
    assert!(
        instructions_in(&whole, |it| it.starts_with("bpf_prog_") && it.ends_with("_counts"))
            > 50 * 200
    );
    // The program itself is read through virtio-fs, which this kernel has as a module.
    run_report(&vm, &["whole", "--perfetto=calls.json"]).success();
    assert!(vm.read("calls.json").contains(r#""fuse_"#));
    assert_eq!(report(&vm, "whole/data"), whole);
    let text = run_report(&vm, &["coreless"]).success();
    assert!(text.contains("in [kernel.kallsyms]: the kernel's code was not saved"), "{text}");
}

/// Newer versions of perf record this way by default, and then save no vDSO.
#[test]
fn the_vdso_is_found_though_perf_has_not_saved_it() {
    let vm = Vm::new();
    build(&vm, "code", "code", &[]);
    let mut run = vm.command(&[
        "perf",
        "record",
        "--buildid-mmap",
        "--no-bpf-event",
        "-e",
        "intel_pt//u",
        "./code",
    ]);
    let cache = images::Cache::for_user().unwrap();
    on_host(run.env("HOME", vm.dir()).env("XDG_CACHE_HOME", cache.root().parent().unwrap()));
    let text = on_host(ptvmm_report(&vm, &["perf.data"]).env("HOME", vm.dir()));
    assert!(text.contains("undecodable   none") && text.contains("unverified    [vdso]"), "{text}");
}

#[test]
fn snapshots_and_samples_that_overlap_count_once() {
    let vm = super::guest("6.12", &["--sample=event=guest:__do_sys_getppid,size=60K,user"]);
    vm.shell("./workload events 3").success();
    let sampled = report_as_perf_does(&vm, "samples.data");
    assert!(number(&sampled["repeated_bytes"]) > 0, "{sampled}");

    let vm = Vm::shared("6.12").time_limit(300);
    build(&vm, "code", "code", &[]);
    vm.shell(&format!(
        r#"{RECORD}
        # Little runs between the two snapshots of a round, since the pause starts no program.
        mkfifo silent; record snapshots -S -m,64K -e intel_pt//u bash -c 'for i in 1 2 3; do ./code
            for j in 1 2; do kill -USR2 $PPID; read -t 0.5 <>silent || :; done; done'
        for z in "" -z; do
            record samples$z $z --aux-sample=16384 -e '{{intel_pt//u,page-faults/period=5/u}}' ./code
        done"#
    ))
    .success();
    for file in ["snapshots", "samples"] {
        let report = report_as_perf_does(&vm, file);
        assert!(number(&report["repeated_bytes"]) > 16384, "{file}: {report}");
    }
    let compressed = report(&vm, "samples-z");
    assert!(
        number(&compressed["repeated_bytes"]) > 16384
            && number(&compressed["instructions"]) > 50_000
    );
}

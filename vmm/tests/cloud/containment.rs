//! Guests that misbehave get what the architecture says, and ptvmm carries on.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use super::report;
use crate::common::{PTVMM, Vm};
use crate::tenant::Tenant;
use crate::tracing::bare_metal::{assert_passed, build};

fn is_withstood(guest: &str) {
    let vm = build(Vm::new(), guest, &["-DRELENTLESS"])
        .arg("--disk=disk")
        .arg("--shutdown-timeout=100ms");
    vm.write("disk", [b'd'; 512]);
    let mut tenant = Tenant::start(vm, &[]);
    tenant.until("it has reported", |it| it.vm.read("stdout").contains("\n1.."));
    for words in [
        &["record", "start", "trace,max-size=1M"][..],
        &["pause"],
        &["stats"],
        &["resume"],
        &["record", "stop"],
        &["shutdown"],
    ] {
        tenant.ctl(words);
    }
    assert_passed(&tenant.wait().expect_status(124).stdout);
    assert_eq!(report(&tenant.vm, "trace")["decode_errors"], 0);
}

#[test]
fn topa_loops_and_output_outside_ram() {
    is_withstood("output");
}

#[test]
fn broken_descriptor_chains() {
    is_withstood("chains");
}

#[test]
fn instructions_aimed_outside_ram() {
    is_withstood("outside");
}

#[test]
fn interrupt_storms() {
    is_withstood("storm");
}

#[test]
fn every_thread_is_confined_by_default() {
    let tenant = Tenant::serving(Vm::new().arg("--record=trace,user"));
    let mut filters = BTreeMap::new();
    for status in
        tenant.entries("task").iter().filter_map(|it| fs::read_to_string(it.join("status")).ok())
    {
        let field = |name| {
            status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned()
        };
        assert_eq!([field("Seccomp:"), field("NoNewPrivs:")], ["2", "1"], "{status}");
        filters.insert(field("Name:"), field("Seccomp_filters:").parse::<u8>().unwrap());
    }
    assert!(
        ["vcpu", "events", "storage", "recording"].iter().all(|&it| filters[it] > filters["ptvmm"]),
        "{filters:?}"
    );
}

/// The host is a guest here, so that it is sure to have Landlock.
#[test]
fn recordings_stay_in_the_trace_directory() {
    const SCRIPT: &str = r#"mkdir /run/traces /run/other
        "$0" run --accel=soft --timeout=100 --kernel=./idler --api-socket=/run/api --trace-dir=/run/traces &
        until "$0" ctl /run/api status >status 2>&1; do sleep 0.1; done
        "$0" ctl /run/api flight-recorder start /run/other/flight 2>refusal || echo $?
        "$0" ctl /run/api flight-recorder start /run/traces/flight >/dev/null"#;
    let (host, idler) = (Vm::new().arg("--memory=2G"), Vm::new().assembled("1: pause; jmp 1b"));
    host.write("idler", fs::read(idler.dir().join("guest")).unwrap());

    assert_eq!(host.run(&["sh", "-ec", SCRIPT, PTVMM]).success(), "125\n");
    assert!(host.read("refusal").contains("Permission denied"), "{}", host.read("refusal"));
    let status: Value = serde_json::from_str(&host.read("status")).unwrap();
    assert_eq!(status["sandbox"], json!(["seccomp", "landlock"]));
}

#[test]
fn a_flood_on_the_console_is_rationed() {
    let vm = Vm::new().assembled("mov dx, 0x3F8; mov al, 10; 1: out dx, al; jmp 1b");
    let mut tenant = Tenant::start(vm.arg("--console=log"), &[]);
    tenant.until("it has flooded", |it| {
        it.vm.read("stdout").len() > 400_000 && it.vm.read("log").contains("left out")
    });
    assert!(tenant.vm.read("log").lines().count() < 50_000);
}

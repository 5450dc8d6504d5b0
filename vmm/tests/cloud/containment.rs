//! Guests that misbehave get what the architecture says, and ptvmm carries on.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use super::report;
use crate::background::BackgroundVm;
use crate::common::{PTVMM, Vm};
use crate::tracing::bare_metal::{assert_passed, build};

fn is_withstood(guest: &str) {
    let vm = build(Vm::new(), guest, &["-DRELENTLESS"])
        .arg("--disk=disk")
        .arg("--shutdown-timeout=100ms");
    vm.write("disk", [b'd'; 512]);
    let mut guest = BackgroundVm::start(vm, &[]);
    guest.until("it has reported", |it| it.vm.read("stdout").contains("\n1.."));
    for words in [
        &["record", "start", "trace,max-size=1M"][..],
        &["pause"],
        &["stats"],
        &["resume"],
        &["record", "stop"],
        &["shutdown"],
    ] {
        guest.ctl(words);
    }
    assert_passed(&guest.wait().expect_status(124).stdout);
    assert_eq!(report(&guest.vm, "trace")["decode_errors"], 0);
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
    let guest = BackgroundVm::serving(Vm::new().arg("--record=trace,user"));
    let mut filters = BTreeMap::new();
    for status in
        guest.entries("task").iter().filter_map(|it| fs::read_to_string(it.join("status")).ok())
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
fn without_a_trace_directory_only_ctl_records_outside_the_working_directory() {
    let (vm, elsewhere) = (Vm::new().assembled("1: call 2f; jmp 1b; 2: ret"), Vm::new());
    let mut guest = BackgroundVm::start(vm, &[]);
    let path = |name| elsewhere.dir().join(name).to_str().unwrap().to_owned();
    std::os::unix::fs::symlink(elsewhere.dir(), guest.vm.dir().join("link")).unwrap();
    for file in [path("trace"), format!("{}/link/trace", guest.vm.dir().display())] {
        let (mut socket, mut answer) =
            (UnixStream::connect(guest.vm.dir().join("api")).unwrap(), String::new());
        let body = json!({ "file": file }).to_string();
        write!(
            socket,
            "POST /record/start HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        socket.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 422") && answer.contains("--trace-dir"), "{answer}");
    }
    assert_eq!(elsewhere.dir().read_dir().unwrap().count(), 0);

    // It goes on after `ctl` has returned, and ends by itself.
    guest.ctl(&["record", "start", &path("trace,max-size=1M")]);
    guest.until("the recording is over", |it| it.ctl(&["status"])["tracing"] == json!([]));
    guest.ctl(&["sample", "start", "event=cpu-clock", "--sample-file", &path("samples")]);
    guest.ctl(&["flight-recorder", "start", &path("flight,size=64K")]);
    guest.until("there is a sample", |it| it.ctl(&["stats"])["samplers"][0]["samples"] != 0);
    for words in
        [&["dump"][..], &["flight-recorder", "stop"], &["sample", "stop"], &["record", "stop"]]
    {
        guest.ctl(words);
    }
    for file in ["trace", "samples", "flight", "flight.old"] {
        let report = report(&elsewhere, file);
        assert!(report["instructions"] != 0 && report["partial"].is_null(), "{file}: {report}");
    }
    let refused = guest.try_ctl(&["record", "start", &path("missing/trace")]).expect_status(125);
    assert!(refused.stderr.contains("missing/trace") && refused.stderr.contains("No such file"));
}

#[test]
fn a_flood_on_the_console_is_rationed() {
    let vm = Vm::new().assembled("mov dx, 0x3F8; mov al, 10; 1: out dx, al; jmp 1b");
    let mut guest = BackgroundVm::start(vm.arg("--console=log"), &[]);
    guest.until("it has flooded", |it| {
        it.vm.read("stdout").len() > 400_000 && it.vm.read("log").contains("left out")
    });
    assert!(guest.vm.read("log").lines().count() < 50_000);
}

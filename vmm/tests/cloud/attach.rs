//! Tracing that starts and stops while the guest runs.

use std::io::Read;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::{report, under_load};
use crate::background::{BackgroundVm, disks};
use crate::common::{Output, PTVMM, Vm, on_both_kernels, root_file_system};
use crate::tracing::script;

/// Stock perf must find the server's system calls, by name, and no error.
#[track_caller]
fn assert_shows_requests(vm: &Vm, file: &str) {
    let calls = script(vm, file, "--itrace=ce -F comm,ip,sym");
    assert_eq!(calls.lines().find(|line| line.contains("trace error")), None);
    assert!(calls.lines().any(|line| line.contains("httpd") && line.contains("inet_csk_accept")));
    assert_eq!(report(vm, file)["decode_errors"], 0);
}

fn gaps(guest: &BackgroundVm) -> u64 {
    guest.ctl(&["stats"])["loss"]
        .as_object()
        .unwrap()
        .values()
        .map(|it| it["gaps"].as_u64().unwrap())
        .sum()
}

fn is_idle(guest: &BackgroundVm) -> bool {
    guest.ctl(&["status"])["tracing"] == json!([])
}

fn a_serving_guest_is_recorded_and_no_request_fails(kernel: &str) {
    let guest = BackgroundVm::serving(Vm::new().kernel(kernel).arg("--cpus=2"));
    under_load(guest.port, || {
        let status = guest.ctl(&["record", "start", "trace"]);
        assert_eq!(status["held_by"], json!(["no_kvm", "host_tracing"]));
        (0..5).for_each(|_| _ = guest.shell("true"));
        assert_eq!(guest.ctl(&["record", "stop"])["stopped"], status["tracing"]);
    });
    assert_eq!(guest.ctl(&["status"])["held_by"], json!(["no_kvm"]));
    assert_eq!(gaps(&guest), 0);
    assert_shows_requests(&guest.vm, "trace");
}

on_both_kernels!(new: a_serving_guest_is_recorded_and_no_request_fails);

#[test]
fn all_three_kinds_come_and_go_independently() {
    let mut guest = BackgroundVm::serving(Vm::new().arg("--flight-recorder=flight,size=2M"));
    guest.ctl(&["sample", "start", "event=guest:inet_csk_accept", "event=cpu-clock,size=0"]);
    guest.ctl(&["record", "start", "brief,duration=50ms"]);
    (0..3).for_each(|_| _ = guest.shell("true"));
    guest.until("the recording ends", |it| {
        it.ctl(&["status"])["tracing"].as_array().unwrap().len() == 2
    });
    assert_eq!(report(&guest.vm, "brief")["decode_errors"], 0);

    let samplers = &guest.ctl(&["sample", "stop"])["stopped"][0]["samplers"];
    assert_eq!(samplers[0]["samples"], 3, "{samplers}");
    guest.shell("true");
    guest.ctl(&["dump"]);
    assert_shows_requests(&guest.vm, "flight");
    guest.ctl(&["flight-recorder", "stop"]);
    assert!(is_idle(&guest) && guest.vm.dir().join("flight.old").exists());
}

#[test]
fn samplers_share_a_ring_as_large_as_the_largest_sample() {
    let mut guest = BackgroundVm::serving(Vm::new());
    guest.ctl(&[
        "sample",
        "start",
        "event=cpu-clock,size=16K",
        "event=ptvmm:exit,period=99,size=2K",
    ]);
    let mut buffered = 0;
    guest.until("the ring has wrapped", |it| {
        let stats = it.ctl(&["stats"]);
        let ring =
            stats["sinks"].as_array().unwrap().iter().find(|it| it["sink"] == "sample").unwrap();
        buffered = ring["buffered_bytes"].as_u64().unwrap();
        ring["overwritten_bytes"] != 0
    });
    assert_eq!(buffered, 16 << 10);
}

#[test]
fn a_bad_request_leaves_the_guest_running() {
    let guest = BackgroundVm::serving(Vm::new().arg("--trace-dir=."));
    guest.ctl(&["record", "start", "trace,user"]);
    for (words, status, message) in [
        (&["record", "start", "other"][..], 125, "running already"),
        (&["flight-recorder", "start", "trace"], 125, "being written"),
        (&["flight-recorder", "start", "disk.raw"], 125, "in the way"),
        (&["flight-recorder", "start", "flight,sise=1M"], 2, "the options are size"),
        (&["sample", "start", "event=guest:no_such_function"], 125, "no function"),
        (&["sample", "start", "event=gremlins"], 125, "gremlins"),
        (&["dump"], 125, "no flight recorder"),
    ] {
        let output = guest.try_ctl(words).expect_status(status);
        assert!(output.stderr.contains(message), "{words:?}: {output:?}");
    }
    assert_eq!(guest.ctl(&["status"])["tracing"].as_array().unwrap().len(), 1);
    assert_eq!(guest.shell("echo alive"), "alive\n");
}

#[test]
fn a_paused_guest_runs_nothing() {
    let guest = BackgroundVm::serving(Vm::new().arg("--cpus=2"));
    guest.shell("(while :; do :; done) >/dev/null 2>&1 &");
    assert_eq!(guest.ctl(&["pause"])["state"], "paused");
    guest.ctl(&["record", "start", "trace"]);
    sleep(Duration::from_millis(300));
    guest.ctl(&["record", "stop"]);
    assert_eq!(report(&guest.vm, "trace")["instructions"], 0);
    assert_eq!(guest.ctl(&["resume"])["state"], "running");
    assert_eq!(guest.shell("echo alive"), "alive\n");
}

#[test]
fn a_stream_becomes_a_recording() {
    let mut guest = BackgroundVm::serving(Vm::new());
    let mut sender =
        guest.ctl_command(&["record", "start", "-,kernel"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut receiver = Command::new(PTVMM);
    receiver
        .args(["receive", "trace"])
        .current_dir(guest.vm.dir())
        .stdin(sender.stdout.take().unwrap());
    let mut receiver = receiver.spawn().unwrap();
    guest.until("the stream starts", |it| !is_idle(it));
    (0..3).for_each(|_| _ = guest.shell("true"));
    guest.ctl(&["record", "stop"]);
    assert!(sender.wait().unwrap().success() && receiver.wait().unwrap().success());
    assert_shows_requests(&guest.vm, "trace");

    let garbage =
        Command::new(PTVMM).args(["receive", "other"]).stdin(Stdio::null()).output().unwrap();
    assert!(Output::from(garbage).expect_status(125).stderr.contains("is not one from"));
}

#[test]
fn a_client_that_stalls_or_leaves_never_holds_the_guest_up() {
    let mut guest = BackgroundVm::serving(Vm::new());
    for leaves in [false, true] {
        let mut client = guest
            .ctl_command(&["record", "start", "-,buffer=256K"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        client.stdout.as_mut().unwrap().read_exact(&mut [0; 1000]).unwrap();
        let before = gaps(&guest);
        assert_eq!(guest.shell("seq 30000 | gzip | gunzip | tail -n 1"), "30000\n");
        assert!(gaps(&guest) > before);
        if leaves {
            client.kill().unwrap();
            guest.until("the stream is given up", is_idle);
        } else {
            guest.try_ctl(&["record", "stop"]);
        }
        assert!(guest.ctl(&["status"])["last_failure"].as_str().unwrap().contains("to the client"));
        client.kill().and_then(|()| client.wait()).unwrap();
    }
    let account = &guest.ctl(&["stats"])["sinks"][1];
    let bytes = |name: &str| account[format!("{name}_bytes")].as_u64().unwrap();
    assert_eq!(
        (bytes("produced"), &account["stalled_ns"]),
        (bytes("delivered") + bytes("lost"), &json!(0))
    );
}

#[test]
#[ignore = "slow: make test-all"]
fn in_the_lab_the_guest_returns_to_kvm() {
    const SCRIPT: &str = r#"
        "$@" >/dev/null &
        guest=$!
        ctl() { ptvmm ctl /dev/shm/api "$@"; }
        get() { ./busybox wget -q -O /dev/null http://127.0.0.1:8080/; }
        on_kvm() { until ctl status >"$1" && grep -q '"accel": "kvm"' "$1"; do kill -0 $guest; sleep 1; done; }
        until ./busybox timeout 5 ./busybox wget -q -O /dev/null http://127.0.0.1:8080/; do kill -0 $guest; sleep 1; done
        (while [ ! -e done ]; do get 2>>failed || date >>failed; done) &
        on_kvm before
        ctl record start trace >/dev/null
        get; get; sleep 2
        ctl status >during
        ctl record stop >/dev/null
        on_kvm after
        touch done
        wait $!
        ctl pause >/dev/null
        ctl sample start event=cpu-clock >/dev/null
        ctl sample stop >/dev/null
        kill $guest
        wait $guest"#;
    let options = [
        "--disk=disk.raw",
        "--net=user",
        "--publish=8080:80",
        "--api-socket=/dev/shm/api",
        "--memory=256M",
    ];
    let vm = options
        .iter()
        .fold(Vm::new().time_limit(900), Vm::arg)
        .in_lab(&[], &["sh", "-ec", SCRIPT, "sh"]);
    disks::busybox(&vm.dir().join("disk.raw"));
    let busybox = root_file_system(&["busybox-static"]);
    std::fs::copy(busybox.path("bin/busybox"), vm.dir().join("busybox")).unwrap();
    vm.boot().success();

    let status = |name| serde_json::from_str::<Value>(&vm.read(name)).unwrap();
    assert_eq!(
        [&status("during")["accel"], &status("during")["held_by"]],
        [&json!("soft"), &json!(["host_tracing"])]
    );
    assert_eq!(
        [&status("after")["accel"], &status("after")["held_by"]],
        [&json!("kvm"), &json!([])]
    );
    assert_eq!(vm.read("failed"), "");
    assert_shows_requests(&vm, "trace");
}

//! With perf's default buffers, a late reader loses nothing, and one that never comes is told.

use crate::common::{Vm, on_both_kernels};
use crate::tracing::decode::assert_clean;
use crate::tracing::perf_data::{Record, records};
use crate::tracing::{RECORD, Recording, report};

const RING: usize = 4 << 20;

/// It makes more trace than a ring holds. The pipe has the tasks switch all the time.
const JOB: &str = "seq 100000 | gzip";

/// perf is stopped for the first 0.3 s of the job.
fn late(options: &str) -> String {
    format!("{options} -- sh -c 'kill -STOP $PPID; (sleep 0.3; kill -CONT $PPID) & {JOB}; wait'")
}

/// Records each in one boot, and gives the truncations and the places that do not decode.
fn record<const N: usize>(vm: &Vm, arguments: [&str; N]) -> [(usize, u64); N] {
    let scripts = (0..).zip(arguments).map(|(n, it)| format!("record {n}.data {it} >/dev/null\n"));
    assert_clean(&vm.shell(&format!("{RECORD}{}dmesg", scripts.collect::<String>())).success());
    std::array::from_fn(|n| {
        let recording = Recording::read(&vm.dir().join(format!("{n}.data")));
        assert!(recording.trace.len() >= 3 * RING / 4, "{n}: {}", recording.trace.len());
        let report = report(vm, &format!("{n}.data"));
        (recording.truncations, report["decode_errors"].as_u64().unwrap())
    })
}

fn on_one_vcpu(kernel: &str) {
    let vm = Vm::new().kernel(kernel).arg("--stats=stats").time_limit(300);
    // perf has emptied the ring at a PMI, so Linux is at its most apt to misplace the STOP.
    let never = format!(
        "-e intel_pt//u -- sh -c 'seq 25000 | gzip; kill -STOP $PPID; {JOB}; kill -CONT $PPID'"
    );
    let [user, with_its_reader, never] =
        record(&vm, [&late("-e intel_pt//u"), &late("--kcore -a -e intel_pt//"), &never]);
    assert_eq!([user, with_its_reader], [(0, 0); 2]);
    assert!(matches!(never, (1.., 0)), "{never:?}");
    assert!(vm.stats()["sinks"][0]["stalled_ns"].as_u64() > Some(0));
}

on_both_kernels!(new: on_one_vcpu);

fn two_vcpus() -> Vm {
    Vm::new().arg("--cpus=2").arg("--stats=stats").time_limit(300)
}

/// No switch of tasks on the job's vCPU lets the driver look at its ring. perf goes on after `wait`.
fn pinned(wait: &str) -> String {
    format!(
        "-e intel_pt//u -- taskset 2 sh -c 'taskset -p 1 $PPID; seq 100000 >input; kill -STOP $PPID
        taskset 1 sh -c \"{wait}; kill -CONT $PPID\" & gzip -c input; touch done; wait'"
    )
}

#[test]
#[ignore = "slow: make test-all"]
fn on_two_vcpus() {
    assert_eq!(record(&two_vcpus(), [&pinned("sleep 0.3")]), [(0, 0)]);
}

#[test]
fn it_can_be_turned_off() {
    let off = two_vcpus().arg("--cpu=backpressure=off");
    assert_ne!(record(&off, [&pinned("until test -e done; do sleep 0.1; done")])[0].0, 0);
    assert!(off.stats()["sinks"].as_array().unwrap().iter().all(|it| it["stalled_ns"] == 0));
}

#[test]
#[ignore = "slow: make test-all"]
fn a_ten_second_job_loses_nothing() {
    for cpus in ["--cpus=1", "--cpus=2"] {
        let vm = Vm::new().arg(cpus);
        vm.shell(
            "perf record -e intel_pt//u -- sh -c 'timeout 10 gzip </dev/urandom >/dev/null; true'",
        )
        .success();
        let file = std::fs::File::open(vm.dir().join("perf.data")).unwrap();
        let is_loss = |record| matches!(record, Record::Lost | Record::Aux { flags: 1.., .. });
        assert!(!records(&file).any(is_loss), "{cpus}");
        assert!(file.metadata().unwrap().len() > RING as u64);
    }
}

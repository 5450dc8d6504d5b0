//! `--sample`.

use super::{account, guest, number, report, script};
use crate::common::{Vm, on_both_kernels};
use crate::tracing::{RECORD, build_workload};

/// The event and the function of each sample.
fn samples(vm: &Vm) -> Vec<(String, String)> {
    let listing = script(vm, "samples.data", "--no-itrace --hide-call-graph -F event,ip,sym");
    let sample = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        (words[0].trim_end_matches(':').into(), words[2].into())
    };
    listing.lines().map(sample).collect()
}

fn count(samples: &[(String, String)], event: &str, function: &str) -> usize {
    samples.iter().filter(|it| it.0 == event && it.1 == function).count()
}

fn three_samplers_make_one_tracer_and_their_traces_end_at_the_sample(kernel: &str) {
    let vm = guest(
        kernel,
        &[
            "--sample=event=cpu-clock,freq=500",
            "--sample=event=guest:__x64_sys_getppid,period=2,size=16K",
            "--sample=event=ptvmm:exit,period=9,size=2K",
        ],
    );
    vm.run(&["./workload", "events", "60"]).success();
    let samplers = vm.stats()["samplers"].as_array().unwrap().clone();
    assert!(
        samplers.iter().all(|it| it["tracer"] == 0 && number(&it["samples"]) >= 5),
        "{samplers:?}"
    );
    assert_eq!((&samplers[1]["samples"], &samplers[1]["lost"]), (&30.into(), &0.into()));
    // The ring has gone with the guest.
    assert_eq!(account(&vm, "sample")["buffered_bytes"], 0);

    let listing = script(&vm, "samples.data", "--itrace=be --hide-call-graph -F event,flags,ip");
    let (mut ended_at, mut taken) = (None, 0);
    for line in listing.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        assert!(!line.contains("error"), "{line}");
        if words[0].starts_with("branches") {
            ended_at = line.contains("tr end").then(|| words[words.len() - 1]);
        } else {
            assert_eq!(ended_at, words.last().copied(), "{line}");
            taken += 1;
        }
    }
    assert_eq!(taken, samplers.iter().map(|it| number(&it["samples"])).sum::<u64>());
    assert_eq!(report(&vm, "samples.data")["samples"], taken);
}

fn without_trace_a_sample_has_the_kernels_stack(kernel: &str) {
    let vm = guest(kernel, &["--sample=event=guest:__task_pid_nr_ns,size=0"]);
    vm.run(&["./workload", "events", "7"]).success();
    let stacks = script(&vm, "samples.data", "-F comm,ip,sym");
    let words: Vec<_> =
        stacks.split_whitespace().filter(|it| !it.starts_with("ffffffff")).collect();
    let is_getppid = |it: &&[&str]| {
        it[2].ends_with("sys_getppid") && it[..2] == ["workload", "__task_pid_nr_ns"]
    };
    let found: Vec<_> = words.windows(5).filter(is_getppid).map(|it| &it[3..]).collect();
    assert_eq!(found, [["do_syscall_64", "entry_SYSCALL_64_after_hwframe"]; 7]);
}

on_both_kernels! {
    new: three_samplers_make_one_tracer_and_their_traces_end_at_the_sample,
    old: without_trace_a_sample_has_the_kernels_stack,
}

/// The two functions take turns hundreds of times, so load slows both alike.
#[test]
fn a_function_gets_its_share_of_the_samples() {
    let vm = guest(
        "6.12",
        &[
            "--sample=event=cpu-clock,freq=3001,size=2K,user",
            "--sample=event=task-clock,freq=2999,size=0",
        ],
    );
    let counts_after = |rounds: u32| {
        vm.run(&["./workload", "shares", &rounds.to_string()]).success();
        let samples = samples(&vm);
        ["cpu-clock", "task-clock"]
            .map(|it| ["busy", "other"].map(|name| count(&samples, it, name)))
    };
    // However fast the host is, there are enough samples for a band of three standard deviations.
    let mut runs = [150, 600, 2400].into_iter().map(counts_after);
    for [busy, other] in runs.find(|it| it.iter().all(|it| it[0] + it[1] > 800)).unwrap() {
        assert!((65..=75).contains(&(100 * busy / (busy + other))), "{busy} {other}");
    }
}

#[test]
fn pmis_and_loss_are_tracepoints_and_other_settings_get_another_tracer() {
    let vm = guest("6.12", &["--sample=event=ptvmm:pmi", "--sample=event=ptvmm:loss,user"]);
    vm.shell(&format!(
        "{RECORD} record data -m,16K -e intel_pt//u chrt --fifo 1 ./workload calls 9000"
    ))
    .success();
    let stats = vm.stats();
    let [pmis, losses] = [0, 1].map(|index| &stats["samplers"][index]);
    assert!(number(&pmis["samples"]) >= 2 && pmis["tracer"] != losses["tracer"], "{stats}");
    assert!(
        number(&losses["samples"]) > 0
            && losses["samples"] == stats["loss"]["guest_buffer_full"]["gaps"]
    );
}

#[test]
fn an_event_that_cannot_be_had_is_refused() {
    for (event, words) in
        [("sched:absent", "tracefs"), ("naps", "cpu-clock"), ("guest:absent", "kallsyms")]
    {
        let stderr = Vm::new()
            .arg(format!("--sample=event={event}"))
            .run(&["true"])
            .expect_status(125)
            .stderr;
        assert!(stderr.contains(words), "{stderr}");
    }
}

#[test]
#[ignore = "slow: make test-all"]
fn on_kvm_samples_without_trace_cause_no_hand_over() {
    let events = ["kvm:kvm_exit,period=200", "cpu-clock,freq=100", "sched:sched_switch,period=20"];
    let options = events.map(|event| format!("--sample=event={event},size=0"));
    let with_tracefs = ["sh", "-c", r#"mount -t tracefs none /sys/kernel/tracing; exec "$0" "$@""#];
    let vm = options.iter().fold(Vm::new().arg("--stats=stats").arg("--memory=512M"), Vm::arg);
    let vm = vm.in_lab(&[], &with_tracefs).time_limit(600);
    build_workload(&vm);
    vm.run(&["./workload", "shares", "300"]).success();
    let (stats, samples) = (vm.stats(), samples(&vm));
    assert!(stats["accel"] == "kvm" && stats["handovers"] == 0, "{stats}");
    assert!(count(&samples, "cpu-clock", "busy") > count(&samples, "cpu-clock", "other"));
    assert!(
        count(&samples, "kvm:kvm_exit", "busy") > 0
            && samples.iter().any(|it| it.0 == "sched:sched_switch")
    );
}

#[test]
#[ignore = "slow: make test-all"]
fn a_recording_takes_the_vm_off_kvm_for_the_command() {
    let vm = guest(
        "6.12",
        &["--record=trace", "--memory=512M", "--sample=event=ptvmm:handover,size=0,from=boot"],
    );
    let vm = vm.in_lab(&[], &[]).time_limit(600);
    vm.run(&["./workload", "calls", "100"]).success();
    assert!(
        number(&vm.stats()["handovers"]) >= 1 && number(&vm.stats()["samplers"][0]["samples"]) >= 1
    );
    assert_eq!(report(&vm, "trace")["decode_errors"], 0);
}

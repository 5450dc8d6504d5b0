//! The AUX area: streaming, snapshots, loss, and who may have one.

use std::process::Command;

use super::guest::{Guest, calls_of_middle, outline};
use crate::common::{Vm, on_both_kernels};
use crate::tracing::exactness::build_libipt_judge;
use crate::tracing::{BRANCH_FIELDS, Branch, Recording, build_bursts, cc, on_host};

fn a_stream_wakes_its_reader_at_the_watermark(kernel: &str) {
    let guest = Guest::new(kernel);
    guest.run(["record data -m,64K --realtime=1 -e intel_pt//u ./workload calls 10000"]);
    assert_eq!(calls_of_middle(&guest.calls("data")), 20_000);
    // perf asks for a quarter of the buffer. The PMI comes a few bytes late.
    let stretches = Recording::read(&guest.0.dir().join("data")).stretches;
    let ends: Vec<_> = stretches.iter().map(|(offset, size, _)| offset + size).collect();
    let wake_ups = (1..=ends[ends.len() - 1] >> 14).map(|n| n << 14);
    assert!(wake_ups.clone().count() > 8, "{ends:?}");
    for wake_up in wake_ups {
        assert!(ends.iter().any(|end| (wake_up..wake_up + 512).contains(end)), "{ends:?}");
    }
}

fn a_snapshot_holds_the_newest_trace(kernel: &str) {
    let run = |words, count| {
        format!("record {words} -e intel_pt/psb_period=0/u setarch -R ./workload calls {count}")
    };
    let guest = Guest::new(kernel);
    guest.run([
        &run("before --snapshot=e -m,1M", 10),
        &run("stream", 2000),
        &run("after --snapshot=e -m,16K", 2000),
    ]);
    let [before_wrap, stream, after_wrap] =
        ["before", "stream", "after"].map(|it| guest.branches(it));
    assert_eq!(calls_of_middle(&before_wrap), 20);
    let [stream, after_wrap] = [stream, after_wrap].map(|decoded| outline(&decoded));
    assert!((10_000..stream.len() / 2).contains(&after_wrap.len()), "{}", after_wrap.len());
    // The snapshot begins wherever its first PSB is.
    assert!(stream.ends_with(&after_wrap[1..]));
}

fn loss_has_its_offset_and_tracing_recovers(kernel: &str) {
    let guest = Guest::on(Vm::new().kernel(kernel).arg("--stats=stats"));
    build_bursts(&guest.0);
    guest.run(["record data -m,16K -e intel_pt//u ./bursts"]);
    let decoded = guest.branches("data");
    let recording = Recording::read(&guest.0.dir().join("data"));
    let (errors, branches): (Vec<_>, Vec<_>) =
        decoded.lines().partition(|it| it.contains(" error "));
    assert!(errors.iter().all(|error| error.contains("Lost trace data")), "{errors:?}");
    assert!(errors.len() == recording.truncations && errors.len() >= 3, "{errors:?}");
    let time = |line: &str| Branch::parse(line).unwrap().nanoseconds;
    assert!(time(branches[branches.len() - 1]) - time(branches[0]) > 200_000_000);

    let stats = guest.0.stats();
    let stops = stats["sinks"][0]["gaps"].as_array().unwrap();
    assert!(!stops.is_empty());
    assert_eq!(stats["loss"]["guest_buffer_full"]["gaps"], stops.len());
    for stop in stops {
        let position = stop["position"].as_u64().unwrap() as usize;
        let matches = |&(offset, size, truncated)| truncated && offset + size == position;
        assert!(recording.stretches.iter().any(matches), "{stop} {:?}", recording.stretches);
    }
}

fn the_kernel_refuses_what_it_does_on_hardware(kernel: &str) {
    let guest = Guest::new(kernel);
    let [second, inherited, _] = guest.run([
        "mkfifo $scratch/go
        record first --per-thread -e intel_pt//u sh -c 'echo $$ >$0; read _ <$0' $scratch/go &
        ! record second --per-thread -e intel_pt//u -p $(cat $scratch/go) true 2>&1
        echo >$scratch/go; wait",
        "! record inherited --per-thread -e intel_pt/inherit/u true 2>&1",
        "record per_cpu -e intel_pt/inherit/u sh -c './workload calls 3; true'",
    ]);
    assert!(second.contains(" busy"), "{second}");
    assert!(
        inherited.contains("failed to mmap") && inherited.contains("Invalid argument"),
        "{inherited}"
    );
    assert_eq!(calls_of_middle(&guest.calls("per_cpu")), 6);
}

fn a_pipe_and_an_unprivileged_user_get_the_trace(kernel: &str) {
    let guest = Guest::new(kernel);
    let [piped, _, refused] = guest.run([
        &format!(
            "perf record -q -N -o - -e intel_pt//u ./workload calls 4 |
            perf script -i - --itrace=ce {BRANCH_FIELDS}"
        ),
        // The user keeps the right to read files, since perf may lie in root's cache.
        r#"echo 2 >/proc/sys/kernel/perf_event_paranoid
        nobody() {
            setpriv --reuid=65534 --regid=65534 --clear-groups \
                --inh-caps=+dac_read_search --ambient-caps=+dac_read_search "$@"
        }
        chmod 777 $scratch
        nobody perf record -q --no-buildid-mmap -N -o $scratch/data -e intel_pt//u ./workload calls 5
        cp $scratch/data ."#,
        "! nobody perf record -o $scratch/other -a -e intel_pt//k true 2>&1",
    ]);
    assert_eq!([&piped, &guest.calls("data")].map(|it| calls_of_middle(it)), [8, 10]);
    assert!(refused.contains("perf_event_paranoid"), "{refused}");
}

on_both_kernels! {
    old: a_stream_wakes_its_reader_at_the_watermark,
    new: a_snapshot_holds_the_newest_trace,
    old: loss_has_its_offset_and_tracing_recovers,
    new: the_kernel_refuses_what_it_does_on_hardware,
    old: a_pipe_and_an_unprivileged_user_get_the_trace,
}

#[test]
fn other_events_pause_and_resume_the_trace_on_6_12() {
    let vm = Vm::shared("6.12");
    let program = vm.dir().join("pause");
    on_host(cc("itrace/pause.c", &program).args(["-static", "-fno-strict-aliasing"]));
    vm.shell("./pause").success();
    let decoded =
        on_host(Command::new(build_libipt_judge(&vm)).arg(&program).arg(vm.dir().join("raw")));
    let symbols = on_host(Command::new("nm").arg(&program));
    let entries = ["before", "resume_here", "between", "pause_here", "after"].map(|name| {
        let line = symbols.lines().find(|line| line.ends_with(&format!(" T {name}"))).unwrap();
        decoded.lines().filter(|&address| address == line[..16].trim_start_matches('0')).count()
    });
    assert_eq!(entries, [0, 3, 3, 0, 0]);
}

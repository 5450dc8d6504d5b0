//! Address filters, PTWRITE, and the terms that leave packets out.

use super::guest::{Guest, outline};
use crate::common::on_both_kernels;

fn only_the_filtered_function_is_traced(kernel: &str) {
    let [program, library, in_kernel, stopped] = Guest::new(kernel).run([
        "record -e intel_pt//u --filter 'filter middle @ ./workload' ./workload calls 2; branches",
        "record -e intel_pt//u --filter 'filter in_library #1 @ ./liblibrary.so' ./workload calls 50
        branches",
        "record --kcore -e intel_pt//k --filter 'filter __x64_sys_getppid' ./workload events 7
        branches",
        // Linux starts a stopped trace again whenever the task comes back to a CPU.
        "record -e intel_pt//u --filter 'tracestop finish @ ./workload' chrt --fifo 1 ./workload calls 2
        branches",
    ]);
    let enter = "tr strt [unknown]>middle";
    let round = [
        enter,
        "tr end call middle>leaf",
        enter,
        "tr end call middle>leaf",
        enter,
        "tr end return middle>outer",
    ];
    assert_eq!(outline(&program), round.repeat(4));

    let library = outline(&library);
    assert_eq!(library[0], "tr strt [unknown]>in_library");
    assert_eq!(library[1..50], ["jcc in_library>in_library"; 49]);
    assert_eq!(library[50..], ["tr end return in_library>calls"]);

    let in_kernel = outline(&in_kernel);
    assert!(in_kernel.iter().all(|line| line.contains("sys_getppid")), "{in_kernel:?}");
    let calls = in_kernel.iter().filter(|line| line.ends_with(">__task_pid_nr_ns"));
    assert_eq!(calls.count(), 7, "{in_kernel:?}");

    let stopped = outline(&stopped);
    assert_eq!(stopped.last().unwrap(), "tr end call calls>finish");
    assert_eq!(stopped.iter().filter(|line| *line == "call outer>middle").count(), 2);
}

fn ptwrite_delivers_its_operands(kernel: &str) {
    let scripts = ["ptw", "ptw,fup_on_ptw", "ptw,fup_on_ptw,branch=0", "ptw=0"].map(|terms| {
        format!(
            "record -e intel_pt/{terms}/u ./workload ptwrites 2; script --itrace=we -F ip,sym,synth"
        )
    });
    let [outputs @ .., without] = Guest::new(kernel).run(scripts.each_ref().map(String::as_str));
    for decoded in outputs {
        let words: Vec<Vec<_>> =
            decoded.lines().map(|it| it.split_whitespace().collect()).collect();
        let found: Vec<_> = words.iter().map(|words| (words[3], words[words.len() - 1])).collect();
        assert_eq!(found, ["0x1", "0x100000001", "0x2", "0x200000002"].map(|it| (it, "ptwrites")));
    }
    assert_eq!(without, "");
}

fn terms_choose_the_packets(kernel: &str) {
    let scripts = ["psb_period=0", "notnt,psb_period=3", "branch=0", "cyc,mtc=0"].map(|terms| {
        format!("record -e intel_pt/{terms}/u ./workload calls 9000; script -D | grep '^\\.  '")
    });
    let [plain, no_tnt, no_branches, cyc] =
        Guest::new(kernel).run(scripts.each_ref().map(String::as_str));
    let kinds = |dump: &str| [" TNT ", " TIP ", " MTC ", " CYC "].map(|name| dump.contains(name));
    assert_eq!(kinds(&plain), [true, true, true, false]);
    assert_eq!(kinds(&no_tnt), [false, true, true, false]);
    assert_eq!(kinds(&no_branches), [false, false, true, false]);
    assert_eq!(kinds(&cyc), [true, true, false, true]);
}

on_both_kernels!(
    only_the_filtered_function_is_traced,
    ptwrite_delivers_its_operands,
    terms_choose_the_packets
);

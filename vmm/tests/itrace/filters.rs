//! Address filters, PTWRITE, and the terms that leave packets out.

use super::guest::{Guest, outline};
use crate::common::on_both_kernels;

fn only_the_filtered_function_is_traced(kernel: &str) {
    let guest = Guest::new(kernel);
    guest.run([
        "record program -e intel_pt//u --filter 'filter middle @ ./workload' ./workload calls 2",
        "record library -e intel_pt//u --filter 'filter in_library #1 @ ./liblibrary.so' ./workload calls 50",
        "record kernel --kcore -e intel_pt//k --filter 'filter __x64_sys_getppid' ./workload events 7",
        // Linux starts a stopped trace again whenever the task comes back to a CPU.
        "record stopped -e intel_pt//u --filter 'tracestop finish @ ./workload' chrt --fifo 1 ./workload calls 2",
    ]);
    let [program, library, in_kernel, stopped] =
        ["program", "library", "kernel", "stopped"].map(|it| guest.branches(it));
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

/// Records the workload with each set of `terms`, and gives what `perf script` with `arguments` makes of it.
fn decode_with_terms<const N: usize>(
    kernel: &str,
    terms: [&str; N],
    work: &str,
    arguments: &str,
) -> [String; N] {
    let guest = Guest::new(kernel);
    let scripts = terms.map(|it| format!("record {it} -e intel_pt/{it}/u ./workload {work}"));
    guest.run(scripts.each_ref().map(String::as_str));
    terms.map(|it| guest.script(it, arguments))
}

fn ptwrite_delivers_its_operands(kernel: &str) {
    let terms = ["ptw", "ptw,fup_on_ptw", "ptw,fup_on_ptw,branch=0", "ptw=0"];
    let [outputs @ .., without] =
        decode_with_terms(kernel, terms, "ptwrites 2", "--itrace=we -F ip,sym,synth");
    for decoded in outputs {
        let words: Vec<Vec<_>> =
            decoded.lines().map(|it| it.split_whitespace().collect()).collect();
        let found: Vec<_> = words.iter().map(|words| (words[3], words[words.len() - 1])).collect();
        assert_eq!(found, ["0x1", "0x100000001", "0x2", "0x200000002"].map(|it| (it, "ptwrites")));
    }
    assert_eq!(without, "");
}

fn terms_choose_the_packets(kernel: &str) {
    let terms = ["psb_period=0", "notnt,psb_period=3", "branch=0", "cyc,mtc=0"];
    let [plain, no_tnt, no_branches, cyc] = decode_with_terms(kernel, terms, "calls 900", "-D");
    let kinds = |dump: &str| {
        let has = |name| dump.lines().any(|line| line.starts_with(".  ") && line.contains(name));
        [" TNT ", " TIP ", " MTC ", " CYC "].map(has)
    };
    assert_eq!(kinds(&plain), [true, true, true, false]);
    assert_eq!(kinds(&no_tnt), [false, true, true, false]);
    assert_eq!(kinds(&no_branches), [false, false, true, false]);
    assert_eq!(kinds(&cyc), [true, true, false, true]);
}

on_both_kernels! {
    new: only_the_filtered_function_is_traced,
    old: ptwrite_delivers_its_operands,
    new: terms_choose_the_packets,
}

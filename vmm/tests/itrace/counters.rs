//! The PMU's counters.

use super::guest::Guest;
use crate::common::on_both_kernels;
use crate::tracing::exactness::build_and_step;

fn counts(output: &str) -> Vec<u64> {
    output.lines().map(|line| line.split(',').next().unwrap().parse().expect(line)).collect()
}

fn instructions_and_branches_are_exact(kernel: &str) {
    let guest = Guest::new(kernel);
    let native = build_and_step(&guest.0, &["signal", "recursion_32"]);
    // Nothing else differs between these two runs.
    let counted = |rounds| {
        format!(
            "setarch -R perf stat -x, -e instructions:u,branches:u,branch-misses:u,cycles:u,ref-cycles:u,bus-cycles:u ./workload counted {rounds} 2>&1"
        )
    };
    let [stepped, fewer, more, levels] = guest.run([
        "for program in signal recursion_32; do perf stat -x, -e instructions:u ./$program; done 2>&1",
        &counted(1_000_000),
        &counted(2_000_000),
        "perf stat -x, -e '{instructions:u,instructions:k,instructions}' ./signal 2>&1",
    ]);
    assert_eq!(
        counts(&stepped),
        native.iter().map(|it| it.lines().count() as u64).collect::<Vec<_>>()
    );
    let (fewer, more, levels) = (counts(&fewer), counts(&more), counts(&levels));
    assert_eq!([0, 1, 2].map(|n| more[n] - fewer[n]), [6_000_000, 3_000_000, 1_000_000]);
    assert!(more[3] == more[4] && (40..250).contains(&(more[4] / more[5])), "{more:?}");
    assert!(levels[1] > levels[0] && levels[0] + levels[1] == levels[2], "{levels:?}");
}

fn a_sample_falls_on_the_instruction_of_its_period(kernel: &str) {
    let guest = Guest::new(kernel);
    let native = build_and_step(&guest.0, &["recursion"]).remove(0);
    guest.run(["echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent
        record data -c 1009 -e instructions:u ./recursion"]);
    let samples = guest.script("data", "-F ip");
    let expected: Vec<_> = native.lines().step_by(1009).skip(1).collect();
    assert!(expected.len() >= 3);
    assert_eq!(samples.split_whitespace().collect::<Vec<_>>(), expected);
}

on_both_kernels! {
    old: instructions_and_branches_are_exact,
    new: a_sample_falls_on_the_instruction_of_its_period,
}

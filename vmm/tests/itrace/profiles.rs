//! `--cpu`.

use super::guest::{Guest, calls_of_middle, without_samples};
use crate::common::{Vm, on_both_kernels};

const CAPABILITIES: &str = "topa_multiple_entries single_range_output payloads_lip num_address_ranges \
    mtc_periods psb_periods cycle_thresholds ptwrite tnt_disable";

const PROFILES: [(&str, &str); 6] = [
    ("default", "1 1 1 2 ffff ffff ffff 1 1"),
    ("broadwell", "0 0 0 0 0 0 0 0 0"),
    ("skylake", "1 1 0 2 249 3f 3fff 0 0"),
    ("goldmont", "1 1 1 2 249 3f ffff 0 0"),
    ("icelake", "1 1 0 2 249 3f 1fff 0 0"),
    ("alderlake", "1 1 0 2 249 3f 3f 1 0"),
];

fn assert_capabilities_and_trace(kernel: &str, profiles: &[(&str, &str)]) {
    for &(profile, expected) in profiles {
        let guest = Guest::on(Vm::new().kernel(kernel).arg("--cpu").arg(profile));
        let [capabilities, _, ptwrite] = guest.run([
            &format!(
                "(cd /sys/bus/event_source/devices/intel_pt/caps; cat {CAPABILITIES} | xargs)"
            ),
            "record data -e intel_pt//u -e instructions:u ./workload calls 9",
            "./workload ptwrites 1 2>/dev/null && echo 1 || echo 0",
        ]);
        assert_eq!(capabilities.trim(), expected, "{profile}");
        assert_eq!(calls_of_middle(&without_samples(&guest.calls("data"))), 18);
        assert_eq!(expected.split(' ').nth(7), Some(ptwrite.trim()), "{profile}");
    }
}

fn the_oldest_and_the_newest_profile_offer_their_capabilities_and_trace(kernel: &str) {
    assert_capabilities_and_trace(kernel, &[PROFILES[1], PROFILES[5]]);
}

fn each_profile_offers_its_capabilities_and_traces(kernel: &str) {
    assert_capabilities_and_trace(kernel, &PROFILES);
}

on_both_kernels! {
    new: the_oldest_and_the_newest_profile_offer_their_capabilities_and_trace,
    slow: each_profile_offers_its_capabilities_and_traces,
}

#[test]
fn the_unit_and_the_counters_can_be_hidden() {
    let script = "perf stat -x, -e instructions:u true 2>&1 | grep -c ^[0-9] || true; grep -c intel_pt /proc/cpuinfo || true";
    for (choice, counts, traces) in
        [("pt=off", true, "0"), ("counters=off", false, "1"), ("pt=off,counters=off", false, "0")]
    {
        let output = Vm::new().arg(format!("--cpu=default,{choice}")).shell(script).success();
        let lines: Vec<_> = output.lines().collect();
        assert_eq!((lines[0] == "1", lines[1]), (counts, traces), "{choice}");
    }
}

#[test]
fn help_lists_the_profiles() {
    let help = Vm::new().arg("--cpu=help").boot().success();
    let names = help.lines().map_while(|line| line.split_whitespace().next());
    assert!(names.eq(PROFILES.iter().map(|profile| profile.0).chain(["host"])), "{help}");
}

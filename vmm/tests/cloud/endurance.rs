//! Memory, descriptors and threads stay flat.

use std::thread::sleep;
use std::time::Duration;

use super::{report, under_load};
use crate::background::BackgroundVm;
use crate::common::Vm;

const GUEST_MIB: u64 = 300;
/// What the allocator may keep besides.
const SLACK_KIB: u64 = 16 << 10;

fn serving(options: &[&str]) -> BackgroundVm {
    BackgroundVm::serving(
        options
            .iter()
            .fold(Vm::new().arg(format!("--memory={GUEST_MIB}M")).time_limit(3000), Vm::arg),
    )
}

/// Descriptors and threads, and the KiB beside the guest's RAM and the code cache.
fn resource_usage(guest: &mut BackgroundVm) -> ([usize; 2], u64) {
    let is_request = |task: &std::path::PathBuf| {
        std::fs::read(task.join("comm")).map_or(true, |it| it == b"request\n")
    };
    guest.until("no request is left", |it| !it.entries("task").iter().any(is_request));
    (["fd", "task"].map(|name| guest.entries(name).len()), guest.memory(GUEST_MIB).0)
}

/// The first `warm_up` rounds fill what is bounded.
fn assert_flat(
    mut guest: BackgroundVm,
    warm_up: u32,
    rounds: u32,
    round: impl Fn(&BackgroundVm),
) -> BackgroundVm {
    under_load(guest.port, || (0..warm_up).for_each(|_| round(&guest)));
    let before = resource_usage(&mut guest);
    under_load(guest.port, || (0..rounds).for_each(|_| round(&guest)));
    let after = resource_usage(&mut guest);
    println!("descriptors, threads and KiB: {before:?}, then {after:?}");
    assert!(after.0 == before.0 && after.1 < before.1 + SLACK_KIB, "{before:?}, then {after:?}");
    guest
}

fn attach_and_detach(guest: &BackgroundVm) {
    let kinds = [("record", "trace"), ("sample", "event=cpu-clock"), ("flight-recorder", "flight")];
    kinds.iter().for_each(|(kind, argument)| _ = guest.ctl(&[kind, "start", argument]));
    kinds.iter().for_each(|(kind, _)| _ = guest.ctl(&[kind, "stop"]));
}

#[test]
#[ignore = "endurance: make test-all"]
fn over_twenty_attachments() {
    assert_flat(serving(&[]), 10, 20, attach_and_detach);
}

#[test]
#[ignore = "slow: make test-all"]
fn over_two_hundred_attachments() {
    assert_flat(serving(&["--cpus=2"]), 20, 200, attach_and_detach);
}

#[test]
#[ignore = "slow: make test-all"]
fn over_twenty_minutes_with_the_flight_recorder() {
    let guest = assert_flat(serving(&["--flight-recorder=flight"]), 3, 20, |guest| {
        sleep(Duration::from_secs(60));
        guest.ctl(&["dump"]);
    });
    assert_eq!(report(&guest.vm, "flight")["decode_errors"], 0);
}

//! Memory, descriptors and threads stay flat.

use std::thread::sleep;
use std::time::Duration;

use super::{report, under_load};
use crate::common::Vm;
use crate::tenant::Tenant;

const GUEST_MIB: u64 = 300;
/// What the allocator may keep besides.
const SLACK_KIB: u64 = 16 << 10;

fn tenant(options: &[&str]) -> Tenant {
    Tenant::serving(
        options
            .iter()
            .fold(Vm::new().arg(format!("--memory={GUEST_MIB}M")).time_limit(3000), Vm::arg),
    )
}

/// Descriptors and threads, and the KiB beside the guest's RAM and the code cache.
fn holdings(tenant: &mut Tenant) -> ([usize; 2], u64) {
    let is_request = |task: &std::path::PathBuf| {
        std::fs::read(task.join("comm")).map_or(true, |it| it == b"request\n")
    };
    tenant.until("no request is left", |it| !it.entries("task").iter().any(is_request));
    (["fd", "task"].map(|name| tenant.entries(name).len()), tenant.memory(GUEST_MIB).0)
}

/// The first `warm_up` rounds fill what is bounded.
fn assert_flat(mut tenant: Tenant, warm_up: u32, rounds: u32, round: impl Fn(&Tenant)) -> Tenant {
    under_load(tenant.port, || (0..warm_up).for_each(|_| round(&tenant)));
    let before = holdings(&mut tenant);
    under_load(tenant.port, || (0..rounds).for_each(|_| round(&tenant)));
    let after = holdings(&mut tenant);
    println!("descriptors, threads and KiB: {before:?}, then {after:?}");
    assert!(after.0 == before.0 && after.1 < before.1 + SLACK_KIB, "{before:?}, then {after:?}");
    tenant
}

fn attach_and_detach(tenant: &Tenant) {
    let kinds = [("record", "trace"), ("sample", "event=cpu-clock"), ("flight-recorder", "flight")];
    kinds.iter().for_each(|(kind, argument)| _ = tenant.ctl(&[kind, "start", argument]));
    kinds.iter().for_each(|(kind, _)| _ = tenant.ctl(&[kind, "stop"]));
}

#[test]
fn over_twenty_attachments() {
    assert_flat(tenant(&[]), 10, 20, attach_and_detach);
}

#[test]
#[ignore = "slow: make test-all"]
fn over_two_hundred_attachments() {
    assert_flat(tenant(&["--cpus=2"]), 20, 200, attach_and_detach);
}

#[test]
#[ignore = "slow: make test-all"]
fn over_twenty_minutes_with_the_flight_recorder() {
    let tenant = assert_flat(tenant(&["--flight-recorder=flight"]), 3, 20, |tenant| {
        sleep(Duration::from_secs(60));
        tenant.ctl(&["dump"]);
    });
    assert_eq!(report(&tenant.vm, "flight")["decode_errors"], 0);
}

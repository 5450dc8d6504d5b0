//! Feature negotiation, interrupts and malformed rings.

use fuse::opcode::STATFS;
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::driver::*;
use super::fs::client::{Mount, REQUESTS, ROOT, encode_request};
use super::seeded;
use crate::Access;
use crate::queue::QUEUE_BUDGET;

const VECTOR: u32 = REQUESTS as u32 + 1;
const CONFIG_VECTOR: u32 = 0;

fn mount() -> Mount {
    let mount = Mount::new(env!("CARGO_MANIFEST_DIR"), Access::ReadOnly);
    assert_eq!(mount.driver.interrupts(), [VECTOR]);
    mount
}

#[test]
fn features_must_be_offered_and_include_version_1() {
    let driver = mount().driver;
    assert!(driver.negotiate(1 << 32));
    assert!(!driver.negotiate(0));
    assert!(!driver.negotiate(1 << 32 | 1 << 34));
}

#[test]
fn an_out_of_range_vector_reads_as_no_vector() {
    let driver = mount().driver;
    let register = driver.structure_address(1) + 0x10;
    for (written, read) in [(2, 2), (3, 0xFFFF)] {
        driver.store(register, 2, written);
        assert_eq!(driver.load(register, 2), read);
    }
}

#[test]
fn a_masked_msi_sets_its_pending_bit() {
    let masks: [fn(&Driver, bool); 2] = [
        |driver, on| driver.store(driver.msix_entry(VECTOR.into()) + 12, 4, on.into()),
        |driver, on| driver.set_config(driver.msix_control(), 2, 0x8000 | u32::from(on) << 14),
    ];
    for mask in masks {
        let mut mount = mount();
        mask(&mount.driver, true);
        mount.attr(ROOT).unwrap();
        mount.attr(ROOT).unwrap();
        assert_eq!((mount.driver.interrupts(), mount.driver.msix_pending()), (vec![], 1 << VECTOR));
        mask(&mount.driver, false);
        assert_eq!((mount.driver.interrupts(), mount.driver.msix_pending()), (vec![VECTOR], 0));
    }
}

#[test]
fn event_idx_suppresses_repeated_interrupts() {
    let mut driver = mount().driver;
    (0..3).for_each(|_| driver.submit(REQUESTS, &encode_request(STATFS, ROOT, &[]), 96));
    assert_eq!(driver.interrupts(), [VECTOR]);
    assert_eq!(driver.pop_all_used(REQUESTS).len(), 3);
}

#[test]
fn requests_wait_for_bus_mastering() {
    let mut driver = mount().driver;
    driver.set_config(4, 2, 0b010);
    driver.submit(REQUESTS, &encode_request(STATFS, ROOT, &[]), 96);
    assert_eq!(driver.pop_used(REQUESTS), None);
    driver.set_config(4, 2, 0b110);
    assert!(driver.pop_used(REQUESTS).is_some());
}

#[test]
fn a_notification_does_bounded_work_and_the_event_loop_the_rest() {
    let mut driver = mount().driver;
    (0..200).for_each(|_| _ = driver.add_request(REQUESTS, &encode_request(STATFS, ROOT, &[]), 96));
    driver.notify(REQUESTS);
    assert_eq!(driver.pop_all_used(REQUESTS).len(), QUEUE_BUDGET);
    driver.run_until_idle();
    assert_eq!(driver.pop_all_used(REQUESTS).len(), 200 - QUEUE_BUDGET);
    assert!(
        driver.add_request(REQUESTS, &[0], 0).1,
        "the device must ask for the next notification"
    );
}

#[test]
fn a_broken_ring_stops_the_device_until_it_is_reset() {
    let descriptor_of = |address, len, flags, next| Descriptor { address, len, flags, next };
    let table = mount().driver.rings[REQUESTS].table;
    let cases = [
        ("outside RAM", descriptor_of(RAM_SIZE, 64, 0, 0), 0, 0),
        ("across the end of RAM", descriptor_of(RAM_SIZE - 8, 64, WRITE, 0), 0, 0),
        ("wrapping", descriptor_of(u64::MAX - 8, 64, WRITE, 0), 0, 0),
        ("circular", descriptor_of(0x100, 64, NEXT, 0), 0, 0),
        ("next beyond the table", descriptor_of(0x100, 64, NEXT, 512), 0, 0),
        ("nested indirection", descriptor_of(table, 16, INDIRECT, 0), 0, 0),
        ("ragged indirect table", descriptor_of(0x100, 17, INDIRECT, 0), 0, 0),
        ("head beyond the table", descriptor_of(0x100, 64, 0, 0), 512, 0),
        ("index far ahead", descriptor_of(0x100, 64, 0, 0), 0, 600),
    ];
    for (case, descriptor, head, skipped) in cases {
        let mut driver = mount().driver;
        driver.write_guest(table, descriptor.as_bytes());
        driver.rings[REQUESTS].avail_idx += skipped;
        driver.add_available(REQUESTS, head);
        driver.notify(REQUESTS);
        driver.notify(REQUESTS);
        driver.run_until_idle();
        assert_eq!(driver.status(), 0xF | NEEDS_RESET, "{case}");
        assert_eq!(driver.interrupts(), [CONFIG_VECTOR], "{case}");
        assert_eq!([(); 2].map(|()| driver.load(driver.structure_address(3), 1)), [2, 0], "{case}");

        driver.start();
        driver.submit(REQUESTS, &encode_request(STATFS, ROOT, &[]), 96);
        assert_eq!(driver.pop_used(REQUESTS).unwrap().len(), 96, "{case}");
    }
}

#[derive(Clone, Debug)]
enum Action {
    Config(u32, usize, u32),
    Register(u64, usize, u64),
    Chain(u16, Descriptor),
}

fn action() -> impl Strategy<Value = Action> {
    let value = || prop_oneof![0..4_u64, 0..RAM_SIZE, any::<u64>(), Just(u64::MAX)];
    let offset = prop_oneof![0..0x40_u64, 0x1FF8..0x2040_u64, 0..0x4000_u64];
    let descriptor =
        (value(), value(), 0..8_u16, 0..4_u16).prop_map(|(address, len, flags, next)| Descriptor {
            address,
            len: len as u32,
            flags,
            next,
        });
    prop_oneof![
        (0x14..256_u32, 1..=4_usize, value()).prop_map(|(a, n, v)| Action::Config(a, n, v as u32)),
        (offset, 1..=8_usize, value()).prop_map(|(at, len, it)| Action::Register(at, len, it)),
        (0..4_u16, descriptor).prop_map(|(head, descriptor)| Action::Chain(head, descriptor)),
    ]
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_reset_recovers_from_any_driver_actions(actions in prop::collection::vec(action(), 40)) {
        let mut driver = mount().driver;
        for action in actions {
            match action {
                Action::Config(register, len, value) => {
                    driver.set_config(register, len, value);
                    driver.config(register, len);
                }
                Action::Register(offset, len, value) => {
                    driver.store(WINDOW.start + offset, len, value);
                    driver.load(WINDOW.start + offset, len);
                }
                Action::Chain(head, descriptor) => {
                    let slot = driver.rings[REQUESTS].table + 16 * u64::from(head);
                    driver.write_guest(slot, descriptor.as_bytes());
                    driver.add_available(REQUESTS, head);
                    driver.notify(REQUESTS);
                }
            }
        }
        driver.run_until_idle();
        driver.start();
        driver.submit(REQUESTS, &encode_request(STATFS, ROOT, &[]), 96);
        prop_assert_eq!(driver.pop_used(REQUESTS).unwrap().len(), 96);
    }
}

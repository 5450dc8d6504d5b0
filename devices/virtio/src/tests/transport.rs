//! Features, interrupts, and rings that are broken.

use fuse::opcode::STATFS;
use proptest::prelude::*;
use zerocopy::IntoBytes;

use super::driver::*;
use super::fuse::{Mount, REQUESTS, ROOT, message};
use super::seeded;
use crate::Access;
use crate::queue::REQUESTS_PER_TURN;

const VECTOR: u32 = REQUESTS as u32 + 1;
const CONFIG_VECTOR: u32 = 0;

fn mount() -> Mount {
    let mount = Mount::new(env!("CARGO_MANIFEST_DIR"), Access::ReadOnly);
    assert_eq!(mount.driver.interrupts(), [VECTOR]);
    mount
}

#[test]
fn only_offered_features_with_version_1_are_agreed_to() {
    let driver = mount().driver;
    assert!(driver.negotiate(1 << 32));
    assert!(!driver.negotiate(0));
    assert!(!driver.negotiate(1 << 32 | 1 << 34));
}

#[test]
fn a_vector_beyond_the_table_reads_as_none() {
    let driver = mount().driver;
    let register = driver.structure(1) + 0x10;
    for (written, read) in [(2, 2), (3, 0xFFFF)] {
        driver.store(register, 2, written);
        assert_eq!(driver.load(register, 2), read);
    }
}

#[test]
fn a_masked_message_waits_as_a_pending_bit() {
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
fn a_driver_that_has_yet_to_collect_is_not_interrupted_again() {
    let mut driver = mount().driver;
    (0..3).for_each(|_| driver.submit(REQUESTS, &message(STATFS, ROOT, &[]), 96));
    assert_eq!(driver.interrupts(), [VECTOR]);
    assert_eq!(driver.collect_all(REQUESTS).len(), 3);
}

#[test]
fn requests_wait_for_bus_mastering() {
    let mut driver = mount().driver;
    driver.set_config(4, 2, 0b010);
    driver.submit(REQUESTS, &message(STATFS, ROOT, &[]), 96);
    assert_eq!(driver.collect(REQUESTS), None);
    driver.set_config(4, 2, 0b110);
    assert!(driver.collect(REQUESTS).is_some());
}

#[test]
fn a_notification_does_bounded_work_and_the_event_loop_the_rest() {
    let mut driver = mount().driver;
    (0..200).for_each(|_| _ = driver.offer(REQUESTS, &message(STATFS, ROOT, &[]), 96));
    driver.notify(REQUESTS);
    assert_eq!(driver.collect_all(REQUESTS).len(), REQUESTS_PER_TURN);
    driver.settle();
    assert_eq!(driver.collect_all(REQUESTS).len(), 200 - REQUESTS_PER_TURN);
    assert!(driver.offer(REQUESTS, &[0], 0).1, "the device must ask for the next notification");
}

#[test]
fn a_broken_ring_stops_the_device_until_it_is_reset() {
    let one = |address, len, flags, next| Descriptor { address, len, flags, next };
    let table = mount().driver.rings[REQUESTS].table;
    let cases = [
        ("outside RAM", one(RAM_SIZE, 64, 0, 0), 0, 0),
        ("across the end of RAM", one(RAM_SIZE - 8, 64, WRITE, 0), 0, 0),
        ("wrapping", one(u64::MAX - 8, 64, WRITE, 0), 0, 0),
        ("circular", one(0x100, 64, NEXT, 0), 0, 0),
        ("next beyond the table", one(0x100, 64, NEXT, 512), 0, 0),
        ("nested indirection", one(table, 16, INDIRECT, 0), 0, 0),
        ("ragged indirect table", one(0x100, 17, INDIRECT, 0), 0, 0),
        ("head beyond the table", one(0x100, 64, 0, 0), 512, 0),
        ("index far ahead", one(0x100, 64, 0, 0), 0, 600),
    ];
    for (case, descriptor, head, skipped) in cases {
        let mut driver = mount().driver;
        driver.poke(table, descriptor.as_bytes());
        driver.rings[REQUESTS].offered += skipped;
        driver.offer_head(REQUESTS, head);
        driver.notify(REQUESTS);
        driver.notify(REQUESTS);
        driver.settle();
        assert_eq!(driver.status(), 0xF | NEEDS_RESET, "{case}");
        assert_eq!(driver.interrupts(), [CONFIG_VECTOR], "{case}");
        assert_eq!([(); 2].map(|()| driver.load(driver.structure(3), 1)), [2, 0], "{case}");

        driver.start();
        driver.submit(REQUESTS, &message(STATFS, ROOT, &[]), 96);
        assert_eq!(driver.collect(REQUESTS).unwrap().len(), 96, "{case}");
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
    fn the_device_works_after_any_abuse_and_a_reset(actions in prop::collection::vec(action(), 40)) {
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
                    driver.poke(slot, descriptor.as_bytes());
                    driver.offer_head(REQUESTS, head);
                    driver.notify(REQUESTS);
                }
            }
        }
        driver.settle();
        driver.start();
        driver.submit(REQUESTS, &message(STATFS, ROOT, &[]), 96);
        prop_assert_eq!(driver.collect(REQUESTS).unwrap().len(), 96);
    }
}

//! Configuration space and BARs.

use std::sync::Arc;

use vm_memory::GuestAddress;
use zerocopy::IntoBytes;

use super::driver::{Driver, Memory, MsiLog, WINDOW};
use crate::{Console, Error, PciBus};

fn console() -> Driver {
    Driver::new(|bus| bus.add_console(Console::new()))
}

fn dword(driver: &Driver, port: u16) -> u32 {
    let mut value = 0_u32;
    driver.bus.read_port(port, value.as_mut_bytes());
    value
}

#[test]
fn linux_finds_mechanism_1_and_a_host_bridge() {
    let driver = console();
    driver.bus.write_port(0xCF8, 0x8000_0000_u32.as_bytes());
    driver.bus.write_port(0xCFB, &[1]);
    assert_eq!(dword(&driver, 0xCF8), 0x8000_0000);
    assert_eq!(dword(&driver, driver.select(0, 8)) >> 16, 0x0600);
    assert_eq!(driver.config(0, 4), 0x1043_1AF4);
}

#[test]
fn other_slots_functions_and_buses_are_empty() {
    let driver = console();
    for address in [0x8000_1000_u32, 0x8000_0900, 0x8001_0800, 0x0000_0800] {
        driver.bus.write_port(0xCF8, address.as_bytes());
        assert_eq!(dword(&driver, 0xCFC), u32::MAX, "{address:#x}");
    }
}

#[test]
fn only_bar_0_has_a_size() {
    let driver = console();
    let sizes = [0x10, 0x14, 0x24, 0x30].map(|bar| {
        driver.set_config(bar, 4, u32::MAX);
        driver.config(bar, 4).wrapping_neg()
    });
    assert_eq!(sizes, [0x4000, 0, 0, 0]);
}

#[test]
fn a_bar_can_move_within_the_mmio_window() {
    let driver = console();
    let queue_count = |base: u64| driver.load(base + 0x12, 2);
    assert_eq!(queue_count(WINDOW.start), 4);
    driver.set_config(0x10, 4, 0xD000_0000);
    assert_eq!([WINDOW.start, 0xD000_0000].map(queue_count), [0xFFFF, 4]);
    driver.set_config(4, 2, 0);
    assert_eq!(queue_count(0xD000_0000), 0xFFFF);
    driver.set_config(4, 2, 2);
    driver.set_config(0x10, 4, 0xF000_0000);
    assert_eq!(queue_count(0xF000_0000), 0xFFFF);
}

#[test]
fn the_pci_cfg_capability_accesses_the_bar() {
    let driver = console();
    let window = driver.capability(9, 5);
    driver.set_config(window + 8, 4, 0x14);
    driver.set_config(window + 12, 4, 1);
    driver.set_config(window + 16, 1, 3);
    assert_eq!(driver.status(), 3);
    driver.set_config(window + 8, 4, 0x12);
    assert_eq!(driver.config(window + 16, 1), 4);
}

#[test]
fn the_bus_runs_out_of_slots_or_addresses() {
    let memory = Memory::from_ranges(&[(GuestAddress(0), 4096)]).unwrap();
    for (window, capacity) in [(WINDOW, 31), (0x1000..0xC000, 2), (1 << 32..1 << 33, 0)] {
        let mut bus = PciBus::new(memory.clone(), window, Arc::new(MsiLog::default()));
        (0..capacity).for_each(|_| bus.add_console(Console::new()).unwrap());
        assert!(matches!(bus.add_console(Console::new()), Err(Error::BusFull)));
    }
}

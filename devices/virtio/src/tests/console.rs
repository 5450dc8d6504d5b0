//! virtio-console: control messages, and back pressure in both directions.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use zerocopy::IntoBytes;

use super::driver::{Descriptor, Driver, NEEDS_RESET, STATUS};
use crate::{Console, Error};

const CONTROL_IN: usize = 2;
const CONTROL_OUT: usize = 3;
/// The queues of port 1.
const IN: usize = 4;
const OUT: usize = 5;

fn control(port: u32, event: u16, value: u16) -> Vec<u8> {
    [port.as_bytes(), event.as_bytes(), value.as_bytes()].concat()
}

fn send_control(driver: &mut Driver, port: u32, event: u16, value: u16) {
    driver.submit(CONTROL_OUT, &control(port, event, value), 0);
    // Linux busy-waits until its control message has been consumed.
    assert!(driver.pop_used(CONTROL_OUT).is_some());
}

/// A console with two ports, which the driver has probed but not opened.
fn probed_console() -> (Driver, [UnixStream; 2]) {
    let mut console = Console::new();
    let sockets = ["first", "second"].map(|name| {
        let (host_end, device_end) = UnixStream::pair().unwrap();
        console.add_port(name, device_end).unwrap();
        host_end
    });
    let mut driver = Driver::new(|bus| bus.add_console(console));
    driver.start();
    assert_eq!(driver.load(driver.structure_address(4) + 4, 4), 2);
    (0..8).for_each(|_| driver.submit(CONTROL_IN, &[], 4096));
    send_control(&mut driver, u32::MAX, 0, 1);
    assert_eq!(driver.pop_all_used(CONTROL_IN), [control(0, 1, 1), control(1, 1, 1)]);
    for (port, name) in [(0, "first"), (1, "second")] {
        send_control(&mut driver, port, 3, 1);
        let naming = [control(port, 7, 1), name.into()].concat();
        assert_eq!(driver.pop_all_used(CONTROL_IN), [control(port, 6, 1), naming]);
    }
    (driver, sockets)
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// Writes until both the socket and the queue are full, and returns what was written.
fn fill(driver: &mut Driver, queue: usize) -> Vec<u8> {
    let data = pattern(8 << 20);
    let mut chunks = data.chunks(32 << 10);
    let mut written = Vec::new();
    while driver.has_room(queue) {
        let chunk = chunks.next().expect("a host that does not read must hold the guest up");
        driver.submit(queue, chunk, 0);
        written.extend(chunk);
        driver.run_until_idle();
        driver.pop_all_used(queue);
    }
    written
}

#[test]
fn input_waits_until_the_guest_opens_the_port() {
    let (mut driver, [_first, mut second]) = probed_console();
    driver.submit(IN, &[], 4096);
    second.write_all(b"early").unwrap();
    driver.run_until_idle();
    assert_eq!(driver.pop_used(IN), None);
    send_control(&mut driver, 1, 6, 1);
    assert_eq!(driver.pop_used(IN).unwrap(), b"early");
    assert!(driver.interrupts().contains(&(IN as u32 + 1)));
}

#[test]
fn a_slow_guest_blocks_the_host_without_loss() {
    let (mut driver, [_first, mut second]) = probed_console();
    send_control(&mut driver, 1, 6, 1);
    second.set_nonblocking(true).unwrap();
    let data = pattern(4 << 20);
    let (mut sent, mut received, mut stalls) = (0, Vec::new(), 0);
    while received.len() < data.len() {
        match second.write(&data[sent..]) {
            Ok(count) => sent += count,
            Err(error) => stalls += usize::from(error.kind() == ErrorKind::WouldBlock),
        }
        driver.submit(IN, &[], 4096);
        driver.run_until_idle();
        received.extend(driver.pop_used(IN).unwrap());
    }
    assert!(received == data && stalls > 0);
}

#[test]
fn a_slow_host_blocks_the_guest_without_loss() {
    let (mut driver, [_first, mut second]) = probed_console();
    let written = fill(&mut driver, OUT);
    second.set_nonblocking(true).unwrap();
    let mut received = Vec::new();
    while received.len() < written.len() {
        let before = received.len();
        assert_eq!(second.read_to_end(&mut received).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert!(received.len() > before, "the port has stalled");
        driver.run_until_idle();
    }
    assert!(received == written);
    assert_eq!(driver.pop_all_used(OUT).len(), 64);
}

#[test]
fn draining_delivers_everything_even_after_a_reset() {
    for resets in [false, true] {
        let (mut driver, sockets) = probed_console();
        let written = [1, OUT].map(|queue| fill(&mut driver, queue));
        if resets {
            driver.store(driver.structure_address(1) + STATUS, 1, 0);
        }
        let bus = driver.bus.clone();
        let drain = std::thread::spawn(move || bus.drain());
        for (mut socket, written) in sockets.into_iter().zip(written).rev() {
            let mut received = Vec::new();
            socket.read_to_end(&mut received).unwrap();
            assert!(received == written);
        }
        drain.join().unwrap();
    }
}

#[test]
fn the_guest_sees_a_hangup_only_after_a_full_close() {
    let (mut driver, [_first, mut second]) = probed_console();
    send_control(&mut driver, 1, 6, 1);
    second.write_all(b"last").unwrap();
    second.shutdown(Shutdown::Write).unwrap();
    (0..3).for_each(|_| driver.submit(IN, &[], 2));
    driver.run_until_idle();
    assert_eq!(driver.pop_all_used(IN).concat(), b"last");
    assert_eq!(driver.pop_used(CONTROL_IN), None);

    second.shutdown(Shutdown::Both).unwrap();
    driver.run_until_idle();
    assert_eq!(driver.pop_all_used(CONTROL_IN), [control(1, 6, 0)]);
    driver.submit(OUT, b"unheard", 0);
    assert!(driver.pop_used(OUT).is_some());
    driver.bus.drain();
}

#[test]
fn invalid_and_repeated_control_messages_do_not_accumulate() {
    let (mut driver, _sockets) = probed_console();
    for round in 0..1000 {
        send_control(&mut driver, round % 5, round as u16 % 11, 1);
    }
    driver.submit(CONTROL_OUT, &[1, 2, 3], 0);
    driver.pop_all_used(CONTROL_IN);
    (0..32).for_each(|_| driver.submit(CONTROL_IN, &[], 4096));
    assert_eq!(driver.pop_all_used(CONTROL_IN).len(), 6);
}

#[test]
fn an_oversized_transmit_buffer_needs_a_reset() {
    let (mut driver, _sockets) = probed_console();
    let descriptor = Descriptor { address: 0, len: 30 << 20, flags: 0, next: 0 };
    driver.write_guest(driver.rings[OUT].table, descriptor.as_bytes());
    driver.add_available(OUT, 0);
    driver.notify(OUT);
    assert_ne!(driver.status() & NEEDS_RESET, 0);
}

#[test]
fn port_names_must_be_valid_and_unique() {
    let mut console = Console::new();
    let mut add = |name: &str| console.add_port(name, UnixStream::pair().unwrap().0);
    (0..31).for_each(|index| add(&index.to_string()).unwrap());
    for name in ["", "7", "two\nlines"] {
        assert!(matches!(add(name), Err(Error::PortName(_))), "{name:?}");
    }
    assert!(matches!(add("more"), Err(Error::TooManyPorts)));
    Driver::new(|bus| bus.add_console(console)).start();
}

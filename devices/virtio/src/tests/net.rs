//! virtio-net with the stream backend, and its egress filter.

use std::io::{ErrorKind, Read, Write};
use std::net::Ipv6Addr;
use std::os::unix::net::UnixStream;

use super::driver::Driver;
use crate::{Filter, Network};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const HEADER: usize = 12;

const PUBLIC: [u8; 4] = [192, 0, 2, 1];
const METADATA: [u8; 4] = [169, 254, 169, 254];
/// Offsets in a frame.
const ETHERTYPE: usize = 12;
const VERSION: usize = 14;
const FRAGMENT: usize = 20;
const PROTOCOL: usize = 23;
const DESTINATION: usize = 30;

/// A card whose backend is the returned socket, so no frame leaves the test.
fn card(filter: Filter) -> (Driver, UnixStream) {
    let (host_end, device_end) = UnixStream::pair().unwrap();
    let mut driver = Driver::new(|bus| {
        bus.add_network(Network::on_stream(device_end, [2; 6])?.with_filter(filter))
    });
    driver.start();
    (driver, host_end)
}

fn tcp(to: [u8; 4], port: u16) -> Vec<u8> {
    let ip = [0x08, 0, 0x45, 0, 0, 40, 0, 0, 0x40, 0, 64, 6, 0, 0, 10, 0, 2, 15];
    [&[2; ETHERTYPE][..], &ip, &to, &[0x80, 0], &port.to_be_bytes(), &[0; 16]].concat()
}

fn patched(mut frame: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    frame[at..][..bytes.len()].copy_from_slice(bytes);
    frame
}

#[track_caller]
fn assert_only_passes(filter: Filter, passed: &[Vec<u8>], dropped: &[Vec<u8>]) {
    let (mut driver, mut backend) = card(filter);
    backend.set_nonblocking(true).unwrap();
    for frame in dropped.iter().chain(passed) {
        driver.submit(TRANSMIT, &[&[0; HEADER], &frame[..]].concat(), 0);
        assert_eq!(driver.pop_all_used(TRANSMIT).len(), 1);
        let mut sent = Vec::new();
        assert_eq!(backend.read_to_end(&mut sent).unwrap_err().kind(), ErrorKind::WouldBlock);
        let expected = if passed.contains(frame) { framed(frame) } else { Vec::new() };
        assert_eq!(sent, expected, "{frame:x?}");
    }
}

fn framed(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

#[test]
fn frames_are_reassembled_from_partial_reads() {
    let (mut driver, mut backend) = card(Filter::default());
    let frames = [vec![1; 60], vec![2; 3000], vec![3; 1500]];
    (0..3).for_each(|_| driver.submit(RECEIVE, &[], 2000));
    for piece in frames.iter().flat_map(|it| framed(it)).collect::<Vec<_>>().chunks(31) {
        backend.write_all(piece).unwrap();
        driver.run_until_idle();
    }
    let received = driver.pop_all_used(RECEIVE);
    // The second does not fit.
    let bodies: Vec<_> = received.iter().map(|it| it.get(HEADER..).unwrap_or_default()).collect();
    assert_eq!(bodies, [&frames[0][..], &[], &frames[2]]);
}

#[test]
fn a_full_socket_blocks_transmission_without_loss() {
    let (mut driver, mut backend) = card(Filter::default());
    let frames: Vec<_> =
        (0..12).map(|number| [tcp(PUBLIC, 80), vec![number; 60_000]].concat()).collect();
    driver.submit(TRANSMIT, &[0; HEADER], 0);
    driver.submit(TRANSMIT, &[0; 70_000], 0);
    frames.iter().for_each(|it| driver.submit(TRANSMIT, &[&[0; HEADER], &it[..]].concat(), 0));
    assert!(driver.pop_all_used(TRANSMIT).len() < frames.len());
    for frame in frames {
        let mut bytes = vec![0; 4 + frame.len()];
        driver.run_until_idle();
        backend.read_exact(&mut bytes).unwrap();
        assert!(bytes == framed(&frame));
    }
}

#[test]
fn no_frame_reaches_a_link_local_address_or_the_hosts_loopback() {
    let tagged = |tag: [u8; 2]| {
        [&[2; ETHERTYPE][..], &tag, &[0, 1], &tcp(METADATA, 80)[ETHERTYPE..]].concat()
    };
    let ipv6 = |to: &str| {
        let header = [0x86, 0xDD, 0x60, 0, 0, 0, 0, 0, 59, 64];
        [&[2; ETHERTYPE][..], &header, &[0; 16], &to.parse::<Ipv6Addr>().unwrap().octets()].concat()
    };
    let neighbours = [PUBLIC, [169, 253, 255, 255], [169, 255, 0, 0], [10, 0, 2, 3], [255; 4]];
    let mut passed = neighbours.map(|to| tcp(to, 53)).to_vec();
    passed.push(patched(tcp(PUBLIC, 0), ETHERTYPE, &[0x08, 0x06]));

    let restricted = [METADATA, [169, 254, 0, 0], [169, 254, 255, 255], [100, 100, 100, 200]];
    let mut dropped = restricted.map(|to| tcp(to, 53)).to_vec();
    dropped.extend([[127, 0, 0, 1], [127, 9, 9, 9], [0; 4]].map(|to| tcp(to, 80)));
    dropped.extend([[0x81, 0], [0x88, 0xA8]].map(tagged));
    dropped.extend(["fe80::a9fe:a9fe", "fd00:ec2::254", "::ffff:169.254.169.254"].map(ipv6));
    for (at, bytes) in [(FRAGMENT, &[0x20, 0][..]), (FRAGMENT, &[0, 1]), (VERSION, &[0x46])] {
        dropped.push(patched(tcp(METADATA, 80), at, bytes));
    }
    dropped.extend([1, 17].map(|protocol| patched(tcp(METADATA, 80), PROTOCOL, &[protocol])));
    dropped.extend((1..DESTINATION + 4).map(|size| tcp(METADATA, 80)[..size].to_vec()));
    assert_only_passes(Filter::default(), &passed, &dropped);

    let link_local_on = Filter { link_local: true, ..Filter::default() };
    assert_only_passes(
        link_local_on,
        &restricted.map(|to| tcp(to, 80)),
        &[tcp([127, 0, 0, 1], 80)],
    );
}

#[test]
fn only_dns_reaches_a_link_local_name_server() {
    let dns = || tcp(METADATA, 53);
    let dropped = [
        tcp(METADATA, 80),
        tcp([169, 254, 169, 253], 53),
        patched(dns(), PROTOCOL, &[1]),
        // In each of these, what looks like the port is not.
        patched(dns(), VERSION, &[0x46]),
        patched(dns(), FRAGMENT, &[0, 1]),
        patched(dns(), FRAGMENT, &[0x20, 0]),
    ];
    let filter = Filter { name_servers: vec![METADATA.into()], ..Filter::default() };
    assert_only_passes(filter, &[dns(), patched(dns(), PROTOCOL, &[17])], &dropped);
}

#[test]
fn the_guest_cannot_change_a_frame_after_the_filter() {
    let (mut driver, mut backend) = card(Filter::default());
    let frame = [tcp(PUBLIC, 80), vec![0; 60_000]].concat();
    // Fill the socket, so that the last frame popped stays buffered in the device.
    let mut addresses = Vec::new();
    while driver.pop_all_used(TRANSMIT).len() == usize::from(!addresses.is_empty()) {
        // The writable buffer is empty, so its address is also that of the frame.
        addresses.push(driver.add_request(TRANSMIT, &[&[0; HEADER], &frame[..]].concat(), 0).0);
        driver.notify(TRANSMIT);
    }
    for address in addresses.iter().map(|address| address + (HEADER + DESTINATION) as u64) {
        assert_eq!(driver.read_guest::<[u8; 4]>(address), PUBLIC);
        driver.write_guest(address, &METADATA);
    }
    for _ in 1..addresses.len() {
        let mut bytes = vec![0; 4 + frame.len()];
        driver.run_until_idle();
        backend.read_exact(&mut bytes).unwrap();
        assert!(bytes == framed(&frame));
    }
    driver.run_until_idle();
    backend.set_nonblocking(true).unwrap();
    assert_eq!(backend.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

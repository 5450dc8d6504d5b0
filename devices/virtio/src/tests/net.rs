//! Frames between the queues and a stream.

use std::io::{ErrorKind, Read, Write};
use std::net::Ipv6Addr;
use std::os::unix::net::UnixStream;

use super::driver::Driver;
use crate::{Filter, Network};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const HEADER: usize = 12;

const ELSEWHERE: [u8; 4] = [192, 0, 2, 1];
const METADATA: [u8; 4] = [169, 254, 169, 254];
/// Offsets in a frame.
const ETHERTYPE: usize = 12;
const VERSION: usize = 14;
const FRAGMENT: usize = 20;
const PROTOCOL: usize = 23;
const DESTINATION: usize = 30;

/// The socket stands for the back end, so no frame here goes further.
fn card(filter: Filter) -> (Driver, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut driver =
        Driver::new(|bus| bus.add_network(Network::on_stream(theirs, [2; 6])?.with_filter(filter)));
    driver.start();
    (driver, ours)
}

fn tcp(to: [u8; 4], port: u16) -> Vec<u8> {
    let ip = [0x08, 0, 0x45, 0, 0, 40, 0, 0, 0x40, 0, 64, 6, 0, 0, 10, 0, 2, 15];
    [&[2; ETHERTYPE][..], &ip, &to, &[0x80, 0], &port.to_be_bytes(), &[0; 16]].concat()
}

fn with(mut frame: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    frame[at..][..bytes.len()].copy_from_slice(bytes);
    frame
}

#[track_caller]
fn assert_only_passes(filter: Filter, passed: &[Vec<u8>], dropped: &[Vec<u8>]) {
    let (mut driver, mut wire) = card(filter);
    wire.set_nonblocking(true).unwrap();
    for frame in dropped.iter().chain(passed) {
        driver.submit(TRANSMIT, &[&[0; HEADER], &frame[..]].concat(), 0);
        assert_eq!(driver.collect_all(TRANSMIT).len(), 1);
        let mut sent = Vec::new();
        assert_eq!(wire.read_to_end(&mut sent).unwrap_err().kind(), ErrorKind::WouldBlock);
        let expected = if passed.contains(frame) { framed(frame) } else { Vec::new() };
        assert_eq!(sent, expected, "{frame:x?}");
    }
}

fn framed(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

#[test]
fn frames_arrive_whole_however_the_stream_is_cut() {
    let (mut driver, mut wire) = card(Filter::default());
    let frames = [vec![1; 60], vec![2; 3000], vec![3; 1500]];
    (0..3).for_each(|_| driver.submit(RECEIVE, &[], 2000));
    for piece in frames.iter().flat_map(|it| framed(it)).collect::<Vec<_>>().chunks(31) {
        wire.write_all(piece).unwrap();
        driver.settle();
    }
    let received = driver.collect_all(RECEIVE);
    // The second does not fit.
    let bodies: Vec<_> = received.iter().map(|it| it.get(HEADER..).unwrap_or_default()).collect();
    assert_eq!(bodies, [&frames[0][..], &[], &frames[2]]);
}

#[test]
fn a_full_socket_holds_frames_up_and_loses_none() {
    let (mut driver, mut wire) = card(Filter::default());
    let frames: Vec<_> =
        (0..12).map(|number| [tcp(ELSEWHERE, 80), vec![number; 60_000]].concat()).collect();
    driver.submit(TRANSMIT, &[0; HEADER], 0);
    driver.submit(TRANSMIT, &[0; 70_000], 0);
    frames.iter().for_each(|it| driver.submit(TRANSMIT, &[&[0; HEADER], &it[..]].concat(), 0));
    assert!(driver.collect_all(TRANSMIT).len() < frames.len());
    for frame in frames {
        let mut bytes = vec![0; 4 + frame.len()];
        driver.settle();
        wire.read_exact(&mut bytes).unwrap();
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
    let neighbours = [ELSEWHERE, [169, 253, 255, 255], [169, 255, 0, 0], [10, 0, 2, 3], [255; 4]];
    let mut passed = neighbours.map(|to| tcp(to, 53)).to_vec();
    passed.push(with(tcp(ELSEWHERE, 0), ETHERTYPE, &[0x08, 0x06]));

    let guarded = [METADATA, [169, 254, 0, 0], [169, 254, 255, 255], [100, 100, 100, 200]];
    let mut dropped = guarded.map(|to| tcp(to, 53)).to_vec();
    dropped.extend([[127, 0, 0, 1], [127, 9, 9, 9], [0; 4]].map(|to| tcp(to, 80)));
    dropped.extend([[0x81, 0], [0x88, 0xA8]].map(tagged));
    dropped.extend(["fe80::a9fe:a9fe", "fd00:ec2::254", "::ffff:169.254.169.254"].map(ipv6));
    for (at, bytes) in [(FRAGMENT, &[0x20, 0][..]), (FRAGMENT, &[0, 1]), (VERSION, &[0x46])] {
        dropped.push(with(tcp(METADATA, 80), at, bytes));
    }
    dropped.extend([1, 17].map(|protocol| with(tcp(METADATA, 80), PROTOCOL, &[protocol])));
    dropped.extend((1..DESTINATION + 4).map(|size| tcp(METADATA, 80)[..size].to_vec()));
    assert_only_passes(Filter::default(), &passed, &dropped);

    let asked = Filter { link_local: true, ..Filter::default() };
    assert_only_passes(asked, &guarded.map(|to| tcp(to, 80)), &[tcp([127, 0, 0, 1], 80)]);
}

#[test]
fn a_link_local_name_server_of_the_hosts_answers_dns_and_nothing_else() {
    let dns = || tcp(METADATA, 53);
    let dropped = [
        tcp(METADATA, 80),
        tcp([169, 254, 169, 253], 53),
        with(dns(), PROTOCOL, &[1]),
        // In each of these, what looks like the port is not.
        with(dns(), VERSION, &[0x46]),
        with(dns(), FRAGMENT, &[0, 1]),
        with(dns(), FRAGMENT, &[0x20, 0]),
    ];
    let filter = Filter { name_servers: vec![METADATA.into()], ..Filter::default() };
    assert_only_passes(filter, &[dns(), with(dns(), PROTOCOL, &[17])], &dropped);
}

#[test]
fn a_frame_that_the_guest_changes_after_the_check_goes_out_as_it_was() {
    let (mut driver, mut wire) = card(Filter::default());
    let frame = [tcp(ELSEWHERE, 80), vec![0; 60_000]].concat();
    // The socket fills, so the last that is taken waits inside the card.
    let mut places = Vec::new();
    while driver.collect_all(TRANSMIT).len() == usize::from(!places.is_empty()) {
        // With no room for an answer, the input begins at that address.
        places.push(driver.offer(TRANSMIT, &[&[0; HEADER], &frame[..]].concat(), 0).0);
        driver.notify(TRANSMIT);
    }
    for place in places.iter().map(|place| place + (HEADER + DESTINATION) as u64) {
        assert_eq!(driver.peek::<[u8; 4]>(place), ELSEWHERE);
        driver.poke(place, &METADATA);
    }
    for _ in 1..places.len() {
        let mut bytes = vec![0; 4 + frame.len()];
        driver.settle();
        wire.read_exact(&mut bytes).unwrap();
        assert!(bytes == framed(&frame));
    }
    driver.settle();
    wire.set_nonblocking(true).unwrap();
    assert_eq!(wire.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

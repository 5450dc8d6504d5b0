//! Frames between the queues and a stream.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::driver::Driver;
use crate::Network;

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const HEADER: usize = 12;

fn card() -> (Driver, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut driver = Driver::new(|bus| bus.add_network(Network::on_stream(theirs, [2; 6])?));
    driver.start();
    (driver, ours)
}

fn framed(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

#[test]
fn frames_arrive_whole_however_the_stream_is_cut() {
    let (mut driver, mut wire) = card();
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
    let (mut driver, mut wire) = card();
    let frames: Vec<_> = (0..12).map(|number| vec![number; 60_000]).collect();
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

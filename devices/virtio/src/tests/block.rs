//! A disk, and what a guest cannot do to it.

use std::fs;

use tempfile::NamedTempFile;
use zerocopy::IntoBytes;

use super::driver::{Driver, NEEDS_RESET};
use crate::{Access, Block};

const READ: u64 = 0;
const WRITE: u64 = 1;
const FLUSH: u64 = 4;
const IDENTIFY: u64 = 8;

/// A disk of four sectors, each full of its own number, and a few bytes more.
fn disk(access: Access) -> (Driver, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, (0..4 * 512 + 9).map(|at| (at / 512) as u8).collect::<Vec<_>>()).unwrap();
    let mut driver = Driver::new(|bus| bus.add_disk(Block::open(file.path(), access, "serial")?));
    driver.start();
    (driver, file)
}

/// The output, and the status.
fn ask(driver: &mut Driver, kind: u64, sector: u64, input: &[u8], room: usize) -> (Vec<u8>, u8) {
    let (output, _) = driver.offer(0, &[[kind, sector].as_bytes(), input].concat(), room + 1);
    driver.notify(0);
    let mut answer = driver.collect(0).unwrap();
    answer.pop();
    (answer, driver.peek(output + room as u64))
}

#[test]
fn sectors_are_read_and_written() {
    let (mut driver, file) = disk(Access::ReadWrite);
    assert_eq!(driver.load(driver.structure(4), 4), 4);
    assert_eq!(ask(&mut driver, WRITE, 3, &[7; 512], 0), (vec![], 0));
    assert_eq!(ask(&mut driver, FLUSH, 0, &[], 0), (vec![], 0));
    assert_eq!(ask(&mut driver, READ, 2, &[], 1024), ([[2; 512], [7; 512]].concat(), 0));
    assert_eq!(fs::read(file).unwrap()[3 * 512..], [&[7; 512][..], &[4; 9]].concat());
    assert!(ask(&mut driver, IDENTIFY, 0, &[], 20).0.starts_with(b"serial\0"));
    assert_eq!(ask(&mut driver, 99, 0, &[], 0).1, 2);
}

#[test]
fn nothing_outside_the_disk_or_on_a_read_only_one_changes() {
    let beyond = [(4, 512), (3, 1024), (0, 100), (1 << 55, 512), (u64::MAX, 512)];
    for (access, requests) in [(Access::ReadWrite, &beyond[..]), (Access::ReadOnly, &[(0, 512)])] {
        let (mut driver, file) = disk(access);
        let before = fs::read(&file).unwrap();
        for &(sector, len) in requests {
            assert_eq!(ask(&mut driver, WRITE, sector, &vec![9; len], 0).1, 1, "{sector} {len}");
        }
        for (sector, len) in beyond {
            assert_eq!(ask(&mut driver, READ, sector, &[], len), (vec![], 1), "{sector} {len}");
        }
        assert_eq!(fs::read(&file).unwrap(), before);
    }
}

#[test]
fn a_request_without_a_status_breaks_the_device() {
    let (mut driver, _file) = disk(Access::ReadWrite);
    driver.submit(0, &[0; 16], 0);
    assert_ne!(driver.status() & NEEDS_RESET, 0);
}

#[test]
fn only_readers_share_a_disk() {
    let (_driver, file) = disk(Access::ReadOnly);
    assert!(Block::open(file.path(), Access::ReadOnly, "").is_ok());
    let error = Block::open(file.path(), Access::ReadWrite, "").err().unwrap();
    assert!(format!("{error:?}").contains("another guest is using it"));
}

#[test]
fn the_hosts_failure_is_reported_once_and_the_guests_mistake_never() {
    let (file, (sender, reports)) = (NamedTempFile::new().unwrap(), std::sync::mpsc::channel());
    file.as_file().set_len(1024).unwrap();
    let disk = Block::open(file.path(), Access::ReadWrite, "").unwrap();
    let disk = disk.on_failure(move |action, error| sender.send((action, error.kind())).unwrap());
    let mut driver = Driver::new(|bus| bus.add_disk(disk));
    driver.start();
    assert_eq!(ask(&mut driver, WRITE, 2, &[0; 512], 0).1, 1);
    file.as_file().set_len(0).unwrap();
    (0..3).for_each(|_| assert_eq!(ask(&mut driver, READ, 0, &[], 512).1, 1));
    assert!(reports.try_iter().eq([("read", std::io::ErrorKind::UnexpectedEof)]));
}

//! File locks. The reference is the host's kernel, given the same operations on a second file.

use std::fs::{self, File};

use fuse::opcode::*;
use fuse::*;
use parking_lot::MutexGuard;
use proptest::prelude::*;
use rustix::io::{Errno, Result};
use tempfile::{TempDir, tempdir};
use zerocopy::{FromBytes, IntoBytes};

use super::client::{Mount, REQUESTS, ROOT, encode_request};
use crate::Access;
use crate::fs::lock::ofd::{find_lock, set_lock};
use crate::fs::lock::ranges::{ByteRange, LockType};
use crate::tests::seeded;

const EXCLUSIVE: Option<LockType> = Some(LockType::Exclusive);

/// A file that the guest has open.
struct Fixture {
    _guard: MutexGuard<'static, ()>,
    directory: TempDir,
    mount: Mount,
    nodeid: u64,
    open: OpenOut,
}

impl Fixture {
    fn new(name: &str) -> Self {
        let _guard = super::CHILD_PROCESS.lock();
        let directory = tempdir().unwrap();
        let mut mount = Mount::new(&directory, Access::ReadWrite);
        let CreateOut { entry, open } = mount.create(ROOT, name, 0o644).unwrap();
        Self { _guard, directory, mount, nodeid: entry.nodeid, open }
    }

    fn open_on_host(&self, name: &str) -> File {
        let mut options = File::options();
        options.read(true).append(true).create(true).open(self.directory.path().join(name)).unwrap()
    }

    fn request(
        &self,
        opcode: u32,
        owner: u64,
        kind: Option<LockType>,
        range: ByteRange,
    ) -> Vec<u8> {
        let lock = FileLock {
            start: range.start,
            end: range.end - 1,
            kind: LockType::to_raw(kind),
            pid: 1,
        };
        let args = LockIn { fh: self.open.fh, owner, lock, ..<_>::default() };
        encode_request(opcode, self.nodeid, &[args.as_bytes()])
    }

    fn lock(&mut self, owner: u64, kind: Option<LockType>, range: ByteRange) -> Result<()> {
        self.mount.transact(&self.request(SETLK, owner, kind, range), 0).map(drop)
    }

    fn submit_setlkw(&mut self, owner: u64, range: ByteRange) {
        self.mount.driver.submit(REQUESTS, &self.request(SETLKW, owner, EXCLUSIVE, range), 16);
    }

    /// The errno of each reply that has arrived.
    fn replies(&mut self) -> Vec<i32> {
        self.mount.driver.run_until_idle();
        let replies = self.mount.driver.pop_all_used(REQUESTS);
        replies.iter().map(|it| -OutHeader::read_from_bytes(it).unwrap().error).collect()
    }
}

fn byte(at: u64) -> ByteRange {
    ByteRange::new(at, at).unwrap()
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn guest_and_host_locks_behave_as_the_host_kernels_do(
        steps in prop::collection::vec((0..4_usize, 0..3_u32, 0..12_u64, 0..6_u64), 60),
    ) {
        let mut fixture = Fixture::new("file");
        let references = [(); 5].map(|()| fixture.open_on_host("reference"));
        let [host, observer] = [(); 2].map(|()| fixture.open_on_host("file"));
        for (owner, kind, start, len) in steps {
            let kind = LockType::from_raw(kind).unwrap();
            let end = if len == 0 { ByteRange::WHOLE.end } else { start + len };
            let range = ByteRange { start, end };
            let outcome = match owner {
                3 => set_lock(&host, kind, range),
                _ => fixture.lock(owner as u64, kind, range),
            };
            prop_assert_eq!(outcome, set_lock(&references[owner], kind, range));
            for at in 0..18 {
                let conflict = |file| find_lock(file, LockType::Exclusive, byte(at)).unwrap();
                let held = |file| conflict(file).map(|it| it.0);
                prop_assert_eq!(held(&observer), held(&references[4]));
            }
        }
    }
}

#[test]
fn waiters_are_limited_and_do_not_block_other_requests() {
    let mut fixture = Fixture::new("file");
    let host = fixture.open_on_host("file");
    set_lock(&host, EXCLUSIVE, ByteRange::WHOLE).unwrap();
    (0..257).for_each(|owner| fixture.submit_setlkw(owner, byte(owner)));
    assert_eq!(fixture.replies(), [libc::ENOLCK]);
    fixture.mount.attr(ROOT).unwrap();

    drop(host);
    let mut replies = Vec::new();
    while replies.len() < 256 {
        fixture.mount.driver.wait_for_event();
        replies.extend(fixture.replies());
    }
    assert_eq!(replies, [0; 256]);
}

#[test]
fn a_deadlock_is_detected() {
    let mut fixture = Fixture::new("file");
    (0..2).for_each(|owner| fixture.lock(owner, EXCLUSIVE, byte(owner)).unwrap());
    (0..2).for_each(|owner| fixture.submit_setlkw(owner, byte(1 - owner)));
    assert_eq!(fixture.replies(), [libc::EDEADLK]);
    let flush = FlushIn { lock_owner: 1, ..<_>::default() };
    fixture.mount.call::<()>(FLUSH, fixture.nodeid, &[flush.as_bytes()]).unwrap();
    assert_eq!(fixture.replies(), [0]);
}

#[test]
fn locks_are_limited_and_released_by_a_reset() {
    let mut fixture = Fixture::new("file");
    let refused = (0..).find(|at| fixture.lock(1, EXCLUSIVE, byte(2 * at)) == Err(Errno::NOLCK));
    assert_eq!(refused, Some(4096));
    let host = fixture.open_on_host("file");
    assert_eq!(set_lock(&host, EXCLUSIVE, ByteRange::WHOLE), Err(Errno::AGAIN));
    fixture.mount.driver.bus.reset();
    assert_eq!(set_lock(&host, EXCLUSIVE, ByteRange::WHOLE), Ok(()));
}

#[test]
fn locks_on_an_sqlite_shm_file_exclude_the_other_side() {
    let (mut fixture, shared) = (Fixture::new("db-shm"), Some(LockType::Shared));
    let host = fixture.open_on_host("db-shm");
    (0..2).for_each(|owner| fixture.lock(owner, shared, byte(128)).unwrap());
    for owner in 0..2 {
        assert_eq!(set_lock(&host, shared, byte(128)), Err(Errno::AGAIN));
        fixture.lock(owner, None, ByteRange::WHOLE).unwrap();
    }
    set_lock(&host, shared, byte(128)).unwrap();
    assert_eq!(fixture.lock(0, shared, byte(128)), Err(Errno::AGAIN));
}

#[test]
fn without_an_agent_locking_a_stale_file_is_estale() {
    let mut fixture = Fixture::new("file");
    fs::write(fixture.directory.path().join("file"), "the host's").unwrap();
    assert_eq!(fixture.lock(1, EXCLUSIVE, ByteRange::WHOLE), Err(Errno::STALE));
    assert_eq!(set_lock(fixture.open_on_host("file"), EXCLUSIVE, ByteRange::WHOLE), Ok(()));
}

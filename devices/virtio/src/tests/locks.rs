//! Locks. The judge is the host's kernel, asked for the same on another file.

use std::fs::{self, File};
use std::time::Duration;

use fuse::opcode::*;
use fuse::*;
use proptest::prelude::*;
use rustix::io::{Errno, Result};
use tempfile::{TempDir, tempdir};
use zerocopy::{FromBytes, IntoBytes};

use super::fuse::{Mount, REQUESTS, ROOT, message};
use super::seeded;
use crate::Access;
use crate::fs::ranges::{Kind, Span};
use crate::fs::system::{find_lock, set_lock};

const EXCLUSIVE: Option<Kind> = Some(Kind::Exclusive);

/// A file that the guest has open.
struct Scene {
    directory: TempDir,
    mount: Mount,
    node: u64,
    open: OpenOut,
}

impl Scene {
    fn new(name: &str) -> Self {
        let directory = tempdir().unwrap();
        let mut mount = Mount::new(&directory, Access::ReadWrite);
        let CreateOut { entry, open } = mount.create(ROOT, name, 0o644).unwrap();
        Self { directory, mount, node: entry.node, open }
    }

    fn on_host(&self, name: &str) -> File {
        let mut options = File::options();
        options.read(true).append(true).create(true).open(self.directory.path().join(name)).unwrap()
    }

    fn request(&self, opcode: u32, owner: u64, kind: Option<Kind>, span: Span) -> Vec<u8> {
        let lock =
            FileLock { start: span.start, end: span.end - 1, kind: Kind::to_raw(kind), pid: 1 };
        let args = LockIn { handle: self.open.handle, owner, lock, ..<_>::default() };
        message(opcode, self.node, &[args.as_bytes()])
    }

    fn lock(&mut self, owner: u64, kind: Option<Kind>, span: Span) -> Result<()> {
        self.mount.exchange(&self.request(SETLK, owner, kind, span), 0).map(drop)
    }

    fn begin_to_wait(&mut self, owner: u64, span: Span) {
        self.mount.driver.submit(REQUESTS, &self.request(SETLKW, owner, EXCLUSIVE, span), 16);
    }

    /// The errors in the answers that have come.
    fn answers(&mut self) -> Vec<i32> {
        self.mount.driver.settle();
        let answers = self.mount.driver.collect_all(REQUESTS);
        answers.iter().map(|it| -OutHeader::read_from_bytes(it).unwrap().error).collect()
    }
}

fn byte(at: u64) -> Span {
    Span::new(at, at).unwrap()
}

proptest! {
    #![proptest_config(seeded(30))]

    #[test]
    fn three_owners_and_the_host_get_what_the_kernel_would_give(
        steps in prop::collection::vec((0..4_usize, 0..3_u32, 0..12_u64, 0..6_u64), 60),
    ) {
        let mut scene = Scene::new("file");
        let twins = [(); 5].map(|()| scene.on_host("twin"));
        let [host, observer] = [(); 2].map(|()| scene.on_host("file"));
        for (owner, kind, start, len) in steps {
            let kind = Kind::from_raw(kind).unwrap();
            let span = Span { start, end: if len == 0 { Span::WHOLE.end } else { start + len } };
            let outcome = match owner {
                3 => set_lock(&host, kind, span),
                _ => scene.lock(owner as u64, kind, span),
            };
            prop_assert_eq!(outcome, set_lock(&twins[owner], kind, span));
            for at in 0..18 {
                let held = |file| find_lock(file, Kind::Exclusive, byte(at)).unwrap().map(|it| it.0);
                prop_assert_eq!(held(&observer), held(&twins[4]));
            }
        }
    }
}

#[test]
fn waiters_are_bounded_and_hold_nothing_up() {
    let mut scene = Scene::new("file");
    let host = scene.on_host("file");
    set_lock(&host, EXCLUSIVE, Span::WHOLE).unwrap();
    (0..257).for_each(|owner| scene.begin_to_wait(owner, byte(owner)));
    assert_eq!(scene.answers(), [libc::ENOLCK]);
    scene.mount.attr(ROOT).unwrap();

    drop(host);
    let mut answers = Vec::new();
    let deadline = std::time::Instant::now() + Duration::from_secs(20);
    while answers.len() < 256 && std::time::Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
        answers.extend(scene.answers());
    }
    assert_eq!(answers, [0; 256]);
}

#[test]
fn a_circle_of_waiters_is_refused() {
    let mut scene = Scene::new("file");
    (0..2).for_each(|owner| scene.lock(owner, EXCLUSIVE, byte(owner)).unwrap());
    (0..2).for_each(|owner| scene.begin_to_wait(owner, byte(1 - owner)));
    assert_eq!(scene.answers(), [libc::EDEADLK]);
    let flush = FlushIn { lock_owner: 1, ..<_>::default() };
    scene.mount.call::<()>(FLUSH, scene.node, &[flush.as_bytes()]).unwrap();
    assert_eq!(scene.answers(), [0]);
}

#[test]
fn ranges_are_bounded_and_end_with_a_reset() {
    let mut scene = Scene::new("file");
    let refused = (0..).find(|at| scene.lock(1, EXCLUSIVE, byte(2 * at)) == Err(Errno::NOLCK));
    assert_eq!(refused, Some(4096));
    let host = scene.on_host("file");
    assert_eq!(set_lock(&host, EXCLUSIVE, Span::WHOLE), Err(Errno::AGAIN));
    scene.mount.driver.bus.reset();
    assert_eq!(set_lock(&host, EXCLUSIVE, Span::WHOLE), Ok(()));
}

#[test]
fn one_side_at_a_time_has_a_databases_shared_memory() {
    let (mut scene, shared) = (Scene::new("db-shm"), Some(Kind::Shared));
    let host = scene.on_host("db-shm");
    (0..2).for_each(|owner| scene.lock(owner, shared, byte(128)).unwrap());
    for owner in 0..2 {
        assert_eq!(set_lock(&host, shared, byte(128)), Err(Errno::AGAIN));
        scene.lock(owner, None, Span::WHOLE).unwrap();
    }
    set_lock(&host, shared, byte(128)).unwrap();
    assert_eq!(scene.lock(0, shared, byte(128)), Err(Errno::AGAIN));
}

#[test]
fn a_guest_without_an_agent_cannot_lock_what_it_has_cached_wrongly() {
    let mut scene = Scene::new("file");
    fs::write(scene.directory.path().join("file"), "the host's").unwrap();
    assert_eq!(scene.lock(1, EXCLUSIVE, Span::WHOLE), Err(Errno::STALE));
    assert_eq!(set_lock(scene.on_host("file"), EXCLUSIVE, Span::WHOLE), Ok(()));
}

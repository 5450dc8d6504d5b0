//! What a hostile guest cannot do to a share.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use fuse::opcode::*;
use fuse::*;
use proptest::prelude::*;
use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;
use tempfile::{TempDir, tempdir};
use zerocopy::IntoBytes;

use super::fuse::{Mount, REQUESTS, ROOT, message, text};
use super::seeded;
use crate::{Access, Error, FileSystem};

/// A share with links to the secret that lies beside it.
struct Scene {
    top: TempDir,
    mount: Mount,
}

impl Scene {
    fn new(access: Access) -> Self {
        let top = tempdir().unwrap();
        let path = |name| top.path().join(name);
        fs::create_dir_all(path("share/directory")).unwrap();
        fs::create_dir(path("outside")).unwrap();
        fs::write(path("outside/secret"), "classified").unwrap();
        fs::write(path("share/file"), "public").unwrap();
        symlink(path("outside"), path("share/to-directory")).unwrap();
        symlink("../outside/secret", path("share/to-file")).unwrap();
        symlink("../outside/new", path("share/to-nothing")).unwrap();
        Self { mount: Mount::new(path("share"), access), top }
    }

    /// Everything about the files under `name` that a change would show in.
    fn survey(&self, name: &str) -> Vec<(PathBuf, [i64; 6])> {
        let (mut pending, mut found) = (vec![self.top.path().join(name)], Vec::new());
        while let Some(path) = pending.pop() {
            let it = fs::symlink_metadata(&path).unwrap();
            if it.is_dir() {
                pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            }
            let [mode, uid, size, links] =
                [it.mode().into(), it.uid().into(), it.len(), it.nlink()];
            let facts =
                [mode as i64, uid as i64, size as i64, links as i64, it.mtime(), it.ctime_nsec()];
            found.push((path, facts));
        }
        found.sort();
        found
    }
}

#[test]
fn a_name_is_one_step_down() {
    let mut scene = Scene::new(Access::ReadWrite);
    let absolute = scene.top.path().join("outside/secret");
    for name in ["", ".", "..", "../outside", "directory/", absolute.to_str().unwrap()] {
        let mount = &mut scene.mount;
        let refusals = [
            mount.lookup(ROOT, name).err(),
            mount.create(ROOT, name, 0o600).err(),
            mount.call::<()>(UNLINK, ROOT, &[&text(name)]).err(),
            mount.rename((ROOT, "file"), (ROOT, name), 0).err(),
            mount.rename((ROOT, name), (ROOT, "file"), 0).err(),
        ];
        assert_eq!(refusals, [Some(Errno::INVAL); 5], "{name:?}");
    }
    assert_eq!(scene.mount.lookup(ROOT, &"x".repeat(256)).unwrap_err(), Errno::NAMETOOLONG);
}

#[test]
fn the_host_never_follows_a_link() {
    let mut scene = Scene::new(Access::ReadWrite);
    let before = scene.survey("outside");
    let mount = &mut scene.mount;
    let [to_directory, to_file] = ["to-directory", "to-file"].map(|name| mount.walk(name));
    assert_eq!(mount.exchange(&message(READLINK, to_file, &[]), 99).unwrap(), b"../outside/secret");
    assert_eq!(mount.lookup(to_directory, "secret").unwrap_err(), Errno::NOTDIR);
    assert_eq!(mount.create(to_directory, "new", 0o600).unwrap_err(), Errno::NOTDIR);
    assert_eq!(mount.list(READDIR, to_directory).unwrap_err(), Errno::NOTDIR);
    assert_eq!(mount.open(to_file, libc::O_RDWR | libc::O_TRUNC).unwrap_err(), Errno::ACCESS);
    assert_eq!(mount.read(to_file, 0, 99), Err(Errno::ACCESS));
    assert_eq!(mount.create(ROOT, "to-nothing", 0o600).unwrap_err(), Errno::ACCESS);

    let new = SetattrIn { mode: 0o777, seconds: [5; 3], ..<_>::default() };
    assert!(mount.set(to_file, Changes::new().with_mode(true), new).is_err());
    assert!(mount.set(to_file, Changes::new().with_size(true), new).is_err());
    assert_eq!(mount.set(to_file, Changes::new().with_mtime(true), new).unwrap().seconds[1], 5);
    let link: EntryOut = mount.call(LINK, ROOT, &[to_file.as_bytes(), &text("hard")]).unwrap();
    assert_eq!(link.node, to_file);
    assert_eq!(scene.survey("outside"), before);
}

#[test]
fn a_link_put_in_the_place_of_a_known_file_is_not_followed() {
    let mut scene = Scene::new(Access::ReadWrite);
    let mount = &mut scene.mount;
    let [file, directory] = ["file", "directory"].map(|name| mount.walk(name));
    let path = |name| scene.top.path().join("share").join(name);
    fs::rename(path("to-file"), path("file")).unwrap();
    fs::remove_dir(path("directory")).unwrap();
    fs::rename(path("to-directory"), path("directory")).unwrap();
    assert_eq!(mount.read(file, 0, 99), Err(Errno::STALE));
    assert_eq!(mount.lookup(directory, "secret").unwrap_err(), Errno::STALE);
}

#[test]
fn moves_on_the_host_cannot_make_a_directory_its_own_ancestor() {
    let mut scene = Scene::new(Access::ReadWrite);
    let path = |name| scene.top.path().join("share").join(name);
    fs::create_dir(path("directory/inner")).unwrap();
    let inner = scene.mount.walk("directory/inner");
    scene.mount.attr(inner).unwrap();
    fs::rename(path("directory/inner"), path("inner")).unwrap();
    fs::rename(path("directory"), path("inner/directory")).unwrap();
    assert_eq!(scene.mount.lookup(inner, "directory").unwrap_err(), Errno::LOOP);
    assert_ne!(scene.mount.walk("inner/directory"), 0);
}

#[test]
fn fifos_and_sockets_are_not_opened_nor_devices_and_setuid_programs_made() {
    let Scene { top, mut mount } = Scene::new(Access::ReadWrite);
    rustix::fs::mknodat(CWD, top.path().join("share/fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let _listener = UnixListener::bind(top.path().join("share/socket")).unwrap();
    for name in ["fifo", "socket"] {
        let node = mount.walk(name);
        assert_eq!(mount.open(node, libc::O_RDWR).unwrap_err(), Errno::ACCESS);
        assert_eq!(mount.read(node, 0, 1), Err(Errno::ACCESS));
        assert_eq!(mount.create(ROOT, name, 0o600).unwrap_err(), Errno::ACCESS);
    }
    for kind in [libc::S_IFCHR, libc::S_IFBLK] {
        let device = MknodIn { mode: kind | 0o600, ..<_>::default() };
        let made = mount.call::<EntryOut>(MKNOD, ROOT, &[device.as_bytes(), &text("device")]);
        assert_eq!(made.unwrap_err(), Errno::PERM);
    }
    assert_eq!(mount.rename((ROOT, "file"), (ROOT, "x"), libc::RENAME_WHITEOUT), Err(Errno::INVAL));

    let program = mount.create(ROOT, "program", 0o6755).unwrap().entry;
    let new = SetattrIn { mode: 0o6700, ..<_>::default() };
    let changed = mount.set(program.node, Changes::new().with_mode(true), new).unwrap();
    assert_eq!([program.attr.mode, changed.mode], [0o100_755, 0o100_700]);
}

#[test]
fn a_writable_part_gives_no_hold_on_the_rest() {
    let scene = Scene::new(Access::ReadOnly);
    let path = |name| scene.top.path().join(name);
    fs::hard_link(path("share/file"), path("twin")).unwrap();
    let mut file_system = FileSystem::with_agent("share", scene.top.path()).unwrap();
    file_system.allow_writes(&path("share")).unwrap();
    file_system.graft_text(&path("share/to-file"), "grafted").unwrap();
    let (before, mut mount) = (scene.survey("outside"), Mount::of(file_system));
    let [share, outside, secret, twin, file, graft] =
        ["share", "outside", "outside/secret", "twin", "share/file", "share/to-file"]
            .map(|it| mount.walk(it));
    let attribute = SetxattrIn { size: 1, flags: 0 };
    let refusals = [
        mount.create(outside, "new", 0o600).err(),
        mount.open(secret, libc::O_RDONLY | libc::O_TRUNC).err(),
        mount.open(secret, libc::O_WRONLY).err(),
        mount.open(twin, libc::O_WRONLY).err(),
        mount.open(graft, libc::O_WRONLY).err(),
        mount.set(secret, Changes::new().with_mode(true), SetattrIn::default()).err(),
        mount.call::<()>(SETXATTR, secret, &[attribute.as_bytes(), &text("user.a"), b"x"]).err(),
        mount.call::<EntryOut>(LINK, share, &[secret.as_bytes(), &text("link")]).err(),
        mount.rename((outside, "secret"), (share, "moved"), 0).err(),
        mount.rename((share, "file"), (outside, "secret"), libc::RENAME_EXCHANGE).err(),
        mount.rename((ROOT, "share"), (ROOT, "moved"), 0).err(),
    ];
    assert_eq!(refusals, [Some(Errno::ROFS); 11]);
    assert_eq!(scene.survey("outside"), before);
    assert_eq!(mount.call::<()>(UNLINK, share, &[&text("to-file")]), Err(Errno::BUSY));
    assert_eq!(mount.read(graft, 0, 99).unwrap(), b"grafted");
    mount.open(file, libc::O_WRONLY).unwrap();
    for name in ["security.capability", "trusted.a", "system.posix_acl_access"] {
        let set = mount.call::<()>(SETXATTR, file, &[attribute.as_bytes(), &text(name), b"x"]);
        assert_eq!(set, Err(Errno::OPNOTSUPP));
    }
}

#[test]
fn the_kernels_file_systems_are_empty() {
    let mut mount = Mount::new("/", Access::ReadOnly);
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    // In a container, /dev is a plain tmpfs.
    let dev = mounts.lines().rfind(|line| line.contains(" /dev "));
    let has_devtmpfs = dev.is_some_and(|line| line.contains(" /dev devtmpfs "));
    let cases = [("proc", "version"), ("sys", "kernel"), ("dev", "null")];
    for (name, child) in &cases[..2 + usize::from(has_devtmpfs)] {
        let node = mount.walk(name);
        assert_eq!(mount.attr(node).unwrap().mode & libc::S_IFMT, libc::S_IFDIR);
        assert_eq!(mount.lookup(node, child).unwrap().node, 0, "{name}");
        assert_eq!(mount.list(READDIRPLUS, node).unwrap().len(), 0, "{name}");
        let refusal = FileSystem::new("tag", &Path::new("/").join(name), Access::ReadOnly);
        assert!(matches!(refusal, Err(Error::Share { .. })), "{name}");
    }
}

#[test]
fn malformed_requests_get_an_error() {
    let Scene { top: _top, mut mount } = Scene::new(Access::ReadWrite);
    let file = mount.walk("file");
    let lookup = message(LOOKUP, ROOT, &[&text("file")]);
    let with_len = |len: u32| [len.as_bytes(), &lookup[4..]].concat();
    let read = |offset, size| {
        message(READ, file, &[Transfer { offset, size, ..<_>::default() }.as_bytes()])
    };
    let cases = [
        (with_len(0), Errno::INVAL),
        (with_len(u32::MAX), Errno::INVAL),
        (message(LOOKUP, ROOT, &[b"unterminated"]), Errno::INVAL),
        (message(LOOKUP, ROOT, &[&[b'x'; 100_000]]), Errno::NAMETOOLONG),
        (message(LOOKUP, 999, &[&text("file")]), Errno::STALE),
        (message(SYMLINK, ROOT, &[&text("no target")]), Errno::INVAL),
        (message(SETATTR, file, &[&[0; 8]]), Errno::INVAL),
        (message(BATCH_FORGET, 0, &[&[0xFF; 24]]), Errno::INVAL),
        (message(9999, ROOT, &[]), Errno::NOSYS),
        (read(u64::MAX, 1), Errno::INVAL),
        (read(0, u32::MAX), Errno::INVAL),
    ];
    for (index, (request, error)) in cases.into_iter().enumerate() {
        assert_eq!(mount.exchange(&request, 256), Err(error), "case {index}");
    }
    assert_eq!(mount.exchange(&lookup, 8), Err(Errno::RANGE));
    assert_eq!(mount.write(file, 0, b"never opened"), Err(Errno::BADF));
    mount.forget(ROOT, u64::MAX);
    assert_eq!(mount.walk("file"), file);
}

/// Requests that are well enough formed to get past the first checks.
fn request() -> impl Strategy<Value = Vec<u8>> {
    let names =
        ["file", "directory", "to-file", "to-directory", "to-nothing", "secret", "new", ".."];
    let name = move || prop::sample::select(names.to_vec()).prop_map(text);
    let word = prop_oneof![4 => Just(0), 4 => 0..10_u32, 2 => 0..0o10_000_u32, 1 => Just(u32::MAX)];
    let opcode = (1..52_u32).prop_filter("keeps the nodes, and is answered", |it| {
        ![INIT, DESTROY, SETLKW].contains(it)
    });
    (opcode, 1..9_u64, prop::collection::vec(word, 22), name(), name()).prop_map(
        |(opcode, node, words, first, second)| {
            let count = match opcode {
                LOOKUP | SYMLINK | UNLINK | RMDIR => 0,
                MKDIR | RENAME | LINK => 2,
                MKNOD | CREATE | RENAME2 | TMPFILE => 4,
                // Keeps the sizes small enough not to fill the disk.
                FALLOCATE => return message(opcode, node, &[&[0; 16], &[9], &[0; 15]]),
                _ => 22,
            };
            message(opcode, node, &[words[..count].as_bytes(), &first, &second])
        },
    )
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn no_requests_reach_outside_or_change_a_read_only_share(
        requests in prop::collection::vec(request(), 300),
    ) {
        for (access, guarded) in [(Access::ReadOnly, ""), (Access::ReadWrite, "outside")] {
            let mut scene = Scene::new(access);
            let before = scene.survey(guarded);
            scene.mount.list(READDIRPLUS, ROOT).unwrap();
            for request in &requests {
                scene.mount.driver.submit(REQUESTS, request, 512);
                let answer = scene.mount.driver.collect(REQUESTS).unwrap();
                prop_assert!(!answer.windows(10).any(|bytes| bytes == b"classified"));
            }
            prop_assert_eq!(scene.survey(guarded), before);
        }
    }
}

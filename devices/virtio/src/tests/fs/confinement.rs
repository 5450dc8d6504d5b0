//! A guest cannot escape from a share, or change what is read-only.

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

use super::client::{Mount, REQUESTS, ROOT, c_string, encode_request};
use crate::tests::seeded;
use crate::{Access, Error, FileSystem};

/// A share that contains symbolic links to a secret file outside it.
struct Fixture {
    top: TempDir,
    mount: Mount,
}

impl Fixture {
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

    /// The metadata of every file under `name`, to detect any change.
    fn snapshot(&self, name: &str) -> Vec<(PathBuf, [i64; 6])> {
        let (mut pending, mut found) = (vec![self.top.path().join(name)], Vec::new());
        while let Some(path) = pending.pop() {
            let it = fs::symlink_metadata(&path).unwrap();
            if it.is_dir() {
                pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
            }
            let [mode, uid, size, nlink] =
                [it.mode().into(), it.uid().into(), it.len(), it.nlink()];
            let metadata =
                [mode as i64, uid as i64, size as i64, nlink as i64, it.mtime(), it.ctime_nsec()];
            found.push((path, metadata));
        }
        found.sort();
        found
    }
}

#[test]
fn a_name_must_be_a_single_path_component() {
    let mut fixture = Fixture::new(Access::ReadWrite);
    let absolute = fixture.top.path().join("outside/secret");
    for name in ["", ".", "..", "../outside", "directory/", absolute.to_str().unwrap()] {
        let mount = &mut fixture.mount;
        let errors = [
            mount.lookup(ROOT, name).err(),
            mount.create(ROOT, name, 0o600).err(),
            mount.call::<()>(UNLINK, ROOT, &[&c_string(name)]).err(),
            mount.rename((ROOT, "file"), (ROOT, name), 0).err(),
            mount.rename((ROOT, name), (ROOT, "file"), 0).err(),
        ];
        assert_eq!(errors, [Some(Errno::INVAL); 5], "{name:?}");
    }
    assert_eq!(fixture.mount.lookup(ROOT, &"x".repeat(256)).unwrap_err(), Errno::NAMETOOLONG);
}

#[test]
fn symlinks_are_never_followed_on_the_host() {
    let mut fixture = Fixture::new(Access::ReadWrite);
    let before = fixture.snapshot("outside");
    let mount = &mut fixture.mount;
    let [to_directory, to_file] = ["to-directory", "to-file"].map(|name| mount.walk(name));
    assert_eq!(
        mount.transact(&encode_request(READLINK, to_file, &[]), 99).unwrap(),
        b"../outside/secret"
    );
    assert_eq!(mount.lookup(to_directory, "secret").unwrap_err(), Errno::NOTDIR);
    assert_eq!(mount.create(to_directory, "new", 0o600).unwrap_err(), Errno::NOTDIR);
    assert_eq!(mount.list(READDIR, to_directory).unwrap_err(), Errno::NOTDIR);
    assert_eq!(mount.open(to_file, libc::O_RDWR | libc::O_TRUNC).unwrap_err(), Errno::ACCESS);
    assert_eq!(mount.read(to_file, 0, 99), Err(Errno::ACCESS));
    assert_eq!(mount.create(ROOT, "to-nothing", 0o600).unwrap_err(), Errno::ACCESS);

    let new = SetattrIn { mode: 0o777, seconds: [5; 3], ..<_>::default() };
    assert!(mount.setattr(to_file, SetattrValid::new().with_mode(true), new).is_err());
    assert!(mount.setattr(to_file, SetattrValid::new().with_size(true), new).is_err());
    assert_eq!(
        mount.setattr(to_file, SetattrValid::new().with_mtime(true), new).unwrap().seconds[1],
        5
    );
    let link: EntryOut = mount.call(LINK, ROOT, &[to_file.as_bytes(), &c_string("hard")]).unwrap();
    assert_eq!(link.nodeid, to_file);
    assert_eq!(fixture.snapshot("outside"), before);
}

#[test]
fn a_symlink_swapped_in_for_a_known_file_is_not_followed() {
    let mut fixture = Fixture::new(Access::ReadWrite);
    let mount = &mut fixture.mount;
    let [file, directory] = ["file", "directory"].map(|name| mount.walk(name));
    let path = |name| fixture.top.path().join("share").join(name);
    fs::rename(path("to-file"), path("file")).unwrap();
    fs::remove_dir(path("directory")).unwrap();
    fs::rename(path("to-directory"), path("directory")).unwrap();
    assert_eq!(mount.read(file, 0, 99), Err(Errno::STALE));
    assert_eq!(mount.lookup(directory, "secret").unwrap_err(), Errno::STALE);
}

#[test]
fn moves_on_the_host_cannot_make_a_directory_its_own_ancestor() {
    let mut fixture = Fixture::new(Access::ReadWrite);
    let path = |name| fixture.top.path().join("share").join(name);
    fs::create_dir(path("directory/inner")).unwrap();
    let inner = fixture.mount.walk("directory/inner");
    fixture.mount.attr(inner).unwrap();
    fs::rename(path("directory/inner"), path("inner")).unwrap();
    fs::rename(path("directory"), path("inner/directory")).unwrap();
    assert_eq!(fixture.mount.lookup(inner, "directory").unwrap_err(), Errno::LOOP);
    assert_ne!(fixture.mount.walk("inner/directory"), 0);
}

#[test]
fn special_files_cannot_be_opened_and_devices_or_setuid_files_created() {
    let Fixture { top, mut mount } = Fixture::new(Access::ReadWrite);
    rustix::fs::mknodat(CWD, top.path().join("share/fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    let _listener = UnixListener::bind(top.path().join("share/socket")).unwrap();
    for name in ["fifo", "socket"] {
        let nodeid = mount.walk(name);
        assert_eq!(mount.open(nodeid, libc::O_RDWR).unwrap_err(), Errno::ACCESS);
        assert_eq!(mount.read(nodeid, 0, 1), Err(Errno::ACCESS));
        assert_eq!(mount.create(ROOT, name, 0o600).unwrap_err(), Errno::ACCESS);
    }
    for kind in [libc::S_IFCHR, libc::S_IFBLK] {
        let device = MknodIn { mode: kind | 0o600, ..<_>::default() };
        let made = mount.call::<EntryOut>(MKNOD, ROOT, &[device.as_bytes(), &c_string("device")]);
        assert_eq!(made.unwrap_err(), Errno::PERM);
    }
    assert_eq!(mount.rename((ROOT, "file"), (ROOT, "x"), libc::RENAME_WHITEOUT), Err(Errno::INVAL));

    let program = mount.create(ROOT, "program", 0o6755).unwrap().entry;
    let new = SetattrIn { mode: 0o6700, ..<_>::default() };
    let changed = mount.setattr(program.nodeid, SetattrValid::new().with_mode(true), new).unwrap();
    assert_eq!([program.attr.mode, changed.mode], [0o100_755, 0o100_700]);
}

#[test]
fn a_writable_subtree_gives_no_write_access_outside_it() {
    let fixture = Fixture::new(Access::ReadOnly);
    let path = |name| fixture.top.path().join(name);
    fs::hard_link(path("share/file"), path("twin")).unwrap();
    let mut file_system = FileSystem::with_agent("share", fixture.top.path()).unwrap();
    file_system.allow_writes(&path("share")).unwrap();
    file_system.bind_text_file(&path("share/to-file"), "grafted").unwrap();
    let (before, mut mount) = (fixture.snapshot("outside"), Mount::of(file_system));
    let [share, outside, secret, hard_link, file, bound] =
        ["share", "outside", "outside/secret", "twin", "share/file", "share/to-file"]
            .map(|it| mount.walk(it));
    let attribute = SetxattrIn { size: 1, flags: 0 };
    let errors = [
        mount.create(outside, "new", 0o600).err(),
        mount.open(secret, libc::O_RDONLY | libc::O_TRUNC).err(),
        mount.open(secret, libc::O_WRONLY).err(),
        mount.open(hard_link, libc::O_WRONLY).err(),
        mount.open(bound, libc::O_WRONLY).err(),
        mount.setattr(secret, SetattrValid::new().with_mode(true), SetattrIn::default()).err(),
        mount
            .call::<()>(SETXATTR, secret, &[attribute.as_bytes(), &c_string("user.a"), b"x"])
            .err(),
        mount.call::<EntryOut>(LINK, share, &[secret.as_bytes(), &c_string("link")]).err(),
        mount.rename((outside, "secret"), (share, "moved"), 0).err(),
        mount.rename((share, "file"), (outside, "secret"), libc::RENAME_EXCHANGE).err(),
        mount.rename((ROOT, "share"), (ROOT, "moved"), 0).err(),
    ];
    assert_eq!(errors, [Some(Errno::ROFS); 11]);
    assert_eq!(fixture.snapshot("outside"), before);
    assert_eq!(mount.call::<()>(UNLINK, share, &[&c_string("to-file")]), Err(Errno::BUSY));
    assert_eq!(mount.read(bound, 0, 99).unwrap(), b"grafted");
    mount.open(file, libc::O_WRONLY).unwrap();
    for name in ["security.capability", "trusted.a", "system.posix_acl_access"] {
        let setattr =
            mount.call::<()>(SETXATTR, file, &[attribute.as_bytes(), &c_string(name), b"x"]);
        assert_eq!(setattr, Err(Errno::OPNOTSUPP));
    }
}

#[test]
fn pseudo_file_systems_appear_empty() {
    let mut mount = Mount::new("/", Access::ReadOnly);
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    // In a container, /dev is a plain tmpfs.
    let dev = mounts.lines().rfind(|line| line.contains(" /dev "));
    let has_devtmpfs = dev.is_some_and(|line| line.contains(" /dev devtmpfs "));
    let cases = [("proc", "version"), ("sys", "kernel"), ("dev", "null")];
    for (name, child) in &cases[..2 + usize::from(has_devtmpfs)] {
        let nodeid = mount.walk(name);
        assert_eq!(mount.attr(nodeid).unwrap().mode & libc::S_IFMT, libc::S_IFDIR);
        assert_eq!(mount.lookup(nodeid, child).unwrap().nodeid, 0, "{name}");
        assert_eq!(mount.list(READDIRPLUS, nodeid).unwrap().len(), 0, "{name}");
        let refusal = FileSystem::new("tag", &Path::new("/").join(name), Access::ReadOnly);
        assert!(matches!(refusal, Err(Error::Share { .. })), "{name}");
    }
}

#[test]
fn malformed_requests_get_an_error() {
    let Fixture { top: _top, mut mount } = Fixture::new(Access::ReadWrite);
    let file = mount.walk("file");
    let lookup = encode_request(LOOKUP, ROOT, &[&c_string("file")]);
    let with_len = |len: u32| [len.as_bytes(), &lookup[4..]].concat();
    let read = |offset, size| {
        encode_request(READ, file, &[ReadWriteIn { offset, size, ..<_>::default() }.as_bytes()])
    };
    let cases = [
        (with_len(0), Errno::INVAL),
        (with_len(u32::MAX), Errno::INVAL),
        (encode_request(LOOKUP, ROOT, &[b"unterminated"]), Errno::INVAL),
        (encode_request(LOOKUP, ROOT, &[&[b'x'; 100_000]]), Errno::NAMETOOLONG),
        (encode_request(LOOKUP, 999, &[&c_string("file")]), Errno::STALE),
        (encode_request(SYMLINK, ROOT, &[&c_string("no target")]), Errno::INVAL),
        (encode_request(SETATTR, file, &[&[0; 8]]), Errno::INVAL),
        (encode_request(BATCH_FORGET, 0, &[&[0xFF; 24]]), Errno::INVAL),
        (encode_request(9999, ROOT, &[]), Errno::NOSYS),
        (read(u64::MAX, 1), Errno::INVAL),
        (read(0, u32::MAX), Errno::INVAL),
    ];
    for (index, (request, error)) in cases.into_iter().enumerate() {
        assert_eq!(mount.transact(&request, 256), Err(error), "case {index}");
    }
    assert_eq!(mount.transact(&lookup, 8), Err(Errno::RANGE));
    assert_eq!(mount.write(file, 0, b"never opened"), Err(Errno::BADF));
    mount.forget(ROOT, u64::MAX);
    assert_eq!(mount.walk("file"), file);
}

/// Random requests that are well-formed enough to pass the first checks.
fn request() -> impl Strategy<Value = Vec<u8>> {
    let names =
        ["file", "directory", "to-file", "to-directory", "to-nothing", "secret", "new", ".."];
    let name = move || prop::sample::select(names.to_vec()).prop_map(c_string);
    let word = prop_oneof![4 => Just(0), 4 => 0..10_u32, 2 => 0..0o10_000_u32, 1 => Just(u32::MAX)];
    let opcode = (1..52_u32).prop_filter("keeps the nodes, and is answered", |it| {
        ![INIT, DESTROY, SETLKW].contains(it)
    });
    (opcode, 1..9_u64, prop::collection::vec(word, 22), name(), name()).prop_map(
        |(opcode, nodeid, words, first, second)| {
            let count = match opcode {
                LOOKUP | SYMLINK | UNLINK | RMDIR => 0,
                MKDIR | RENAME | LINK => 2,
                MKNOD | CREATE | RENAME2 | TMPFILE => 4,
                // Keeps the sizes small enough not to fill the disk.
                FALLOCATE => return encode_request(opcode, nodeid, &[&[0; 16], &[9], &[0; 15]]),
                _ => 22,
            };
            encode_request(opcode, nodeid, &[words[..count].as_bytes(), &first, &second])
        },
    )
}

/// The requests must read nothing from outside, and change nothing below `protected`.
fn assert_confined(requests: &[Vec<u8>], access: Access, protected: &str) {
    let mut fixture = Fixture::new(access);
    let before = fixture.snapshot(protected);
    fixture.mount.list(READDIRPLUS, ROOT).unwrap();
    for request in requests {
        fixture.mount.driver.submit(REQUESTS, request, 512);
        let reply = fixture.mount.driver.pop_used(REQUESTS).unwrap();
        assert!(!reply.windows(10).any(|bytes| bytes == b"classified"));
    }
    assert_eq!(fixture.snapshot(protected), before);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn no_requests_reach_outside(requests in prop::collection::vec(request(), 300)) {
        assert_confined(&requests, Access::ReadWrite, "outside");
    }

    #[test]
    fn no_requests_change_a_read_only_share(requests in prop::collection::vec(request(), 300)) {
        assert_confined(&requests, Access::ReadOnly, "");
    }
}

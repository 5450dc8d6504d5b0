//! File operations, caching and writeback.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};

use fuse::opcode::*;
use fuse::*;
use rustix::io::Errno;
use rustix::process::{self, Resource, Rlimit};
use tempfile::tempdir;
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, MmapRegion};
use zerocopy::IntoBytes;

use super::client::{Mount, REQUESTS, ROOT, c_string, encode_request};
use crate::{Access, Error, FileSystem};

const FOPEN_KEEP_CACHE: u32 = 1 << 1;

#[test]
fn the_tag_is_in_the_configuration() {
    let directory = tempdir().unwrap();
    let driver = Mount::new(&directory, Access::ReadOnly).driver;
    let config = driver.structure_address(4);
    assert_eq!(driver.load(config, 8).as_bytes(), b"share\0\0\0");
    assert_eq!(driver.load(config + 36, 4), 1);
    for tag in ["", "a b", &"x".repeat(37)] {
        let refusal = FileSystem::new(tag, directory.path(), Access::ReadOnly);
        assert!(matches!(refusal, Err(Error::Tag(_))));
    }
}

/// Whether the new link gets the old one's inode number depends on the host's file system.
#[test]
fn a_node_id_stands_for_one_target_of_a_link() {
    for access in [Access::ReadOnly, Access::ReadWrite] {
        let directory = tempdir().unwrap();
        let (mut mount, path) = (Mount::new(&directory, access), directory.path().join("link"));
        assert!(InitFlags::from(mount.init_out.flags).cache_symlinks());
        let mut seen = Vec::new();
        for target in ["one", "two", "a longer one"] {
            _ = fs::remove_file(&path);
            symlink(target, &path).unwrap();
            let entry = mount.lookup(ROOT, "link").unwrap();
            assert_eq!(entry.attr.size, target.len() as u64);
            assert_eq!(mount.walk("link"), entry.nodeid);
            seen.push((entry.nodeid, target));
        }
        // Only now, since a link that has been read keeps its inode number.
        let read = |&(nodeid, _): &_| mount.transact(&encode_request(READLINK, nodeid, &[]), 4096);
        let targets: Vec<_> = seen.iter().map(read).collect();
        assert_eq!(targets, [Err(Errno::STALE), Err(Errno::STALE), Ok(b"a longer one".into())]);
        assert_eq!(mount.attr(seen[0].0).unwrap_err(), Errno::STALE);
    }
}

#[test]
fn one_request_reads_or_writes_a_mebibyte() {
    let directory = tempdir().unwrap();
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    assert_eq!((mount.init_out.max_pages, mount.init_out.max_write), (256, 1 << 20));
    let data: Vec<_> = (0..1 << 20).map(|index| (index % 251) as u8).collect();
    let nodeid = mount.create(ROOT, "file", 0o644).unwrap().entry.nodeid;
    assert_eq!(mount.write(nodeid, 3, &data), Ok(1 << 20));
    assert!(fs::read(directory.path().join("file")).unwrap()[3..] == data);
    assert!(mount.read(nodeid, 3, 1 << 20).unwrap() == data);
    assert_eq!(mount.read(nodeid, 1 << 20, 4096).unwrap(), data[(1 << 20) - 3..]);
}

#[test]
fn a_read_dirties_only_the_pages_that_it_fills() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("file"), [1; 10_000]).unwrap();
    let mut mount = Mount::new(&directory, Access::ReadOnly);
    let transfer = ReadWriteIn { size: 16 << 10, ..<_>::default() };
    let read = encode_request(READ, mount.walk("file"), &[transfer.as_bytes()]);
    let (output, _) = mount.driver.add_request(REQUESTS, &read, 20_000);
    let region: &MmapRegion<_> = mount.driver.memory.iter().next().unwrap();
    region.bitmap().reset();
    mount.driver.notify(REQUESTS);
    let dirty = [0, 1, 2, 3].map(|page| region.bitmap().dirty_at(output as usize + page * 4096));
    assert_eq!(dirty, [true, true, true, false]);
}

#[test]
fn holes_are_reported_only_where_the_guest_has_no_dirty_pages() {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("file"), "data").unwrap();
    let seek = LseekIn { whence: libc::SEEK_HOLE as u32, ..<_>::default() };
    for (access, reply) in [(Access::ReadOnly, Ok(4_u64)), (Access::ReadWrite, Err(Errno::NOSYS))] {
        let mut mount = Mount::new(&directory, access);
        let nodeid = mount.walk("file");
        assert_eq!(mount.call(LSEEK, nodeid, &[seek.as_bytes()]), reply);
    }
}

#[test]
fn a_read_only_share_lets_the_guest_cache() {
    let directory = tempdir().unwrap();
    let mut mount = Mount::new(&directory, Access::ReadOnly);
    let missing = mount.lookup(ROOT, "missing").unwrap();
    assert_eq!((missing.nodeid, missing.entry_valid), (0, 60));
    assert_eq!(mount.open(ROOT, 0).unwrap_err(), Errno::NOSYS);
}

#[test]
fn pages_stay_cached_until_the_host_changes_the_file() {
    let directory = tempdir().unwrap();
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    let nodeid = mount.create(ROOT, "file", 0o644).unwrap().entry.nodeid;
    std::thread::sleep(std::time::Duration::from_millis(30));
    mount.open(nodeid, 0).unwrap();
    assert_eq!(mount.open(nodeid, 0).unwrap().flags, FOPEN_KEEP_CACHE);
    // These writes keep the size, and several fall within one tick of the host's file clock.
    for round in 0..100 {
        fs::write(directory.path().join("file"), [round]).unwrap();
        assert_eq!(mount.open(nodeid, 0).unwrap().flags, 0);
    }
}

#[test]
fn an_open_file_survives_unlink_and_mode_0() {
    let directory = tempdir().unwrap();
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    let CreateOut { entry: EntryOut { nodeid, .. }, open } = mount.create(ROOT, "file", 0).unwrap();
    mount.call::<()>(UNLINK, ROOT, &[&c_string("file")]).unwrap();
    mount.write(nodeid, 0, b"still here").unwrap();
    let attr = mount.setattr(
        nodeid,
        SetattrValid::new().with_size(true),
        SetattrIn { size: 5, ..<_>::default() },
    );
    assert_eq!(attr.map(|attr| (attr.size, attr.nlink)), Ok((5, 0)));
    assert_eq!(mount.read(nodeid, 0, 99).unwrap(), b"still");
    mount.release(nodeid, open);
    let is_held = || {
        let targets =
            fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| fs::read_link(it?.path()));
        Vec::from_iter(targets).contains(&directory.path().join("file (deleted)"))
    };
    assert!(is_held());
    // The host gets its space back.
    mount.forget(nodeid, 1);
    assert!(!is_held());
    assert_eq!(mount.attr(nodeid).unwrap_err(), Errno::STALE);
}

#[test]
fn only_host_changes_give_a_file_a_new_nodeid() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("file");
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    let CreateOut { entry: EntryOut { nodeid, .. }, open } =
        mount.create(ROOT, "file", 0o644).unwrap();
    mount.write(nodeid, 0, b"the guest's").unwrap();
    mount.release(nodeid, open);
    assert_eq!(mount.walk("file"), nodeid);

    let open = mount.open(nodeid, libc::O_WRONLY | libc::O_TRUNC).unwrap();
    fs::write(&path, "the host's").unwrap();
    assert_eq!(mount.walk("file"), nodeid, "the guest may have dirty pages");
    mount.write(nodeid, 0, b"T").unwrap();
    mount.release(nodeid, open);
    assert_eq!(mount.open(nodeid, 0).unwrap_err(), Errno::STALE);
    let successor = mount.walk("file");
    assert_ne!(successor, nodeid);

    fs::write(&path, "the host's again").unwrap();
    assert!(mount.open(successor, 0).is_ok(), "Linux tries only twice");
    assert_eq!(mount.open(successor, 0).unwrap_err(), Errno::STALE);
}

#[test]
fn opening_a_file_that_the_host_has_unlinked_is_estale() {
    let directory = tempdir().unwrap();
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    for _ in 0..2 {
        let nodeid = mount.create(ROOT, "journal", 0o644).unwrap().entry.nodeid;
        fs::remove_file(directory.path().join("journal")).unwrap();
        assert_eq!(mount.open(nodeid, 0).unwrap_err(), Errno::STALE);
        assert_eq!(mount.lookup(ROOT, "journal").unwrap_err(), Errno::NOENT);
    }
}

#[test]
fn out_of_order_appends_do_not_overwrite_host_appends() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("log");
    let mut host = fs::File::options().append(true).create(true).open(&path).unwrap();
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    let nodeid = mount.walk("log");
    mount.open(nodeid, libc::O_WRONLY | libc::O_APPEND).unwrap();
    for (offset, page) in [(0, "ab"), (0, "abc"), (4, "ef"), (0, "abcd"), (4, "efg")] {
        assert_eq!(mount.write(nodeid, offset, page.as_bytes()), Ok(page.len() as u32));
        host.write_all(b"-").unwrap();
    }
    assert_eq!(fs::read_to_string(path).unwrap(), "ab-c-def--g-");
}

#[test]
fn a_writeback_error_is_recorded_once_under_the_current_path() {
    let directory = tempdir().unwrap();
    let file_system = FileSystem::new("share", directory.path(), Access::ReadWrite).unwrap();
    let (writes, mut mount) = (file_system.writes(), Mount::of(file_system));
    let CreateOut { entry, open } = mount.create(ROOT, "old", 0o644).unwrap();
    mount.rename((ROOT, "old"), (ROOT, "new"), 0).unwrap();
    (0..2).for_each(|_| _ = mount.write(entry.nodeid, i64::MAX as u64, b"beyond").unwrap_err());
    assert_eq!(writes.unfinished().len(), 1);
    mount.release(entry.nodeid, open);
    let lost: Vec<_> = writes.lost().into_iter().map(|loss| loss.0).collect();
    assert_eq!(lost, [directory.path().canonicalize().unwrap().join("new")]);
    assert!(writes.unfinished().is_empty());
}

#[test]
fn mtime_writeback_after_unlink_succeeds_and_keeps_the_hosts_mtime() {
    let directory = tempdir().unwrap();
    let file = fs::File::create(directory.path().join("file")).unwrap();
    fs::hard_link(directory.path().join("file"), directory.path().join("link")).unwrap();
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    let EntryOut { nodeid, attr: Attr { seconds, nanoseconds, .. }, .. } =
        mount.lookup(ROOT, "link").unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    mount.call::<()>(UNLINK, ROOT, &[&c_string("link")]).unwrap();
    let unchanged = SetattrIn { seconds, nanoseconds, ..<_>::default() };
    assert_eq!(
        mount.setattr(nodeid, SetattrValid::new().with_mtime(true), unchanged).unwrap().seconds[1],
        0
    );
}

#[test]
fn modes_and_times_are_exact_despite_the_hosts_umask() {
    let directory = tempdir().unwrap();
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    let host = |name| fs::symlink_metadata(directory.path().join(name)).unwrap();
    let nodeid = mount.create(ROOT, "file", 0o666).unwrap().entry.nodeid;
    let mkdir = MkdirIn { mode: 0o1777, umask: 0 };
    mount.call::<EntryOut>(MKDIR, ROOT, &[mkdir.as_bytes(), &c_string("directory")]).unwrap();
    assert_eq!([host("file").mode(), host("directory").mode()], [0o100_666, 0o41_777]);

    let before = host("file").atime();
    let new =
        SetattrIn { mode: 0o640, seconds: [1, -2, 3], nanoseconds: [4, 5, 6], ..<_>::default() };
    mount.setattr(nodeid, SetattrValid::new().with_mode(true).with_mtime(true), new).unwrap();
    let file = host("file");
    assert_eq!(
        (file.mode(), file.atime(), file.mtime(), file.mtime_nsec()),
        (0o100_640, before, -2, 5)
    );
}

#[test]
fn inodes_are_reopened_after_renames() {
    let directory = tempdir().unwrap();
    for name in ["a/deep", "b/deep"] {
        fs::create_dir_all(directory.path().join(name)).unwrap();
        fs::write(directory.path().join(name).join("file"), name).unwrap();
    }
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    let [a, b, in_a, in_b] = ["a", "b", "a/deep/file", "b/deep/file"].map(|path| mount.walk(path));
    mount.rename((a, "deep"), (b, "deep"), libc::RENAME_EXCHANGE).unwrap();
    mount.rename((ROOT, "a"), (b, "moved"), 0).unwrap();
    // FORGET closes descriptors, but a directory's inode lives as long as any of its children.
    for path in ["b/moved/deep", "b/moved", "b/deep", "b"] {
        let nodeid = mount.walk(path);
        mount.forget(nodeid, u64::MAX);
    }
    assert_eq!(mount.read(in_a, 0, 99).unwrap(), b"a/deep");
    assert_eq!(mount.read(in_b, 0, 99).unwrap(), b"b/deep");
    [in_a, in_b].into_iter().for_each(|nodeid| mount.forget(nodeid, 1));
    assert_eq!([a, b].map(|nodeid| mount.attr(nodeid).unwrap_err()), [Errno::STALE; 2]);
}

#[test]
fn a_long_directory_is_listed_once_and_whole() {
    let directory = tempdir().unwrap();
    let mut names: Vec<_> = (0..700).map(|n| format!("{n:03}{}", "x".repeat(n % 253))).collect();
    names.iter().for_each(|name| fs::write(directory.path().join(name), name).unwrap());
    names.splice(0..0, [".".into(), "..".into()]);
    let mut mount = Mount::new(&directory, Access::ReadOnly);
    assert!(mount.list(READDIR, ROOT).unwrap().iter().map(|entry| &entry.0).eq(&names));

    let entries = mount.list(READDIRPLUS, ROOT).unwrap();
    assert!(entries.iter().map(|entry| &entry.0).eq(&names));
    assert_eq!([entries[0].1.nodeid, entries[1].1.nodeid], [0, 0]);
    for (name, entry) in &entries[2..] {
        assert_eq!(entry.attr.size, name.len() as u64);
        mount.forget(entry.nodeid, 1);
        assert_eq!(mount.attr(entry.nodeid).unwrap_err(), Errno::STALE, "counted twice");
    }
}

#[test]
fn inode_numbers_differ_across_host_mounts() {
    let mut mount = Mount::new("/", Access::ReadOnly);
    // The roots of procfs and sysfs both have the number 1.
    let [proc, sys] = ["proc", "sys"].map(|name| mount.lookup(ROOT, name).unwrap().attr.ino);
    assert_ne!(proc, sys);
    assert_eq!(mount.attr(ROOT).unwrap().ino, fs::metadata("/").unwrap().ino());
}

/// Runs in a child process, since it lowers `RLIMIT_NOFILE` and drops root's privileges.
#[test]
fn an_ordinary_user_with_1024_descriptors_is_served() {
    const MARK: &str = "PTVMM_TEST_IS_CHILD";
    if std::env::var_os(MARK).is_none() {
        let _guard = super::CHILD_PROCESS.lock();
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let child = child.arg("an_ordinary_user_with_1024").env(MARK, "1").output().unwrap();
        let report = String::from_utf8_lossy(&child.stdout);
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    let limit = Rlimit { current: Some(1024), maximum: Some(1024) };
    process::setrlimit(Resource::Nofile, limit).unwrap();
    if process::geteuid().is_root() {
        rustix::thread::set_thread_gid(process::Gid::from_raw(4321)).unwrap();
        rustix::thread::set_thread_uid(process::Uid::from_raw(1234)).unwrap();
    }
    let directory = tempdir().unwrap();
    let mut mount = Mount::new(&directory, Access::ReadWrite);

    let mut nodes = Vec::new();
    for name in (0..3000).map(|index| index.to_string()) {
        let CreateOut { entry, open } = mount.create(ROOT, &name, 0o444).unwrap();
        assert_eq!((entry.attr.uid, entry.attr.gid), (0, 0));
        mount.write(entry.nodeid, 0, name.as_bytes()).unwrap();
        mount.release(entry.nodeid, open);
        nodes.push((entry.nodeid, name));
    }
    for (nodeid, name) in &nodes {
        assert_eq!(mount.read(*nodeid, 0, 9).unwrap(), name.as_bytes());
    }

    let (first, owner) = (nodes[0].0, SetattrValid::new().with_uid(true).with_gid(true));
    mount.setattr(first, owner, SetattrIn::default()).unwrap();
    let host = fs::metadata(directory.path().join("0")).unwrap();
    assert_eq!(
        (host.uid(), host.gid()),
        (process::geteuid().as_raw(), process::getegid().as_raw())
    );
    assert_eq!(mount.open(first, libc::O_WRONLY).unwrap_err(), Errno::ACCESS);

    let write_only = SetattrIn { mode: 0o200, ..<_>::default() };
    let last = nodes[2999].0;
    mount.setattr(last, SetattrValid::new().with_mode(true), write_only).unwrap();
    let open = mount.open(last, libc::O_WRONLY).unwrap();
    assert_eq!(mount.write(last, 0, b"x"), Ok(1));
    mount.release(last, open);

    (0..5000).for_each(|_| _ = mount.open(first, 0).unwrap());
    let refused =
        nodes.iter().position(|&(nodeid, _)| mount.open(nodeid, 0).err() == Some(Errno::NFILE));
    assert_eq!(refused, Some(512));
    let vmm_files: Result<Vec<_>, _> = (0..400).map(|_| fs::File::open("/")).collect();
    assert!(vmm_files.is_ok(), "the guest has starved the process of descriptors");
}

/// Linux writes the times back after an unlink, and another process may close the file just before.
#[test]
fn an_unlinked_file_takes_its_times_after_it_has_been_released() {
    let directory = tempfile::tempdir().unwrap();
    let mut mount = Mount::new(&directory, Access::ReadWrite);
    for is_replaced in [false, true] {
        let CreateOut { entry, open } = mount.create(ROOT, "file", 0o644).unwrap();
        if is_replaced {
            mount.create(ROOT, "other", 0o644).unwrap();
            mount.rename((ROOT, "other"), (ROOT, "file"), 0).unwrap();
        } else {
            mount.call::<()>(UNLINK, ROOT, &[&c_string("file")]).unwrap();
        }
        mount.release(entry.nodeid, open);
        let times = SetattrIn { seconds: [7; 3], ..<_>::default() };
        let attr = mount.setattr(entry.nodeid, SetattrValid::new().with_mtime(true), times);
        assert_eq!(attr.map(|it| (it.nlink, it.seconds[1])), Ok((0, 7)));
    }
}

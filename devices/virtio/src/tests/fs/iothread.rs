//! Which requests wait for the I/O thread.

use event_manager::{EventManager, SubscriberOps};
use fuse::opcode::*;
use fuse::*;
use tempfile::tempdir;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::client::{REQUESTS, ROOT, c_string, encode_request};
use crate::fs::lock::ranges::LockType;
use crate::tests::driver::Driver;
use crate::{Access, FileSystem, IoThreadSubscriber};

#[derive(Debug, PartialEq)]
enum Thread {
    Vcpu,
    Io,
}

#[test]
fn a_vcpu_answers_only_what_needs_no_call_to_the_host() {
    let _guard = super::CHILD_PROCESS.lock();
    let directory = tempdir().unwrap();
    let mut driver = Driver::new(|bus| {
        bus.add_file_system(FileSystem::new("share", directory.path(), Access::ReadWrite)?)?;
        bus.move_storage_to_iothread();
        Ok(())
    });
    let mut iothread = EventManager::new().unwrap();
    iothread.add_subscriber(IoThreadSubscriber(driver.bus.clone()));
    driver.start();
    let mut call = |opcode, nodeid, arguments: &[&[u8]]| {
        driver.submit(REQUESTS, &encode_request(opcode, nodeid, arguments), 4096);
        let (thread, reply) = match driver.pop_used(REQUESTS) {
            Some(reply) => (Thread::Vcpu, reply),
            None => {
                iothread.run_with_timeout(0).unwrap();
                (Thread::Io, driver.pop_used(REQUESTS).unwrap())
            }
        };
        assert_eq!(driver.interrupts(), [REQUESTS as u32 + 1]);
        let (header, body) = OutHeader::read_from_prefix(&reply).unwrap();
        assert_eq!((header.len as usize, header.unique), (reply.len(), 7));
        ((thread, -header.error), body.to_vec())
    };
    call(INIT, ROOT, &[InitIn { major: 7, minor: 38, max_readahead: 0, flags: !0 }.as_bytes()]);
    let create = CreateIn { flags: libc::O_RDWR as u32, mode: 0o644, ..<_>::default() };
    let created = call(CREATE, ROOT, &[create.as_bytes(), &c_string("file")]).1;
    let CreateOut { entry, open } = CreateOut::read_from_bytes(&created).unwrap();
    let mut call = |opcode, arguments: &[&[u8]]| call(opcode, entry.nodeid, arguments).0;

    let size = XattrSize::new_zeroed();
    let mut getxattr = |name| call(GETXATTR, &[size.as_bytes(), &c_string(name)]);
    assert_eq!(getxattr("security.capability"), (Thread::Vcpu, libc::EOPNOTSUPP));
    assert_eq!(getxattr("user.note").0, Thread::Io);

    let flush = FlushIn::new_zeroed();
    let write = ReadWriteIn { size: 1, ..<_>::default() };
    let lock =
        FileLock { start: 0, end: 9, kind: LockType::to_raw(Some(LockType::Shared)), pid: 1 };
    let lock = LockIn { fh: open.fh, lock, ..<_>::default() };
    // A FLUSH has the host report the write's errors, or release the lock.
    for (opcode, arguments) in [(WRITE, [write.as_bytes(), b"x"]), (SETLK, [lock.as_bytes(), b""])]
    {
        assert_eq!(call(opcode, &arguments), (Thread::Io, 0));
        assert_eq!(call(FLUSH, &[flush.as_bytes()]), (Thread::Io, 0));
        assert_eq!(call(FLUSH, &[flush.as_bytes()]), (Thread::Vcpu, 0));
    }
}

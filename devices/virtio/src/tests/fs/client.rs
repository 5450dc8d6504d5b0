//! A FUSE client on top of the mock driver.

use std::path::Path;

use fuse::opcode::*;
use fuse::*;
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::tests::driver::Driver;
use crate::{Access, FileSystem};

pub const ROOT: u64 = 1;
pub const REQUESTS: usize = 1;

pub struct Mount {
    pub driver: Driver,
    pub init_out: InitOut,
}

pub fn encode_request(opcode: u32, nodeid: u64, arguments: &[&[u8]]) -> Vec<u8> {
    let arguments = arguments.concat();
    let len = (size_of::<InHeader>() + arguments.len()) as u32;
    [InHeader { len, opcode, nodeid, unique: 7, ..<_>::default() }.as_bytes(), &arguments].concat()
}

/// A null-terminated string.
pub fn c_string(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0]].concat()
}

impl Mount {
    pub fn new(directory: impl AsRef<Path>, access: Access) -> Self {
        Self::of(FileSystem::new("share", directory.as_ref(), access).unwrap())
    }

    pub fn of(file_system: FileSystem) -> Self {
        let mut driver = Driver::new(|bus| bus.add_file_system(file_system));
        driver.start();
        let mut mount = Self { driver, init_out: InitOut::default() };
        let init = InitIn { major: 7, minor: 38, max_readahead: 1 << 17, flags: u32::MAX };
        mount.init_out = mount.call(INIT, ROOT, &[init.as_bytes()]).unwrap();
        mount
    }

    /// Sends a request, and returns the payload of its reply, which must be ready when the
    /// notification returns.
    pub fn transact(&mut self, encode_request: &[u8], reply_len: usize) -> Result<Vec<u8>> {
        self.driver.submit(REQUESTS, encode_request, size_of::<OutHeader>() + reply_len);
        let reply = self.driver.pop_used(REQUESTS).unwrap();
        let (header, body) = OutHeader::read_from_prefix(&reply).unwrap();
        assert_eq!((header.len as usize, header.unique), (reply.len(), 7));
        if header.error == 0 {
            Ok(body.into())
        } else {
            Err(Errno::from_raw_os_error(-header.error))
        }
    }

    pub fn call<T: FromBytes>(
        &mut self,
        opcode: u32,
        nodeid: u64,
        arguments: &[&[u8]],
    ) -> Result<T> {
        let body = self.transact(&encode_request(opcode, nodeid, arguments), size_of::<T>())?;
        Ok(T::read_from_bytes(&body).unwrap())
    }

    pub fn lookup(&mut self, parent: u64, name: &str) -> Result<EntryOut> {
        self.call(LOOKUP, parent, &[&c_string(name)])
    }

    /// Looks up each component of `path`, and returns the last node ID.
    pub fn walk(&mut self, path: &str) -> u64 {
        path.split('/').fold(ROOT, |nodeid, name| self.lookup(nodeid, name).unwrap().nodeid)
    }

    pub fn forget(&mut self, nodeid: u64, nlookup: u64) {
        self.driver.submit(0, &encode_request(FORGET, nodeid, &[nlookup.as_bytes()]), 0);
        assert_eq!(self.driver.pop_used(0), Some(Vec::new()));
    }

    pub fn attr(&mut self, nodeid: u64) -> Result<Attr> {
        self.call(GETATTR, nodeid, &[&[0; 16]]).map(|out: AttrOut| out.attr)
    }

    pub fn setattr(&mut self, nodeid: u64, valid: SetattrValid, new: SetattrIn) -> Result<Attr> {
        let new = SetattrIn { valid: valid.into(), ..new };
        self.call(SETATTR, nodeid, &[new.as_bytes()]).map(|out: AttrOut| out.attr)
    }

    pub fn open(&mut self, nodeid: u64, flags: i32) -> Result<OpenOut> {
        self.call(OPEN, nodeid, &[OpenIn { flags: flags as u32, open_flags: 0 }.as_bytes()])
    }

    pub fn release(&mut self, nodeid: u64, open: OpenOut) {
        self.call::<()>(RELEASE, nodeid, &[open.fh.as_bytes(), &[0; 16]]).unwrap();
    }

    pub fn create(&mut self, parent: u64, name: &str, mode: u32) -> Result<CreateOut> {
        let create = CreateIn { flags: libc::O_RDWR as u32, mode, ..<_>::default() };
        self.call(CREATE, parent, &[create.as_bytes(), &c_string(name)])
    }

    pub fn rename(&mut self, from: (u64, &str), to: (u64, &str), flags: u32) -> Result<()> {
        let rename = Rename2In { newdir: to.0, flags, unused: 0 };
        self.call(RENAME2, from.0, &[rename.as_bytes(), &c_string(from.1), &c_string(to.1)])
    }

    pub fn read(&mut self, nodeid: u64, offset: u64, size: u32) -> Result<Vec<u8>> {
        let transfer = ReadWriteIn { offset, size, ..<_>::default() };
        self.transact(&encode_request(READ, nodeid, &[transfer.as_bytes()]), size as usize)
    }

    pub fn write(&mut self, nodeid: u64, offset: u64, data: &[u8]) -> Result<u32> {
        let flags = WriteFlags::new().with_write_cache(true).into();
        let transfer = ReadWriteIn { offset, size: data.len() as u32, flags, ..<_>::default() };
        self.call(WRITE, nodeid, &[transfer.as_bytes(), data]).map(|out: WriteOut| out.size)
    }

    /// The sorted names in a directory, each with its entry if `opcode` is READDIRPLUS.
    pub fn list(&mut self, opcode: u32, nodeid: u64) -> Result<Vec<(String, EntryOut)>> {
        let mut names = Vec::new();
        let mut transfer = ReadWriteIn { size: 4096, ..<_>::default() };
        loop {
            let page =
                self.transact(&encode_request(opcode, nodeid, &[transfer.as_bytes()]), 4096)?;
            if page.is_empty() {
                names.sort_by(|a: &(String, _), b| a.0.cmp(&b.0));
                return Ok(names);
            }
            let mut rest = &page[..];
            while !rest.is_empty() {
                let (entry, tail) = match opcode {
                    READDIRPLUS => EntryOut::read_from_prefix(rest).unwrap(),
                    _ => (EntryOut::default(), rest),
                };
                let (dirent, tail) = Dirent::read_from_prefix(tail).unwrap();
                let len = dirent.namelen as usize;
                names.push((String::from_utf8_lossy(&tail[..len]).into(), entry));
                transfer.offset = dirent.off;
                rest = &tail[len.next_multiple_of(8)..];
            }
        }
    }
}

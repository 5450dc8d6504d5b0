//! A FUSE client on top of the mock driver.

use std::path::Path;

use fuse::opcode::*;
use fuse::*;
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, IntoBytes};

use super::driver::Driver;
use crate::{Access, FileSystem};

pub const ROOT: u64 = 1;
pub const REQUESTS: usize = 1;

pub struct Mount {
    pub driver: Driver,
    pub terms: InitOut,
}

pub fn message(opcode: u32, node: u64, arguments: &[&[u8]]) -> Vec<u8> {
    let arguments = arguments.concat();
    let len = (size_of::<InHeader>() + arguments.len()) as u32;
    [InHeader { len, opcode, node, unique: 7, ..<_>::default() }.as_bytes(), &arguments].concat()
}

pub fn text(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0]].concat()
}

impl Mount {
    pub fn new(directory: impl AsRef<Path>, access: Access) -> Self {
        Self::of(FileSystem::new("share", directory.as_ref(), access).unwrap())
    }

    pub fn of(file_system: FileSystem) -> Self {
        let mut driver = Driver::new(|bus| bus.add_file_system(file_system));
        driver.start();
        let mut mount = Self { driver, terms: InitOut::default() };
        let init = InitIn { major: 7, minor: 38, max_readahead: 1 << 17, flags: u32::MAX };
        mount.terms = mount.call(INIT, ROOT, &[init.as_bytes()]).unwrap();
        mount
    }

    /// The answer must be there as soon as the notification returns.
    pub fn exchange(&mut self, message: &[u8], room: usize) -> Result<Vec<u8>> {
        self.driver.submit(REQUESTS, message, size_of::<OutHeader>() + room);
        let answer = self.driver.collect(REQUESTS).unwrap();
        let (header, body) = OutHeader::read_from_prefix(&answer).unwrap();
        assert_eq!((header.len as usize, header.unique), (answer.len(), 7));
        if header.error == 0 {
            Ok(body.into())
        } else {
            Err(Errno::from_raw_os_error(-header.error))
        }
    }

    pub fn call<T: FromBytes>(&mut self, opcode: u32, node: u64, arguments: &[&[u8]]) -> Result<T> {
        let body = self.exchange(&message(opcode, node, arguments), size_of::<T>())?;
        Ok(T::read_from_bytes(&body).unwrap())
    }

    pub fn lookup(&mut self, parent: u64, name: &str) -> Result<EntryOut> {
        self.call(LOOKUP, parent, &[&text(name)])
    }

    pub fn walk(&mut self, path: &str) -> u64 {
        path.split('/').fold(ROOT, |node, name| self.lookup(node, name).unwrap().node)
    }

    pub fn forget(&mut self, node: u64, lookups: u64) {
        self.driver.submit(0, &message(FORGET, node, &[lookups.as_bytes()]), 0);
        assert_eq!(self.driver.collect(0), Some(Vec::new()));
    }

    pub fn attr(&mut self, node: u64) -> Result<Attr> {
        self.call(GETATTR, node, &[&[0; 16]]).map(|out: AttrOut| out.attr)
    }

    pub fn set(&mut self, node: u64, changes: Changes, new: SetattrIn) -> Result<Attr> {
        let new = SetattrIn { changes: changes.into(), ..new };
        self.call(SETATTR, node, &[new.as_bytes()]).map(|out: AttrOut| out.attr)
    }

    pub fn open(&mut self, node: u64, flags: i32) -> Result<OpenOut> {
        self.call(OPEN, node, &[OpenIn { flags: flags as u32, open_flags: 0 }.as_bytes()])
    }

    pub fn release(&mut self, node: u64, open: OpenOut) {
        self.call::<()>(RELEASE, node, &[open.handle.as_bytes(), &[0; 16]]).unwrap();
    }

    pub fn create(&mut self, parent: u64, name: &str, mode: u32) -> Result<CreateOut> {
        let create = CreateIn { flags: libc::O_RDWR as u32, mode, ..<_>::default() };
        self.call(CREATE, parent, &[create.as_bytes(), &text(name)])
    }

    pub fn rename(&mut self, from: (u64, &str), to: (u64, &str), flags: u32) -> Result<()> {
        let rename = Rename2In { new_parent: to.0, flags, unused: 0 };
        self.call(RENAME2, from.0, &[rename.as_bytes(), &text(from.1), &text(to.1)])
    }

    pub fn read(&mut self, node: u64, offset: u64, size: u32) -> Result<Vec<u8>> {
        let transfer = Transfer { offset, size, ..<_>::default() };
        self.exchange(&message(READ, node, &[transfer.as_bytes()]), size as usize)
    }

    pub fn write(&mut self, node: u64, offset: u64, data: &[u8]) -> Result<u32> {
        let flags = WriteFlags::new().with_is_write_back(true).into();
        let transfer = Transfer { offset, size: data.len() as u32, flags, ..<_>::default() };
        self.call(WRITE, node, &[transfer.as_bytes(), data]).map(|out: WriteOut| out.size)
    }

    /// The sorted names in a directory, each with its entry if `opcode` is READDIRPLUS.
    pub fn list(&mut self, opcode: u32, node: u64) -> Result<Vec<(String, EntryOut)>> {
        let mut names = Vec::new();
        let mut transfer = Transfer { size: 4096, ..<_>::default() };
        loop {
            let page = self.exchange(&message(opcode, node, &[transfer.as_bytes()]), 4096)?;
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
                let len = dirent.name_len as usize;
                names.push((String::from_utf8_lossy(&tail[..len]).into(), entry));
                transfer.offset = dirent.next_offset;
                rest = &tail[len.next_multiple_of(8)..];
            }
        }
    }
}

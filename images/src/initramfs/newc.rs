//! Writes cpio archives in the "newc" format, which Linux unpacks as an initramfs
//! (`Documentation/driver-api/early-userspace/buffer-format.rst`).
//!
//! Linux needs no trailer, so two archives can simply be concatenated.

use std::io::Write;

use cpio::NewcBuilder;

const DIRECTORY: u32 = 0o040000;
const FILE: u32 = 0o100000;
const CHARACTER_DEVICE: u32 = 0o020000;

#[derive(Default)]
pub(crate) struct Archive(Vec<u8>);

impl Archive {
    pub fn directory(&mut self, name: &str) {
        self.add(name, DIRECTORY | 0o755, (0, 0), &[]);
    }

    pub fn file(&mut self, name: &str, permissions: u32, contents: &[u8]) {
        self.add(name, FILE | permissions, (0, 0), contents);
    }

    pub fn character_device(&mut self, name: &str, major: u32, minor: u32) {
        self.add(name, CHARACTER_DEVICE | 0o600, (major, minor), &[]);
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }

    fn add(&mut self, name: &str, mode: u32, (major, minor): (u32, u32), contents: &[u8]) {
        let header = NewcBuilder::new(name.trim_start_matches('/')).mode(mode);
        let size = contents.len().try_into().expect("no module is 4 GiB");
        let mut entry = header.rdev_major(major).rdev_minor(minor).write(&mut self.0, size);
        entry.write_all(contents).and_then(|()| entry.finish()).expect("a vector takes any bytes");
    }
}

//! Reading directories. The guest's offsets are the host's own, so nothing is kept between reads.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use fuse::{Dirent, EntryOut};
use rustix::fs::{self, FileType, RawDir, SeekFrom};
use rustix::io::Result;
use zerocopy::IntoBytes;

use super::host::Name;
use super::nodes::NodeId;
use super::share::Share;

/// Bounds the work of one request. The guest asks again for the rest.
const MAX_LISTING: usize = 32 << 10;

/// How far the type bits of a mode lie above those of a directory entry.
const KIND_SHIFT: u32 = 12;

/// Grafts come last, together. No file system is likely to use this offset for a name of its own.
const AFTER_GRAFTS: u64 = i64::MAX as u64 - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Names,
    /// Each name comes with the answer to a lookup.
    Entries,
}

impl Share {
    pub fn list(
        &mut self,
        node: NodeId,
        offset: u64,
        room: usize,
        detail: Detail,
    ) -> Result<Vec<u8>> {
        let mut listing = Vec::new();
        if self.nodes.get(node)?.is_sealed || offset == AFTER_GRAFTS {
            return Ok(listing);
        }
        self.directory(node)?;
        let directory = self.reader(node)?;
        let identity = self.nodes.get(node)?.identity;
        let grafts = self.anchors.grafts_in(identity);
        let room = room.min(MAX_LISTING);
        fs::seek(&directory, SeekFrom::Start(offset))?;

        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut host_entries = RawDir::new(&directory, &mut buffer);
        while let Some(host_entry) = host_entries.next() {
            let found = host_entry
                .and_then(|it| Ok((self.numbering.inode(identity.device, it.ino())?, it)));
            let (ino, host_entry) = match found {
                Ok(found) => found,
                Err(error) if listing.is_empty() => return Err(error),
                // The lookups so far count, so the guest must get them. Its next read will fail.
                Err(_) => return Ok(listing),
            };
            let name = host_entry.file_name();
            if listing.len() + len_of(name, detail) > room {
                return Ok(listing);
            }
            if !grafts.iter().any(|graft| graft.0.as_c_str() == name) {
                let dirent =
                    dirent(name, ino, host_entry.file_type(), host_entry.next_entry_cookie());
                self.add_entry(&mut listing, node, name, dirent, detail);
            }
        }
        let len: usize = grafts.iter().map(|graft| len_of(graft.0.as_c_str(), detail)).sum();
        if listing.len() + len <= room {
            for (name, file) in &grafts {
                let ino = self.numbering.inode(file.device, file.inode)?;
                let dirent = dirent(name.as_c_str(), ino, file.kind(), AFTER_GRAFTS);
                self.add_entry(&mut listing, node, name.as_c_str(), dirent, detail);
            }
        }
        Ok(listing)
    }

    fn add_entry(
        &mut self,
        listing: &mut Vec<u8>,
        parent: NodeId,
        name: &CStr,
        mut dirent: Dirent,
        detail: Detail,
    ) {
        let end = listing.len() + len_of(name, detail);
        if detail == Detail::Entries {
            // Without a node, as for `.` and `..`, the guest takes just the name.
            let entry = Name::new(name).and_then(|name| self.lookup(parent, name));
            dirent.ino = entry.map_or(dirent.ino, |entry| entry.attr.ino);
            listing.extend(entry.unwrap_or_default().as_bytes());
        }
        listing.extend(dirent.as_bytes());
        listing.extend(name.to_bytes());
        listing.resize(end, 0);
    }
}

fn len_of(name: &CStr, detail: Detail) -> usize {
    let prefix = if detail == Detail::Entries { size_of::<EntryOut>() } else { 0 };
    (prefix + size_of::<Dirent>() + name.count_bytes()).next_multiple_of(8)
}

fn dirent(name: &CStr, ino: u64, kind: FileType, next_offset: u64) -> Dirent {
    let kind = if kind == FileType::Unknown { 0 } else { kind.as_raw_mode() >> KIND_SHIFT };
    Dirent { ino, next_offset, name_len: name.count_bytes() as u32, kind }
}

//! Reading directories. The guest's offsets are the host's own, so nothing is kept between reads.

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
        if self.nodes.get(node)?.is_sealed {
            return Ok(listing);
        }
        self.directory(node)?;
        let directory = self.reader(node)?;
        let device = self.nodes.get(node)?.identity.device;
        fs::seek(&directory, SeekFrom::Start(offset))?;

        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut host_entries = RawDir::new(&directory, &mut buffer);
        while let Some(host_entry) = host_entries.next() {
            let found = host_entry.and_then(|it| Ok((self.numbering.inode(device, it.ino())?, it)));
            let (mut ino, host_entry) = match found {
                Ok(found) => found,
                Err(error) if listing.is_empty() => return Err(error),
                // The lookups so far count, so the guest must get them. Its next read will fail.
                Err(_) => break,
            };
            let name = host_entry.file_name();
            let prefix = if detail == Detail::Entries { size_of::<EntryOut>() } else { 0 };
            let len = (prefix + size_of::<Dirent>() + name.count_bytes()).next_multiple_of(8);
            let end = listing.len() + len;
            if end > room.min(MAX_LISTING) {
                break;
            }
            if detail == Detail::Entries {
                // Without a node, as for `.` and `..`, the guest takes just the name.
                let entry = Name::new(name).and_then(|name| self.lookup(node, name));
                ino = entry.map_or(ino, |entry| entry.attr.ino);
                listing.extend(entry.unwrap_or_default().as_bytes());
            }
            let dirent = Dirent {
                ino,
                next_offset: host_entry.next_entry_cookie(),
                name_len: name.count_bytes() as u32,
                kind: match host_entry.file_type() {
                    FileType::Unknown => 0,
                    kind => kind.as_raw_mode() >> KIND_SHIFT,
                },
            };
            listing.extend(dirent.as_bytes());
            listing.extend(name.to_bytes());
            listing.resize(end, 0);
        }
        Ok(listing)
    }
}

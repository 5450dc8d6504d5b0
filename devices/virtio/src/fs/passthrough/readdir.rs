//! READDIR and READDIRPLUS. The guest's offsets are the host's directory cookies, so the server
//! keeps no state between requests.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use fuse::{Dirent, EntryOut};
use rustix::fs::{self, FileType, RawDir, SeekFrom};
use rustix::io::Result;
use zerocopy::IntoBytes;

use super::PassthroughFs;
use crate::fs::host::Name;
use crate::fs::inode::store::NodeId;

/// Bounds the work of one request. The guest asks again for the rest.
const MAX_REPLY: usize = 32 << 10;

/// Converts the type bits of a mode to a `DT_*` value.
const DT_SHIFT: u32 = 12;

/// The offset after the bind mounts, which are listed last and in one reply. A host file system is
/// unlikely to use it as a cookie.
const END_OFFSET: u64 = i64::MAX as u64 - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReaddirKind {
    /// READDIR.
    Plain,
    /// READDIRPLUS: each name comes with the result of a lookup.
    Plus,
}

impl PassthroughFs {
    pub fn readdir(
        &mut self,
        nodeid: NodeId,
        offset: u64,
        max_size: usize,
        readdir_kind: ReaddirKind,
    ) -> Result<Vec<u8>> {
        let mut listing = Vec::new();
        if self.inodes.get(nodeid)?.is_masked || offset == END_OFFSET {
            return Ok(listing);
        }
        self.directory(nodeid)?;
        let directory = self.reader(nodeid)?;
        let file_id = self.inodes.get(nodeid)?.file_id;
        let binds = self.mounts.binds_in(file_id);
        let max_size = max_size.min(MAX_REPLY);
        fs::seek(&directory, SeekFrom::Start(offset))?;

        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut host_entries = RawDir::new(&directory, &mut buffer);
        while let Some(host_entry) = host_entries.next() {
            let found = host_entry
                .and_then(|it| Ok((self.id_map.guest_ino(file_id.device, it.ino())?, it)));
            let (ino, host_entry) = match found {
                Ok(found) => found,
                Err(error) if listing.is_empty() => return Err(error),
                // The entries so far have been counted as lookups, so return them. The next request
                // reports the error.
                Err(_) => return Ok(listing),
            };
            let name = host_entry.file_name();
            if listing.len() + entry_size(name, readdir_kind) > max_size {
                return Ok(listing);
            }
            if !binds.iter().any(|bind| bind.0.as_c_str() == name) {
                let dirent =
                    dirent(name, ino, host_entry.file_type(), host_entry.next_entry_cookie());
                self.add_entry(&mut listing, nodeid, name, dirent, readdir_kind);
            }
        }
        let len: usize = binds.iter().map(|bind| entry_size(bind.0.as_c_str(), readdir_kind)).sum();
        if listing.len() + len <= max_size {
            for (name, file) in &binds {
                let ino = self.id_map.guest_ino(file.device, file.inode)?;
                let dirent = dirent(name.as_c_str(), ino, file.kind(), END_OFFSET);
                self.add_entry(&mut listing, nodeid, name.as_c_str(), dirent, readdir_kind);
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
        readdir_kind: ReaddirKind,
    ) {
        let end = listing.len() + entry_size(name, readdir_kind);
        if readdir_kind == ReaddirKind::Plus {
            // If the lookup fails, as it does for `.` and `..`, node ID 0 gives the guest only the
            // name.
            let entry = Name::new(name).and_then(|name| self.lookup(parent, name));
            dirent.ino = entry.map_or(dirent.ino, |entry| entry.attr.ino);
            listing.extend(entry.unwrap_or_default().as_bytes());
        }
        listing.extend(dirent.as_bytes());
        listing.extend(name.to_bytes());
        listing.resize(end, 0);
    }
}

fn entry_size(name: &CStr, readdir_kind: ReaddirKind) -> usize {
    let prefix = if readdir_kind == ReaddirKind::Plus { size_of::<EntryOut>() } else { 0 };
    (prefix + size_of::<Dirent>() + name.count_bytes()).next_multiple_of(8)
}

fn dirent(name: &CStr, ino: u64, kind: FileType, off: u64) -> Dirent {
    let kind = if kind == FileType::Unknown { 0 } else { kind.as_raw_mode() >> DT_SHIFT };
    Dirent { ino, off, namelen: name.count_bytes() as u32, kind }
}

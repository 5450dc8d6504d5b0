//! The guest's code: the files that it comes from, and the changes to its pages.

mod files;
mod host_files;
mod version;

pub use self::files::{CodeFile, CodeFiles, Contents};
pub use self::host_files::HostFiles;
pub use self::version::Version;

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::note::PAGE;

/// The page at `offset`, if the file reaches it. Beyond a file's end, its last page is zero.
pub fn page_of(file: &File, offset: u64) -> Option<[u8; PAGE]> {
    let mut bytes = [0; PAGE];
    matches!(file.read_at(&mut bytes, offset), Ok(1..)).then_some(bytes)
}

//! The code of user processes. A page that is part of one of the host's files is saved by copying
//! that file, whose symbols decoders then have. Any other goes into a file of pages.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::CODE;
use crate::note::{PAGE, Page};

/// The guest chooses which files are copied, so their number and their size have bounds.
const MAX_FILES: usize = 16 << 10;
const MAX_COPIED: u64 = 2 << 30;
const MAX_KNOWN_PAGES: usize = 1 << 18;
const MAX_PATH: usize = 4000;

pub struct CodeStore {
    directory: PathBuf,
    shares: Vec<PathBuf>,
    pages: Option<File>,
    pages_size: u64,
    vdso: Option<(Arc<Path>, Arc<[u8]>)>,
    /// By the host's file.
    copies: HashMap<PathBuf, Arc<Path>>,
    copied: u64,
    /// By the page's id.
    places: HashMap<u64, (Arc<Path>, u64)>,
}

impl CodeStore {
    pub fn new(recording: &Path, shares: Vec<PathBuf>) -> Self {
        let (pages, vdso, copies, places) = Default::default();
        Self {
            directory: recording.join(CODE),
            shares,
            pages,
            pages_size: 0,
            vdso,
            copies,
            copied: 0,
            places,
        }
    }

    pub fn add_vdso(&mut self, bytes: Arc<[u8]>) -> io::Result<()> {
        let path = self.directory.join("vdso.so");
        fs::create_dir_all(&self.directory).and_then(|()| fs::write(&path, &bytes))?;
        self.vdso = Some((path.into(), bytes));
        Ok(())
    }

    /// The file that holds a page, and its offset there.
    pub fn place(&mut self, page: &Page) -> io::Result<(Arc<Path>, u64)> {
        if let Some(place) = self.places.get(&page.id) {
            return Ok(place.clone());
        }
        let in_vdso = self.vdso.as_ref().and_then(|(path, bytes)| {
            let index = bytes.chunks(PAGE).position(|it| *it == page.bytes[..PAGE])?;
            Some((path.clone(), (index * PAGE) as u64))
        });
        let place =
            in_vdso.or_else(|| self.place_in_copy(page)).map_or_else(|| self.append(page), Ok)?;
        if self.places.len() == MAX_KNOWN_PAGES {
            self.places.clear();
        }
        self.places.insert(page.id, place.clone());
        Ok(place)
    }

    fn place_in_copy(&mut self, page: &Page) -> Option<(Arc<Path>, u64)> {
        let (name, offset) = page.file.as_ref()?;
        let mut files = self.shares.iter().map(|share| share.join(name));
        let file = files.find(|file| {
            holds(self.copies.get(file).map_or(file, |copy| &**copy), *offset, page)
        })?;
        if let Some(copy) = self.copies.get(&file) {
            return Some((copy.clone(), *offset));
        }
        let copy = self.directory.join("files").join(file.strip_prefix("/").ok()?);
        let copied = self.copied + file.metadata().ok()?.len();
        if copied > MAX_COPIED
            || self.copies.len() == MAX_FILES
            || copy.as_os_str().len() > MAX_PATH
        {
            return None;
        }
        self.copied = copied;
        fs::create_dir_all(copy.parent()?).ok()?;
        // Not `fs::copy`, which would also copy a set-user-ID bit.
        io::copy(&mut File::open(&file).ok()?, &mut File::create(&copy).ok()?).ok()?;
        let copy = self.copies.entry(file).or_insert(copy.into());
        holds(copy, *offset, page).then(|| (copy.clone(), *offset))
    }

    fn append(&mut self, page: &Page) -> io::Result<(Arc<Path>, u64)> {
        let path = self.directory.join("pages");
        let file = match &mut self.pages {
            Some(file) => file,
            none => {
                none.insert(fs::create_dir_all(&self.directory).and_then(|()| File::create(&path))?)
            }
        };
        file.write_all(&page.bytes)?;
        self.pages_size += page.bytes.len() as u64;
        Ok((path.into(), self.pages_size - page.bytes.len() as u64))
    }
}

/// Beyond a file's end, its last page is zero.
fn holds(file: &Path, offset: u64, page: &Page) -> bool {
    let mut bytes = [0; PAGE];
    let read = file.is_file().then(|| File::open(file)?.read_at(&mut bytes, offset));
    matches!(read, Some(Ok(1..))) && bytes == page.bytes[..PAGE]
}

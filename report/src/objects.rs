//! Files of code, and the code that a perf.data holds itself. Nothing is read until it is needed.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use introspect::bytes::plain_name;
use object::{Object as _, ReadCache};

use super::search::{self, Bytes, Found, Search};
use super::symbols::{Function, Symbols};
use crate::perf_data::BuildId;

#[derive(Default)]
pub struct Object {
    /// As the recording has it.
    pub path: PathBuf,
    /// What reports call it.
    pub name: String,
    pub build_id: Option<BuildId>,
    /// Another file later took its path.
    pub was_replaced: bool,
    /// Older patches were made to other code at its addresses.
    pub loaded: u64,
    /// A list of symbols in the form of /proc/kallsyms, for a file that has none.
    kallsyms: Option<PathBuf>,
    found: OnceLock<Result<Found, &'static str>>,
    symbols: OnceLock<Symbols>,
}

impl Object {
    pub fn new(path: PathBuf, build_id: Option<BuildId>) -> Self {
        let name = plain_name(path.file_name().unwrap_or_default().as_encoded_bytes());
        Self { path, name, build_id, ..Self::default() }
    }

    /// The kernel's image, if there is one.
    pub fn kernel(file: Option<PathBuf>, kallsyms: Option<PathBuf>) -> Self {
        let kernel =
            Self { name: "kernel".into(), kallsyms, ..Self::new(search::KERNEL.into(), None) };
        kernel.with(file.map(Bytes::File).ok_or(search::NO_KERNEL))
    }

    /// A function that the kernel generated at `time`.
    pub fn generated(name: String, time: u64, code: Option<Vec<u8>>) -> Self {
        let (path, symbols) = (name.clone().into(), Symbols::of_one(name).into());
        let function =
            Self { path, name: "kernel".into(), loaded: time, symbols, ..Self::default() };
        function.with(code.map(Bytes::Memory).ok_or(search::NOT_SAVED))
    }

    fn with(self, bytes: Result<Bytes, &'static str>) -> Self {
        Self { found: bytes.map(|bytes| Found { bytes, is_doubtful: false }).into(), ..self }
    }

    /// Its bytes, or why they are not at hand.
    pub fn found(&self, search: &Search) -> Result<&Found, &'static str> {
        let find = || {
            let found = search.file(&self.path, self.build_id)?;
            Ok(Found { is_doubtful: found.is_doubtful || self.was_replaced, ..found })
        };
        self.found.get_or_init(find).as_ref().map_err(|&reason| reason)
    }

    pub fn is_doubtful(&self, search: &Search) -> bool {
        // Only such a one is worth finding before it is needed.
        (self.was_replaced || self.build_id.is_none())
            && self.found(search).is_ok_and(|found| found.is_doubtful)
    }

    /// The files that its code is, or was, in.
    pub fn files(&self, search: &Search) -> impl Iterator<Item = &PathBuf> {
        let found = match self.found(search) {
            Ok(Found { bytes: Bytes::File(file), .. }) => Some(file),
            _ => None,
        };
        found.into_iter().chain(Some(&self.path).filter(|it| it.is_absolute()))
    }

    /// Says that what was found is not what ran.
    pub fn reject(&mut self) {
        self.found = Err(search::CHANGED).into();
    }

    /// Up to `len` bytes. `file` keeps its file open from one call to the next.
    pub fn read(
        &self,
        search: &Search,
        file: &mut Option<File>,
        offset: u64,
        len: usize,
    ) -> Vec<u8> {
        match self.found(search).map(|found| &found.bytes) {
            Ok(Bytes::File(path)) => {
                let mut bytes = vec![0; len];
                *file = file.take().or_else(|| search::open(path));
                let count = file.as_ref().and_then(|file| file.read_at(&mut bytes, offset).ok());
                bytes.truncate(count.unwrap_or(0));
                bytes
            }
            Ok(Bytes::Memory(bytes)) => {
                bytes.get(offset as usize..).unwrap_or_default().iter().take(len).copied().collect()
            }
            Err(_) => Vec::new(),
        }
    }

    pub fn function_at(&self, search: &Search, offset: u64) -> Option<&Function> {
        self.symbols.get_or_init(|| self.read_symbols(search).unwrap_or_default()).at(offset)
    }

    fn read_symbols(&self, search: &Search) -> Option<Symbols> {
        match &self.found(search).ok()?.bytes {
            Bytes::File(path) => self.parse_symbols(&ReadCache::new(search::open(path)?)),
            Bytes::Memory(bytes) => self.parse_symbols(&bytes[..]),
        }
    }

    fn parse_symbols<'a>(&self, bytes: impl object::ReadRef<'a>) -> Option<Symbols> {
        let file = object::File::parse(bytes).ok()?;
        let id = file.build_id().ok().flatten().map(|note| BuildId::new(note, BuildId::MAX_LEN));
        let debug = id.filter(|_| file.symbol_table().is_none()).and_then(search::debug_file);
        Some(Symbols::read(&file, debug, self.kallsyms.as_deref()))
    }
}

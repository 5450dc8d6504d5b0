//! Files of code, and the functions in them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use object::{Object as _, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};

use crate::guest::listing;
use crate::plain_name;

/// Where in the file a function starts, and its size if that is known.
struct Function {
    offset: u64,
    size: Option<u64>,
    name: String,
}

/// A stretch of addresses, and the offset of its bytes.
#[derive(Clone, Copy)]
pub struct Segment {
    address: u64,
    size: u64,
    offset: u64,
}

#[derive(Default)]
struct Contents {
    segments: Vec<Segment>,
    functions: Vec<Function>,
}

pub struct Object {
    path: PathBuf,
    /// A list of symbols in the form of /proc/kallsyms, for a file that has none.
    kallsyms: Option<PathBuf>,
    pub name: String,
    contents: OnceLock<Contents>,
}

/// Only a regular file, since a path from a recording may name anything.
fn open(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

impl Object {
    pub fn new(path: PathBuf, kallsyms: Option<PathBuf>) -> Self {
        let name = match kallsyms {
            Some(_) => "kernel".into(),
            None => plain_name(path.file_name().unwrap_or_default().as_encoded_bytes()),
        };
        Self { path, kallsyms, name, contents: OnceLock::new() }
    }

    /// Up to `len` bytes.
    pub fn read(&self, offset: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let count = open(&self.path).and_then(|file| file.read_at(&mut bytes, offset).ok());
        bytes.truncate(count.unwrap_or(0));
        bytes
    }

    /// Where in the file an address of its own lies.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        offset_of(&self.contents().segments, address)
    }

    pub fn function_at(&self, offset: u64) -> Option<&str> {
        let functions = &self.contents().functions;
        let function =
            &functions[functions.partition_point(|it| it.offset <= offset).checked_sub(1)?];
        function.size.is_none_or(|size| offset - function.offset < size).then_some(&function.name)
    }

    fn contents(&self) -> &Contents {
        self.contents.get_or_init(|| self.load().unwrap_or_default())
    }

    fn load(&self) -> Option<Contents> {
        let cache = ReadCache::new(open(&self.path)?);
        let file = object::File::parse(&cache).ok()?;
        let segment = |it: object::Segment<'_, '_, _>| Segment {
            address: it.address(),
            size: it.file_range().1,
            offset: it.file_range().0,
        };
        let segments: Vec<_> = file.segments().map(segment).collect();
        let function = |address, size, name: &[u8]| {
            Some(Function { offset: offset_of(&segments, address)?, size, name: plain_name(name) })
        };
        let own = file.dynamic_symbols().chain(file.symbols());
        let own = own.filter(|it| it.kind() == SymbolKind::Text && !it.is_undefined());
        let mut functions: Vec<_> = own
            .filter_map(|it| {
                function(
                    it.address(),
                    Some(it.size()).filter(|&size| size > 0),
                    it.name_bytes().ok()?,
                )
            })
            .collect();
        let text = self.kallsyms.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        let listed =
            text.iter().flat_map(|it| listing::parse(it)).filter(|it| "TtWw".contains(it.kind));
        functions.extend(listed.filter_map(|it| function(it.address, None, it.name.as_bytes())));
        // Of several names for one function, the last wins: that with the fewest underscores in front.
        functions.sort_by_key(|it| {
            (it.offset, std::cmp::Reverse(it.name.bytes().take_while(|&it| it == b'_').count()))
        });
        Some(Contents { segments, functions })
    }
}

fn offset_of(segments: &[Segment], address: u64) -> Option<u64> {
    let segment = segments.iter().find(|it| address.wrapping_sub(it.address) < it.size)?;
    segment.offset.checked_add(address - segment.address)
}

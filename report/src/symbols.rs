//! The functions in an ELF file, by their offsets in it.

use std::fs::File;
use std::path::Path;

use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use introspect::bytes::plain_name;
use introspect::listing;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, ReadRef, SymbolKind};

pub struct Function {
    pub offset: u64,
    size: Option<u64>,
    /// A stripped file still has the bounds of its functions, for unwinding.
    pub name: Option<String>,
}

/// A stretch of addresses, and the offset of its bytes.
#[derive(Clone, Copy)]
pub struct Segment {
    pub address: u64,
    pub size: u64,
    pub offset: u64,
}

/// A module has only sections, as has the code that `perf inject --jit` saves.
pub fn segments<'a>(file: &object::File<'a, impl ReadRef<'a>>) -> Vec<Segment> {
    let segment = |address, (offset, size)| Segment { address, size, offset };
    let loaded: Vec<_> = file.segments().map(|it| segment(it.address(), it.file_range())).collect();
    let text = || {
        file.section_by_name(".text").and_then(|it| Some(segment(it.address(), it.file_range()?)))
    };
    if loaded.is_empty() { text().into_iter().collect() } else { loaded }
}

pub fn offset_of(segments: &[Segment], address: u64) -> Option<u64> {
    let segment = segments.iter().find(|it| address.wrapping_sub(it.address) < it.size)?;
    segment.offset.checked_add(address - segment.address)
}

#[derive(Default)]
pub struct Symbols(Vec<Function>);

impl Symbols {
    pub fn of_one(name: String) -> Self {
        Self(vec![Function { offset: 0, size: None, name: Some(name) }])
    }

    /// `debug` has the symbols that were stripped from the file. `kallsyms` lists those of a kcore.
    pub fn read<'a>(
        file: &object::File<'a, impl ReadRef<'a>>,
        debug: Option<File>,
        kallsyms: Option<&Path>,
    ) -> Self {
        let segments = segments(file);
        let function = |address, size, name: Option<&[u8]>| {
            Some(Function {
                offset: offset_of(&segments, address)?,
                size,
                name: name.map(plain_name),
            })
        };
        let mut functions = Vec::new();
        let mut add =
            |address, size, name: &[u8]| functions.extend(function(address, size, Some(name)));
        each_symbol(file, &mut add);
        if let Some(debug) = debug.map(ReadCache::new) {
            object::File::parse(&debug).iter().for_each(|debug| each_symbol(debug, &mut add));
        }
        let text = kallsyms.and_then(|path| std::fs::read_to_string(path).ok());
        let listed = text.iter().flat_map(|it| listing::parse(it));
        for listed in listed.filter(|it| "TtWw".contains(it.kind)) {
            add(listed.address, None, listed.name.as_bytes());
        }
        // Of several names for one function, the last wins: that with the fewest underscores in front.
        let order = |function: &Function| {
            let name = function.name.iter().flat_map(|name| name.bytes());
            (function.offset, std::cmp::Reverse(name.take_while(|&it| it == b'_').count()))
        };
        functions.sort_by_key(order);
        let mut symbols = Self(functions);
        let nameless: Vec<_> = unwound(file)
            .into_iter()
            .filter_map(|(address, size)| function(address, Some(size), None))
            .filter(|it| {
                symbols
                    .at(it.offset)
                    .is_none_or(|named| named.size.is_none() && named.offset < it.offset)
            })
            .collect();
        symbols.0.extend(nameless);
        symbols.0.sort_by_key(|function| function.offset);
        symbols
    }

    pub fn at(&self, offset: u64) -> Option<&Function> {
        let function = self.0[..self.0.partition_point(|it| it.offset <= offset)].last()?;
        function.size.is_none_or(|size| offset - function.offset < size).then_some(function)
    }
}

/// Weak ones come first.
fn each_symbol<'a>(
    file: &object::File<'a, impl ReadRef<'a>>,
    add: &mut impl FnMut(u64, Option<u64>, &[u8]),
) {
    // Without segments, all sections have the same addresses.
    let text = file.section_by_name(".text").filter(|_| file.segments().next().is_none());
    let symbols = || file.dynamic_symbols().chain(file.symbols());
    for symbol in symbols().filter(|it| it.is_weak()).chain(symbols().filter(|it| !it.is_weak())) {
        if symbol.kind() == SymbolKind::Text
            && !symbol.is_undefined()
            && text.as_ref().is_none_or(|text| symbol.section_index() == Some(text.index()))
            && let Ok(name) = symbol.name_bytes()
        {
            let unversioned = name.split(|&it| it == b'@').next().unwrap_or(name);
            add(symbol.address(), Some(symbol.size()).filter(|&size| size > 0), unversioned);
        }
    }
}

/// The address and the size of each function in `.eh_frame`. A PLT has one entry there for all its
/// stubs, so it is given no size.
fn unwound<'a>(file: &object::File<'a, impl ReadRef<'a>>) -> Vec<(u64, u64)> {
    let Some(section) = file.section_by_name(".eh_frame") else { return Vec::new() };
    let mut frames = EhFrame::new(section.data().unwrap_or_default(), LittleEndian);
    frames.set_address_size(if file.is_64() { 8 } else { 4 });
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let plts = file.sections().filter(|it| it.name().is_ok_and(|name| name.starts_with(".plt")));
    let plts: Vec<_> = plts.map(|it| it.address()).collect();
    let (mut entries, mut functions) = (frames.entries(&bases), Vec::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(fde) = partial.parse(EhFrame::cie_from_offset)
        {
            let address = fde.initial_address();
            functions.push((address, if plts.contains(&address) { 0 } else { fde.len() }));
        }
    }
    functions
}

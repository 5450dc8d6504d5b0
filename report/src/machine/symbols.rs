//! The functions in an ELF file, by their offsets in it.

use std::fs::File;
use std::path::Path;

use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian, UnwindSection};
use introspect::bytes::sanitize_name;
use introspect::kallsyms;
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, ReadCache, ReadRef, SymbolKind};

pub struct Function {
    pub offset: u64,
    size: Option<u64>,
    /// `None` in a stripped file, where only `.eh_frame` gives the function's bounds.
    pub name: Option<String>,
}

/// A range of addresses, and its offset in the file.
#[derive(Clone, Copy)]
pub struct Segment {
    pub address: u64,
    pub size: u64,
    pub offset: u64,
}

/// A file's loadable segments, or else its `.text`: modules and the files of `perf inject --jit`
/// have only sections.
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
    pub fn single(name: String) -> Self {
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
                name: name.map(sanitize_name),
            })
        };
        let mut functions = Vec::new();
        let mut add =
            |address, size, name: &[u8]| functions.extend(function(address, size, Some(name)));
        for_each_symbol(file, &mut add);
        if let Some(debug) = debug.map(ReadCache::new) {
            object::File::parse(&debug).iter().for_each(|debug| for_each_symbol(debug, &mut add));
        }
        let text = kallsyms.and_then(|path| std::fs::read_to_string(path).ok());
        let kernel_symbols = text.iter().flat_map(|it| kallsyms::parse(it));
        for symbol in kernel_symbols.filter(|it| "TtWw".contains(it.kind)) {
            add(symbol.address, None, symbol.name.as_bytes());
        }
        // Of several names for one function, the last wins: that with the fewest underscores in front.
        let order = |function: &Function| {
            let name = function.name.iter().flat_map(|name| name.bytes());
            (function.offset, std::cmp::Reverse(name.take_while(|&it| it == b'_').count()))
        };
        functions.sort_by_key(order);
        let mut symbols = Self(functions);
        let nameless: Vec<_> = eh_frame_functions(file)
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

/// Visits the function symbols, weak ones first, so that strong names win.
fn for_each_symbol<'a>(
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
fn eh_frame_functions<'a>(file: &object::File<'a, impl ReadRef<'a>>) -> Vec<(u64, u64)> {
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

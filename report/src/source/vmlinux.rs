//! Tells whether a vmlinux is the kernel of a kcore, which has no build-id.

use std::collections::HashSet;
use std::path::Path;

use object::{Object, ObjectSymbol, ReadCache};

use crate::machine::dso_finder;
use crate::machine::symbols::{Segment, Symbols, address_of};

/// How far the kernel was moved from where `path` has it. `None` unless that file has each of the
/// image's `symbols` at the same place.
pub fn kaslr_offset(path: &Path, symbols: &Symbols, segments: &[Segment]) -> Option<u64> {
    let cache = ReadCache::new(dso_finder::open(path)?);
    let file = object::File::parse(&cache).ok()?;
    let [start, end] = ["_text", "_etext"].map(|name| Some(file.symbol_by_name(name)?.address()));
    let linked: HashSet<_> =
        file.symbols().filter_map(|it| Some((it.name().ok()?, it.address()))).collect();
    let running = || {
        symbols
            .functions()
            .iter()
            .filter_map(|it| Some((it.name.as_deref()?, address_of(segments, it.offset)?)))
    };
    let offset = running().find(|it| it.0 == "_text")?.1.wrapping_sub(start?);
    let text = start?..end?;
    let moved_back = running().map(|(name, address)| (name, address.wrapping_sub(offset)));
    moved_back.filter(|it| text.contains(&it.1)).all(|it| linked.contains(&it)).then_some(offset)
}

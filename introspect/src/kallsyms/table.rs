//! The kernel's symbols by name. There are some 200,000, so their names share one allocation.

use std::fmt::Write;

use crate::bytes::sanitize_name;

struct Entry {
    address: u64,
    /// The offset of its name in `names`.
    start: u32,
    len: u16,
    /// Its type, as nm(1) prints it.
    kind: u8,
}

impl Entry {
    fn name<'a>(&self, names: &'a str) -> &'a str {
        &names[self.start as usize..][..self.len.into()]
    }
}

/// Symbols in the order of their addresses.
pub struct SymbolList {
    names: String,
    entries: Vec<Entry>,
}

impl SymbolList {
    pub fn with_capacity(count: usize) -> Self {
        Self { names: String::new(), entries: Vec::with_capacity(count) }
    }

    /// Returns `None` if the name's offset or length overflows its field.
    pub fn push(&mut self, address: u64, kind: u8, name: &[u8]) -> Option<()> {
        let name = sanitize_name(name);
        let (start, len) = (self.names.len().try_into().ok()?, name.len().try_into().ok()?);
        self.names.push_str(&name);
        self.entries.push(Entry { address, start, len, kind });
        Some(())
    }

    pub fn last_address(&self) -> Option<u64> {
        Some(self.entries.last()?.address)
    }

    /// The functions from `start` on, as /proc/kallsyms lists them.
    pub fn list_functions(&self, start: u64) -> String {
        let mut listing = String::new();
        let is_function = |it: &&Entry| b"TtWw".contains(&it.kind) && it.address >= start;
        for it in self.entries.iter().filter(is_function) {
            let (kind, name) = (char::from(it.kind), it.name(&self.names));
            _ = writeln!(listing, "{:016x} {kind} {name}", it.address);
        }
        listing
    }

    /// Sorts the symbols by name, for look-ups.
    pub fn index(mut self) -> SymbolTable {
        self.names.shrink_to_fit();
        self.entries.sort_unstable_by_key(|it| (it.name(&self.names), it.address));
        SymbolTable(self)
    }
}

/// The same symbols, in the order of their names.
pub struct SymbolTable(SymbolList);

impl SymbolTable {
    /// The lowest address that has this name.
    pub fn address(&self, name: &str) -> Option<u64> {
        let SymbolList { names, entries } = &self.0;
        let first = entries.get(entries.partition_point(|it| it.name(names) < name))?;
        (first.name(names) == name).then_some(first.address)
    }

    /// The address of the first symbol above `address`.
    pub fn next_after(&self, address: u64) -> Option<u64> {
        self.0.entries.iter().map(|it| it.address).filter(|&it| it > address).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn duplicate_name_resolves_to_lowest_address() {
        let mut list = SymbolList::with_capacity(0);
        for (address, kind, name) in
            [(1, b'D', "z"), (2, b't', "f"), (4, b'T', "a"), (8, b't', "f")]
        {
            list.push(address, kind, name.as_bytes()).unwrap();
        }
        assert_eq!(list.list_functions(4), "0000000000000004 T a\n0000000000000008 t f\n");
        let table = list.index();
        assert_eq!(
            ["f", "z", "g", "zz"].map(|it| table.address(it)),
            [Some(2), Some(1), None, None]
        );
        assert_eq!([4, 8].map(|it| table.next_after(it)), [Some(8), None]);
    }
}

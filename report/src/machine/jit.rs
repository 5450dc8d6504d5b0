//! The names that a JIT has given to its code, from perf's map or from a jitdump.
//!
//! The formats are in Linux's `tools/perf/Documentation`: `jit-interface.txt` and
//! `jitdump-specification.txt`.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use introspect::bytes::{c_string, read_le};
use recording::format::jit_file_names;

use super::dso_finder;
use super::symbols::Function;

const MAX_FILE_SIZE: u64 = 1 << 30;

/// How many functions that start before an address are tried for it.
const MAX_CANDIDATES: usize = 64;

const JITDUMP_MAGIC: u64 = 0x4A69_5444;
const JIT_CODE_LOAD: u64 = 0;
const JIT_CODE_MOVE: u64 = 1;

#[derive(Default)]
pub struct JitSymbols {
    /// By address, which a function has as its offset.
    entries: Vec<Entry>,
    dump: Vec<u8>,
}

struct Entry {
    function: Function,
    /// Its place in the files, where later entries replace earlier ones.
    order: usize,
    /// Its bytes in the dump.
    code: Range<usize>,
}

impl JitSymbols {
    /// Reads the files of one process, as far as they are whole.
    pub fn read(directory: &Path, pid: u32) -> Self {
        let [map, dump] = jit_file_names(pid).map(|name| {
            let (file, mut bytes) = (dso_finder::open(&directory.join(name)), Vec::new());
            file.map(|it| it.take(MAX_FILE_SIZE).read_to_end(&mut bytes));
            bytes
        });
        Self::parse(&map, dump)
    }

    fn parse(map: &[u8], dump: Vec<u8>) -> Self {
        let mut symbols = Self::default();
        String::from_utf8_lossy(map).lines().for_each(|line| _ = symbols.add_line(line));
        symbols.add_dump(&dump);
        symbols.entries.sort_by_key(|it| it.function.offset);
        Self { dump, ..symbols }
    }

    fn add(&mut self, address: u64, size: u64, name: &[u8], code: Range<usize>) {
        let function = Function::new(address, Some(size), Some(name));
        self.entries.push(Entry { function, order: self.entries.len(), code });
    }

    fn add_line(&mut self, line: &str) -> Option<()> {
        let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
        let (address, rest) = line.trim().split_once(' ')?;
        let (size, name) = rest.trim_start().split_once(' ')?;
        self.add(number(address)?, number(size)?, name.trim_start().as_bytes(), 0..0);
        Some(())
    }

    fn add_dump(&mut self, dump: &[u8]) -> Option<()> {
        read_le::<4>(dump, 0).filter(|&it| it == JITDUMP_MAGIC)?;
        let (mut at, mut loaded) = (read_le::<4>(dump, 8)? as usize, HashMap::new());
        loop {
            let size = read_le::<4>(dump, at + 4).filter(|&it| it >= 16)? as usize;
            let record = dump.get(at..at + size)?;
            let word = |index: usize| read_le::<8>(record, 8 * index);
            match read_le::<4>(record, 0)? {
                JIT_CODE_LOAD => {
                    let name = c_string(record.get(56..)?);
                    // The name may be padded.
                    let code = at + size.saturating_sub(word(5)? as usize)..at + size;
                    loaded.insert(word(6)?, (name, code.clone()));
                    self.add(word(4)?, word(5)?, name, code);
                }
                JIT_CODE_MOVE => {
                    if let Some((name, code)) = loaded.get(&word(7)?) {
                        self.add(word(5)?, word(6)?, name, code.clone());
                    }
                }
                _ => {}
            }
            at += size;
        }
    }

    /// The function at `address`, where the bytes `code` ran. Of several that have been there, it is
    /// the one whose dumped bytes agree furthest, or else the last.
    pub fn at(&self, address: u64, code: &[u8]) -> Option<&Function> {
        let before =
            &self.entries[..self.entries.partition_point(|it| it.function.offset <= address)];
        let candidates =
            before.iter().rev().take(MAX_CANDIDATES).filter(|it| it.function.holds(address));
        let agreement = |entry: &Entry| {
            let dumped =
                self.dump[entry.code.clone()].get((address - entry.function.offset) as usize..);
            dumped.unwrap_or_default().iter().zip(code).take_while(|(a, b)| a == b).count()
        };
        candidates.max_by_key(|it| (agreement(it), it.order)).map(|it| &it.function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u64, words: &[u64], rest: &[u8]) -> Vec<u8> {
        let size = (8 + 8 * words.len() + rest.len()) as u64;
        let words = [size << 32 | kind].into_iter().chain(words.iter().copied());
        words.flat_map(u64::to_le_bytes).chain(rest.iter().copied()).collect()
    }

    #[test]
    fn an_address_that_is_reused_is_named_by_its_bytes_or_else_by_the_last_entry() {
        let dump = [
            &record(JITDUMP_MAGIC, &[16], b"")[..],
            &record(JIT_CODE_LOAD, &[0, 0, 0, 0x100, 3, 1], b"first\0abc"),
            &record(JIT_CODE_LOAD, &[0, 0, 0, 0x100, 3, 2], b"second\0abd"),
            &record(JIT_CODE_MOVE, &[0, 0, 0, 0x100, 0x200, 3, 1], b""),
            b"cut short",
        ];
        let map = b"10 8 old\r\nnonsense\n0x0000000000000010  0x8 JS:*new a.js:1\n";
        let symbols = JitSymbols::parse(map, dump.concat());
        let name =
            |address, code: &[u8]| symbols.at(address, code).and_then(|it| it.name.as_deref());
        assert_eq!([name(0x17, b""), name(0x18, b"")], [Some("JS:*new a.js:1"), None]);
        assert_eq!([name(0x101, b"bc"), name(0x101, b"bd")], [Some("first"), Some("second")]);
        assert_eq!([name(0x101, b"x"), name(0x200, b"abc")], [Some("second"), Some("first")]);
    }
}

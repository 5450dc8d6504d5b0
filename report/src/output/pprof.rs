//! Writes a call tree in pprof's format. The messages are the parts of its `profile.proto` that this
//! needs.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;

use super::call_tree::CallTree;
use super::totals::function_source;
use crate::decode::functions::Functions;
use crate::source::Symbolizer;

/// Messages that follow each other merge, so a profile is written in pieces.
#[derive(Message)]
struct Profile {
    #[prost(message, tag = 1)]
    sample_type: Option<ValueType>,
    #[prost(message, tag = 2)]
    sample: Option<Sample>,
    #[prost(message, tag = 3)]
    mapping: Option<Mapping>,
    #[prost(message, tag = 4)]
    location: Option<Location>,
    #[prost(message, tag = 5)]
    function: Option<Function>,
    #[prost(string, repeated, tag = 6)]
    string_table: Vec<String>,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = 1)]
    kind: u64,
    #[prost(uint64, tag = 2)]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = 1)]
    location_id: Vec<u64>,
    #[prost(uint64, tag = 2)]
    value: u64,
    #[prost(message, required, tag = 3)]
    label: Label,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = 1)]
    key: u64,
    #[prost(uint64, tag = 2)]
    text: u64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(bool, tag = 7)]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    mapping_id: u64,
    #[prost(message, required, tag = 4)]
    line: Line,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = 1)]
    function_id: u64,
    #[prost(uint32, tag = 2)]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    name: u64,
    #[prost(uint64, tag = 4)]
    filename: u64,
}

#[derive(Default)]
struct Strings(HashMap<String, u64>);

impl Strings {
    fn index(&mut self, text: &str) -> u64 {
        let next = self.0.len() as u64;
        *self.0.entry(text.into()).or_insert(next)
    }
}

pub fn write(
    tree: &CallTree,
    functions: &Functions,
    symbolizer: &mut Symbolizer<'_>,
    out: &mut dyn Write,
) -> io::Result<()> {
    const MAPPING: u64 = 1;
    let mut out = GzEncoder::new(out, Compression::fast());
    let mut write = |piece: Profile| out.write_all(&piece.encode_to_vec());
    let (mut strings, mut labels) = (Strings::default(), BTreeSet::new());
    let [_, kind, unit, key] = ["", "instructions", "count", "comm"].map(|it| strings.index(it));
    let mapping = Some(Mapping { id: MAPPING, has_functions: true });
    write(Profile { sample_type: Some(ValueType { kind, unit }), mapping, ..Profile::default() })?;
    for leaf in tree.leaves() {
        let mut stack: Vec<_> = tree.stack(leaf).collect();
        let text = stack.pop().map_or(0, |task| strings.index(&tree.name(task, functions)));
        labels.extend(stack.iter().map(|it| it.label));
        let location_id = stack.iter().map(|it| u64::from(it.label) + 1).collect();
        let sample =
            Some(Sample { location_id, value: leaf.instructions, label: Label { key, text } });
        write(Profile { sample, ..Profile::default() })?;
    }
    for label in labels {
        let (id, (name, file)) = (u64::from(label) + 1, functions.names(label));
        let (source, line) =
            function_source(label, functions, symbolizer).unwrap_or((file.to_string(), 0));
        let function =
            Some(Function { id, name: strings.index(&name), filename: strings.index(&source) });
        let location =
            Some(Location { id, mapping_id: MAPPING, line: Line { function_id: id, line } });
        write(Profile { function, location, ..Profile::default() })?;
    }
    let mut table = Vec::from_iter(strings.0);
    table.sort_by_key(|it| it.1);
    write(Profile {
        string_table: table.into_iter().map(|it| it.0).collect(),
        ..Profile::default()
    })?;
    out.finish().map(drop)
}

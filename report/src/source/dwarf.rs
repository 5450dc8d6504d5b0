//! One file's DWARF: the frames at an address, and the rows of its line tables.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use addr2line::Context;
use gimli::{
    EndianArcSlice, FileEntry, LineProgramHeader, LittleEndian, Reader as _, SectionId, UnitRef,
};
use object::{Object, ObjectSection, ReadCache};

use crate::machine::demangle::{demangle, printable};
use crate::machine::dso_finder::{self, DsoFinder};

type Reader = EndianArcSlice<LittleEndian>;

/// What DWARF says of one frame.
pub struct DwarfFrame {
    pub name: Option<String>,
    pub source: Option<String>,
    pub line: Option<u32>,
    /// Tells apart the inlined copies of a function.
    pub entry: Option<usize>,
}

/// A row of a line table.
pub struct Row<'a> {
    /// Empty if another row starts at the same address.
    pub addresses: Range<u64>,
    pub source: &'a Rc<str>,
    pub line: u32,
    /// A statement begins here.
    pub is_statement: bool,
}

pub struct Dwarf {
    sections: Arc<gimli::Dwarf<Reader>>,
    context: Context<Reader>,
    /// The first error that has come up since it was loaded.
    damage: OnceCell<gimli::Error>,
}

impl Dwarf {
    pub fn load(path: &Path, finder: &DsoFinder) -> Result<Self, Box<dyn Error>> {
        let (mut sections, supplementary) = read_sections(path, finder)?;
        if let Some(path) = supplementary {
            sections.set_sup(read_sections(&path, finder)?.0);
        }
        let (sections, damage) = (Arc::new(sections), OnceCell::new());
        // The context passes over what it cannot parse.
        let mut headers = sections.units();
        while let Some(header) = headers.next()? {
            sections.unit(header).err().map(|error| damage.set(error));
        }
        Ok(Self { context: Context::from_arc_dwarf(sections.clone())?, sections, damage })
    }

    /// Says why some lines are missing, if they are.
    pub fn damage(&self) -> Option<String> {
        self.damage.get().map(|error| format!("some of its debug information is damaged: {error}"))
    }

    fn note<T>(&self, result: gimli::Result<T>) -> Option<T> {
        result.map_err(|error| self.damage.set(error)).ok()
    }

    /// Innermost first.
    pub fn frames(&self, address: u64) -> Vec<DwarfFrame> {
        let Some(mut frames) = self.note(self.context.find_frames(address).skip_all_loads()) else {
            return Vec::new();
        };
        let convert = |frame: addr2line::Frame<'_, Reader>| DwarfFrame {
            name: frame.function.and_then(|it| Some(demangle(&it.raw_name().ok()?))),
            source: frame.location.as_ref().and_then(|it| Some(normalize(it.file?.as_ref()))),
            line: frame.location.and_then(|it| it.line),
            entry: frame.dw_die_offset.map(|it| it.0),
        };
        std::iter::from_fn(|| self.note(frames.next())?).map(convert).collect()
    }

    /// Visits the rows that have a line. `is_code` says whether a sequence starts in code that was
    /// linked, since the linker leaves those of the code that it drops.
    pub fn for_each_row(&self, is_code: impl Fn(u64) -> bool, mut visit: impl FnMut(Row<'_>)) {
        let mut headers = self.sections.units();
        while let Some(header) = self.note(headers.next()).flatten() {
            let unit = self.sections.unit(header);
            self.note(
                unit.and_then(|it| unit_rows(it.unit_ref(&self.sections), &is_code, &mut visit)),
            );
        }
    }
}

fn read_sections(
    path: &Path,
    finder: &DsoFinder,
) -> Result<(gimli::Dwarf<Reader>, Option<PathBuf>), Box<dyn Error>> {
    const UNUSED: [SectionId; 5] = [
        SectionId::DebugLoc,
        SectionId::DebugLocLists,
        SectionId::DebugMacinfo,
        SectionId::DebugMacro,
        SectionId::DebugTypes,
    ];
    let cache = ReadCache::new(dso_finder::open(path).ok_or("it cannot be opened")?);
    let file = object::File::parse(&cache)?;
    let sections = gimli::Dwarf::load(|id| {
        let section = file.section_by_name(id.name()).filter(|_| !UNUSED.contains(&id));
        let bytes = section.map(|it| it.uncompressed_data()).transpose()?.unwrap_or_default();
        Ok::<_, object::Error>(Reader::new(Arc::from(&*bytes), LittleEndian))
    })?;
    Ok((sections, finder.supplementary_file(path, &file)))
}

fn unit_rows(
    unit: UnitRef<'_, Reader>,
    is_code: impl Fn(u64) -> bool,
    visit: &mut impl FnMut(Row<'_>),
) -> gimli::Result<()> {
    let Some(mut rows) = unit.line_program.clone().map(|it| it.rows()) else { return Ok(()) };
    let mut sources = HashMap::<u64, Rc<str>>::new();
    // The last row, and whether its sequence is wanted.
    let mut last: Option<(gimli::LineRow, bool)> = None;
    while let Some((header, &next)) = rows.next_row()? {
        if let Some((row, true)) = last
            && let Some((line, file)) = row.line().zip(row.file(header))
        {
            let source = match sources.entry(row.file_index()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(source_path(unit, header, file)?.into()),
            };
            let line = line.get() as u32;
            visit(Row {
                addresses: row.address()..next.address(),
                source,
                line,
                is_statement: row.is_stmt(),
            });
        }
        let is_wanted = last.map_or_else(|| is_code(next.address()), |it| it.1);
        last = (!next.end_sequence()).then_some((next, is_wanted));
    }
    Ok(())
}

fn source_path(
    unit: UnitRef<'_, Reader>,
    header: &LineProgramHeader<Reader>,
    file: &FileEntry<Reader>,
) -> gimli::Result<String> {
    let mut path = PathBuf::new();
    // Directory 0 is that of the compilation.
    let directory = file.directory(header).filter(|_| file.directory_index() != 0);
    let directory = directory.map(|it| unit.attr_string(it)).transpose()?;
    for part in [unit.comp_dir.clone(), directory, Some(unit.attr_string(file.path_name())?)]
        .into_iter()
        .flatten()
    {
        path.push(&*part.to_string_lossy()?);
    }
    Ok(normalize(&path))
}

/// Gives a header the same path in every unit that includes it.
fn normalize(path: &Path) -> String {
    let mut plain = PathBuf::new();
    for part in path.components().filter(|it| *it != Component::CurDir) {
        if part == Component::ParentDir && plain.file_name().is_some() {
            plain.pop();
        } else {
            plain.push(part);
        }
    }
    printable(&plain.to_string_lossy())
}

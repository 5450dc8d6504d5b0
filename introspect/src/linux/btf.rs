//! A minimal BTF parser that yields the sizes of kernel structures and the offsets of their
//! members.

use std::collections::HashMap;

use crate::bytes::{c_string, read_le};

const MAGIC: u64 = 0xEB9F;
const TYPE_SIZE: usize = 12;
const MEMBER_SIZE: usize = 12;
const STRUCT: u64 = 4;
const UNION: u64 = 5;

/// Limits on the nesting of anonymous members, and on the members visited by one search.
const MAX_DEPTH: u8 = 8;
const MAX_MEMBERS: usize = 10_000;

pub struct Btf<'a> {
    /// Indexed by type ID, from 1. Each slice runs from its type to the end of the section.
    types: Vec<&'a [u8]>,
    strings: &'a [u8],
    structures: HashMap<&'a [u8], usize>,
}

/// A type's `BTF_KIND_*`, and its number of members, parameters or enumerators.
fn kind_and_vlen(entry: &[u8]) -> Option<(u64, usize)> {
    let info = read_le::<4>(entry, 4)?;
    Some((info >> 24 & 0x1F, info as usize & 0xFFFF))
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        read_le::<2>(bytes, 0).filter(|&magic| magic == MAGIC)?;
        let field = |index: usize| Some(read_le::<4>(bytes, 4 * index)? as usize);
        let section = |index| bytes.get(field(1)? + field(index)?..)?.get(..field(index + 1)?);
        let (mut rest, strings) = (section(2)?, section(4)?);
        let mut btf = Self { types: vec![&[]], strings, structures: HashMap::new() };
        while let Some((kind, count)) = kind_and_vlen(rest) {
            if kind == STRUCT {
                btf.structures.entry(btf.name(rest)?).or_insert(btf.types.len());
            }
            btf.types.push(rest);
            let trailer = match kind {
                1 | 14 | 17 => 4,
                3 => 12,
                STRUCT | UNION | 15 | 19 => 12 * count,
                6 | 13 => 8 * count,
                _ => 0,
            };
            rest = rest.get(TYPE_SIZE + trailer..)?;
        }
        Some(btf)
    }

    /// The name of a type or a member.
    fn name(&self, entry: &[u8]) -> Option<&'a [u8]> {
        let text = self.strings.get(read_le::<4>(entry, 0)? as usize..)?;
        Some(c_string(&text[..text.len().min(128)]))
    }

    pub fn size(&self, structure: &str) -> Option<u64> {
        read_le::<4>(self.types[*self.structures.get(structure.as_bytes())?], 8)
    }

    /// The byte offset of a member, which may be nested in anonymous structures and unions.
    pub fn offset(&self, structure: &str, member: &str) -> Option<u64> {
        let id = *self.structures.get(structure.as_bytes())?;
        self.find_member(id, member.as_bytes(), MAX_DEPTH, &mut { MAX_MEMBERS })
    }

    fn find_member(
        &self,
        id: usize,
        name_to_find: &[u8],
        depth: u8,
        budget: &mut usize,
    ) -> Option<u64> {
        let entry = self.types.get(id)?;
        let (_, count) = kind_and_vlen(entry)
            .filter(|kind_and_vlen| matches!(kind_and_vlen.0, STRUCT | UNION))?;
        entry.get(TYPE_SIZE..)?.chunks_exact(MEMBER_SIZE).take(count).find_map(|member| {
            *budget = budget.checked_sub(1)?;
            let (id, offset) =
                (read_le::<4>(member, 4)? as usize, (read_le::<4>(member, 8)? & 0xFF_FFFF) / 8);
            if self.name(member)? == name_to_find {
                return Some(offset);
            }
            // Descend only into anonymous structures and unions.
            self.name(self.types.get(id)?).filter(|name| name.is_empty())?;
            Some(offset + self.find_member(id, name_to_find, depth.checked_sub(1)?, budget)?)
        })
    }
}

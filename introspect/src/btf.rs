//! The layout of the kernel's structures, from its BTF. Only sizes and offsets are wanted, and the
//! bytes are the guest's, so this reads no more than that.

use std::collections::HashMap;

use crate::bytes::{c_string, number};

const MAGIC: u64 = 0xEB9F;
const TYPE_SIZE: usize = 12;
const MEMBER_SIZE: usize = 12;
const STRUCT: u64 = 4;
const UNION: u64 = 5;

/// How deep unnamed members may nest, and how many members one search may look at.
const MAX_DEPTH: u8 = 8;
const MAX_MEMBERS: usize = 10_000;

pub struct Btf<'a> {
    /// Each type and all that follows it. Their numbers start from 1.
    types: Vec<&'a [u8]>,
    strings: &'a [u8],
    structures: HashMap<&'a [u8], usize>,
}

/// The kind of a type, and how many members or the like it has.
fn shape(entry: &[u8]) -> Option<(u64, usize)> {
    let info = number::<4>(entry, 4)?;
    Some((info >> 24 & 0x1F, info as usize & 0xFFFF))
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        number::<2>(bytes, 0).filter(|&magic| magic == MAGIC)?;
        let field = |index: usize| Some(number::<4>(bytes, 4 * index)? as usize);
        let section = |index| bytes.get(field(1)? + field(index)?..)?.get(..field(index + 1)?);
        let (mut rest, strings) = (section(2)?, section(4)?);
        let mut btf = Self { types: vec![&[]], strings, structures: HashMap::new() };
        while let Some((kind, count)) = shape(rest) {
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

    /// Of a type or a member.
    fn name(&self, entry: &[u8]) -> Option<&'a [u8]> {
        let text = self.strings.get(number::<4>(entry, 0)? as usize..)?;
        Some(c_string(&text[..text.len().min(128)]))
    }

    pub fn size(&self, structure: &str) -> Option<u64> {
        number::<4>(self.types[*self.structures.get(structure.as_bytes())?], 8)
    }

    /// The offset of a member, which may lie in a member that is itself a structure or a union.
    pub fn offset(&self, structure: &str, member: &str) -> Option<u64> {
        let id = *self.structures.get(structure.as_bytes())?;
        self.search(id, member.as_bytes(), MAX_DEPTH, &mut { MAX_MEMBERS })
    }

    fn search(&self, id: usize, wanted: &[u8], depth: u8, budget: &mut usize) -> Option<u64> {
        let entry = self.types.get(id)?;
        let (_, count) = shape(entry).filter(|shape| matches!(shape.0, STRUCT | UNION))?;
        entry.get(TYPE_SIZE..)?.chunks_exact(MEMBER_SIZE).take(count).find_map(|member| {
            *budget = budget.checked_sub(1)?;
            let (id, offset) =
                (number::<4>(member, 4)? as usize, (number::<4>(member, 8)? & 0xFF_FFFF) / 8);
            if self.name(member)? == wanted {
                return Some(offset);
            }
            // A member with a type of its own name is another object.
            self.name(self.types.get(id)?).filter(|name| name.is_empty())?;
            Some(offset + self.search(id, wanted, depth.checked_sub(1)?, budget)?)
        })
    }
}

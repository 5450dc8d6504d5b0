//! Puts a kernel at a random address, as its own decompressor would have.
//!
//! Linux's build appends lists to the vmlinux that it packs into a bzImage: of the 64-bit words that
//! hold addresses, before 6.15 of the 32-bit ones that hold negated addresses, and of the 32-bit ones
//! that hold addresses. Each list is a zero and then the low halves of the words' own addresses.

use std::ops::Range;

use memory::GuestRam;
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryError};

use super::{Error, Kernel};
use crate::layout::{GIB, MIB};

/// The low half of the address at which the kernel is linked to see physical address 0.
const KERNEL_MAP: u32 = 0x8000_0000;
/// The image must end within so many bytes from there.
const KERNEL_MAP_SIZE: u64 = GIB;
/// The kernel maps itself with large pages.
const ALIGNMENT: u64 = 2 * MIB;

/// What ptvmm does towards KASLR.
pub enum Kaslr {
    Off,
    /// The kernel has no relocations, so its code cannot move.
    OnlyData,
    Whole(Relocations),
}

impl Kaslr {
    /// As much as `kernel` and its `command_line` allow. A bzImage that unpacks itself needs no help.
    pub fn of(kernel: &Kernel, command_line: &str) -> Result<Self, Error> {
        if !kernel.is_vmlinux() || command_line.split_whitespace().any(|word| word == "nokaslr") {
            return Ok(Self::Off);
        }
        Ok(kernel.relocations()?.map_or(Self::OnlyData, Self::Whole))
    }
}

/// The words that depend on a kernel's virtual address, by the physical addresses that it is linked for.
#[derive(Debug, PartialEq, Eq)]
pub struct Relocations {
    wide: Vec<u32>,
    negated: Vec<u32>,
    narrow: Vec<u32>,
}

impl Relocations {
    /// Reads what follows the ELF file of a kernel that lies in `image`, unless that is something else.
    pub fn parse(bytes: &[u8], image: Range<u64>) -> Option<Self> {
        let (words, []) = bytes.as_chunks() else { return None };
        let words: Vec<_> = words.iter().copied().map(u32::from_le_bytes).collect();
        let place =
            |word: &u32| word.checked_sub(KERNEL_MAP).filter(|&it| image.contains(&it.into()));
        let lists = words.strip_prefix(&[0])?.split(|&word| word == 0).take(4);
        let lists = lists.map(|list| list.iter().map(place).collect::<Option<Vec<_>>>());
        let mut lists = lists.collect::<Option<Vec<_>>>()?;
        if lists.len() == 2 {
            lists.insert(1, Vec::new());
        }
        let [wide, negated, narrow] = lists.try_into().ok()?;
        (!narrow.is_empty()).then_some(Self { wide, negated, narrow })
    }

    /// Gives a random virtual address to a kernel that is linked to `end` there, and lies `offset` higher in RAM.
    pub fn randomize(&self, memory: &GuestRam, offset: u64, end: u64) -> Result<(), Error> {
        Ok(self.apply(memory, offset, random_offset(end, KERNEL_MAP_SIZE)?)?)
    }

    fn apply(&self, memory: &GuestRam, offset: u64, shift: u64) -> Result<(), GuestMemoryError> {
        change(memory, offset, &self.wide, |word: u64| word.wrapping_add(shift))?;
        change(memory, offset, &self.negated, |word: u32| word.wrapping_sub(shift as u32))?;
        change(memory, offset, &self.narrow, |word: u32| word.wrapping_add(shift as u32))
    }
}

fn change<T: ByteValued>(
    memory: &GuestRam,
    offset: u64,
    places: &[u32],
    moved: impl Fn(T) -> T,
) -> Result<(), GuestMemoryError> {
    let mut places = places.iter().map(|&place| GuestAddress(u64::from(place) + offset));
    places.try_for_each(|place| memory.write_obj(moved(memory.read_obj(place)?), place))
}

/// Any distance by which a kernel can move up from `end` without passing `limit`.
pub fn random_offset(end: u64, limit: u64) -> Result<u64, Error> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty()).map_err(|it| Error::Random(it.into()))?;
    Ok(u64::from_le_bytes(random) % (limit.saturating_sub(end) / ALIGNMENT + 1) * ALIGNMENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(words: &[u32]) -> Option<Relocations> {
        Relocations::parse(
            &words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>(),
            0..4096,
        )
    }

    #[test]
    fn two_lists_or_three_move_their_words() {
        let [wide, negated, narrow] = [0, 8, 12].map(|place| KERNEL_MAP + place);
        for (words, expected) in [
            (&[0, wide, 0, negated, 0, narrow][..], [0, 1, u32::MAX - 1, 0]),
            (&[0, wide, 0, narrow], [0, 1, u32::MAX, 0]),
        ] {
            let ram = memory::Ram::new(&[(GuestAddress(0), 8192)]).unwrap();
            let place = GuestAddress(4096);
            ram.memory().write_obj([u32::MAX, 0, u32::MAX, u32::MAX], place).unwrap();
            parse(words).unwrap().apply(ram.memory(), place.0, 1).unwrap();
            assert_eq!(ram.memory().read_obj::<[u32; 4]>(place).unwrap(), expected);
        }
    }

    #[test]
    fn other_bytes_are_no_lists() {
        let (inside, outside) = (KERNEL_MAP, KERNEL_MAP + 4096);
        for words in [
            &[][..],
            &[0, 0],
            &[0, inside],
            &[inside, 0, inside],
            &[0, 0, outside],
            &[0, 0, 0, 0, inside],
        ] {
            assert_eq!(parse(words), None, "{words:x?}");
        }
    }

    #[test]
    fn every_offset_that_fits_is_taken_and_no_other() {
        let offsets = (0..200).map(|_| random_offset(3 * MIB, 8 * MIB).unwrap() / MIB);
        assert!(offsets.collect::<std::collections::BTreeSet<_>>().into_iter().eq([0, 2, 4]));
    }
}

//! Finds the compressed kallsyms tables in a kernel image.
//!
//! They have no header, so they are recognised by their layout: a table of 256 tokens in which each
//! digit stands for itself, preceded by the names as strings of token numbers. The addresses come
//! before or after both, depending on the kernel's version.

use std::collections::HashSet;

use memchr::memmem;

use super::table::SymbolList;
use crate::KERNEL_MAP;
use crate::bytes::{c_string, read_le};

const DIGITS: &[u8] = b"\x000\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
const TOKENS: usize = 256;
/// `kallsyms_markers` follows the names, and has the offset of every 256th.
const MARKER_SPACING: usize = 256;
const SYMBOL_COUNTS: std::ops::Range<u64> = 2 * MARKER_SPACING as u64..4 << 20;
const MAX_NAME: usize = 512;
/// Every image has a symbol within this distance of its start.
const FIRST_FUNCTIONS: u64 = 2 << 20;

/// Bounds on the work that a hostile image can cause.
const MAX_CANDIDATES: usize = 16;
const MAX_NAMES_SIZE: usize = 16 << 20;

/// Extracts the relocated symbols, in address order, from an `image` that is mapped at `start`.
pub fn find(image: &[u8], start: u64) -> Option<SymbolList> {
    memmem::find_iter(image, DIGITS).take(MAX_CANDIDATES).find_map(|digits| {
        let (tokens, tokens_start, tokens_end) = tokens(image, digits + 1)?;
        let window = tokens_start.saturating_sub(MAX_NAMES_SIZE) / 4..tokens_start / 4;
        let words = window.rev().map(|at| 4 * at);
        // The first marker is 0, so any word after a zero may be the second marker.
        let markers = words.clone().filter_map(|at| read_le::<8>(image, at));
        let markers = markers.filter(|&it| it as u32 == 0).map(|it| (it >> 32) as usize);
        let markers: HashSet<_> = markers.filter(|&it| it < MARKER_SPACING * MAX_NAME).collect();
        let candidates =
            words.flat_map(|at| [(at, at + 8), (at, at + 4)]).filter(|&(at, names)| {
                second_marker(image, at, names, &tokens).is_some_and(|it| markers.contains(&it))
            });
        candidates.take(MAX_CANDIDATES).find_map(|(count_at, names_at)| {
            let count = read_le::<4>(image, count_at)? as usize;
            let names = names(&image[..tokens_start], names_at, count)?;
            // Linux 6.4 moved the addresses from the start to the end.
            let size = (4 * count).next_multiple_of(8);
            let positions = [Some(tokens_end), count_at.checked_sub(size + 8)];
            let base_relative =
                positions.into_iter().flatten().map(|at| base_relative(image, at, count));
            let tables = base_relative.chain([self_relative(image, start, tokens_end, count)]);
            // A table read in the wrong format is unsorted, or has nothing near the image's start.
            let is_near_start = |it: &u64| it.wrapping_sub(start) < FIRST_FUNCTIONS;
            let is_valid = |it: &Vec<u64>| it.is_sorted() && it.iter().any(is_near_start);
            let addresses = tables.flatten().find(is_valid)?;
            let (mut symbols, mut text) = (SymbolList::with_capacity(count), Vec::<u8>::new());
            for (name, address) in names.into_iter().zip(addresses) {
                text.clear();
                text.extend(name.iter().flat_map(|&it| tokens[usize::from(it)]).take(MAX_NAME));
                if let Some((&kind, name)) =
                    text.split_first().filter(|it| it.0.is_ascii_alphabetic())
                {
                    symbols.push(address, kind, name)?;
                }
            }
            Some(symbols)
        })
    })
}

/// Parses the token table whose token "0" is at offset `zero`. Returns the tokens, the table's
/// start, and the end of `kallsyms_token_index`.
fn tokens(image: &[u8], zero: usize) -> Option<(Vec<&[u8]>, usize, usize)> {
    let mut end = zero;
    for _ in usize::from(b'0')..TOKENS {
        end += c_string(image.get(end..)?).len() + 1;
    }
    [8, 4].into_iter().find_map(|alignment| {
        let index = end.next_multiple_of(alignment);
        let offset = |token: usize| Some(read_le::<2>(image, index + 2 * token)? as usize);
        let start = zero.checked_sub(offset(b'0'.into())?)?;
        let tokens: Vec<_> = (0..TOKENS)
            .map(|n| Some(c_string(image.get(start + offset(n)?..end)?)))
            .collect::<Option<_>>()?;
        (offset(0)? == 0 && tokens[usize::from(b'9')] == b"9").then_some((
            tokens,
            start,
            index + 2 * TOKENS,
        ))
    })
}

/// Splits one compressed name off `bytes`. Lengths from 128 up take two bytes.
fn next_name<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut len = usize::from(*bytes.split_off_first()?);
    if len >= 0x80 {
        len = len & 0x7F | usize::from(*bytes.split_off_first()?) << 7;
    }
    bytes.split_off(..len).filter(|name| !name.is_empty())
}

/// The value that the second marker must have if the names start at `names_at`. `None` unless each
/// of the first 256 names starts with a symbol type.
fn second_marker(
    image: &[u8],
    count_at: usize,
    names_at: usize,
    tokens: &[&[u8]],
) -> Option<usize> {
    read_le::<4>(image, count_at).filter(|count| SYMBOL_COUNTS.contains(count))?;
    let mut rest = image.get(names_at..)?;
    for _ in 0..MARKER_SPACING {
        let kind = tokens[usize::from(next_name(&mut rest)?[0])].first()?;
        b"TtDdRrBbWwVvAa".contains(kind).then_some(())?;
    }
    Some(image.len() - rest.len() - names_at)
}

fn names(image: &[u8], start: usize, count: usize) -> Option<Vec<&[u8]>> {
    let mut rest = image.get(start..)?;
    let names: Vec<_> = (0..count).map(|_| next_name(&mut rest)).collect::<Option<_>>()?;
    let second_marker =
        names[..MARKER_SPACING].iter().map(|it| it.len() + 1 + usize::from(it.len() >= 0x80));
    let markers = (second_marker.sum::<usize>() as u64) << 32;
    let end = image.len() - rest.len();
    [8, 4]
        .iter()
        .any(|&it| read_le::<8>(image, end.next_multiple_of(it)) == Some(markers))
        .then_some(names)
}

/// Decodes offsets from the `kallsyms_relative_base` that follows them. If any are negative, those
/// count down from the base, and the others are absolute per-CPU addresses.
fn base_relative(image: &[u8], at: usize, count: usize) -> Option<Vec<u64>> {
    let base =
        read_le::<8>(image, (at + 4 * count).next_multiple_of(8)).filter(|&it| it >= KERNEL_MAP)?;
    let offsets = offsets(image, at, count)?;
    let has_absolute = offsets.clone().any(i32::is_negative);
    let address = |offset: i32| match offset {
        ..0 => base.wrapping_add(!offset as u64),
        _ if has_absolute => offset as u64,
        _ => base.wrapping_add(offset as u64),
    };
    Some(offsets.map(address).collect())
}

/// Decodes offsets that are relative to their own position.
fn self_relative(image: &[u8], start: u64, at: usize, count: usize) -> Option<Vec<u64>> {
    let positions = (start + at as u64..).step_by(4);
    Some(
        offsets(image, at, count)?
            .zip(positions)
            .map(|it| it.1.wrapping_add_signed(it.0.into()))
            .collect(),
    )
}

fn offsets(image: &[u8], at: usize, count: usize) -> Option<impl Iterator<Item = i32> + Clone> {
    Some(image.get(at..at + 4 * count)?.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it)))
}

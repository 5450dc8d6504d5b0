//! What perf adds after the records, or among them in its pipe format.

use introspect::bytes::{c_string, number};

use super::{BuildId, Header, Origin, Record, fields, is_of_a_guest};

const BUILD_IDS: u64 = 2;
const OS_RELEASE: u64 = 4;
const BPF_PROG_INFO: u64 = 25;

/// In `misc`: the byte after the build-id is its length.
const HAS_LENGTH: u32 = 1 << 15;

pub fn is_needed(feature: u64) -> bool {
    [BUILD_IDS, OS_RELEASE, BPF_PROG_INFO].contains(&feature)
}

/// Goes as far as the bytes are sound. A report names the code that it then lacks.
pub fn parse(feature: u64, bytes: &[u8], visit: &mut impl FnMut(Record<'_>, Origin)) {
    let mut visit = |record: Record<'_>| visit(record, Origin::default());
    let after_count = bytes.get(4..).unwrap_or_default();
    match feature {
        BUILD_IDS => _ = build_ids(bytes, &mut visit),
        OS_RELEASE => visit(Record::KernelRelease(c_string(after_count))),
        BPF_PROG_INFO => _ = bpf_programs(after_count, &mut visit),
        _ => {}
    }
}

fn build_ids(mut bytes: &[u8], visit: &mut impl FnMut(Record<'_>)) -> Option<()> {
    loop {
        let (header, body) = (Header::parse(bytes)?, &bytes[Header::SIZE..]);
        let (body, rest) = body.split_at_checked(header.body_len)?;
        if !is_of_a_guest(header.misc) {
            visit(build_id(header.misc, body)?);
        }
        bytes = rest;
    }
}

pub fn build_id(misc: u32, body: &[u8]) -> Option<Record<'_>> {
    let (id, path) = body.get(4..)?.split_at_checked(24)?;
    let len = if misc & HAS_LENGTH != 0 { id[20] } else { BuildId::MAX_LEN };
    Some(Record::BuildId { path: c_string(path), id: BuildId::new(id, len) })
}

/// Each is two lengths, a word of flags, a `bpf_prog_info`, and the data into which that has offsets.
fn bpf_programs(mut bytes: &[u8], visit: &mut impl FnMut(Record<'_>)) -> Option<()> {
    loop {
        let (info, rest) = bytes.get(16..)?.split_at_checked(number::<4>(bytes, 0)? as usize)?;
        let (data, rest) = rest.split_at_checked(number::<4>(bytes, 4)? as usize)?;
        bpf_program(info, data, visit);
        bytes = rest;
    }
}

fn bpf_program(info: &[u8], data: &[u8], visit: &mut impl FnMut(Record<'_>)) -> Option<()> {
    let (word, half) = fields(info);
    let array = |index| data.get(word(index)? as usize..);
    let (id, functions) = (half(1)?, half(26)? as usize);
    let (mut rest, addresses, lengths) = (array(3)?, array(14)?, array(15)?);
    for index in 0..functions {
        let code;
        (code, rest) = rest.split_at_checked(number::<4>(lengths, 4 * index)? as usize)?;
        visit(Record::BpfFunction { id, address: number::<8>(addresses, 8 * index)?, code });
    }
    Some(())
}

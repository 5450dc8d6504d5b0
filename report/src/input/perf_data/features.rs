//! perf's header features, which follow the records in a file and are among them in a pipe.

use introspect::bytes::{c_string, read_le};

use super::{BuildId, Header, Record, SampleId, field_readers, is_guest_record};

const HEADER_BUILD_ID: u64 = 2;
const HEADER_OSRELEASE: u64 = 4;
const HEADER_BPF_PROG_INFO: u64 = 25;

/// In `misc`: the byte after the build-id is its length.
const MISC_BUILD_ID_SIZE: u32 = 1 << 15;

pub fn is_needed(feature: u64) -> bool {
    [HEADER_BUILD_ID, HEADER_OSRELEASE, HEADER_BPF_PROG_INFO].contains(&feature)
}

/// Parses a feature up to any damage. The report then lists the code that is missing.
pub fn parse(feature: u64, bytes: &[u8], visit: &mut impl FnMut(Record<'_>, SampleId)) {
    let mut visit = |record: Record<'_>| visit(record, SampleId::default());
    let after_count = bytes.get(4..).unwrap_or_default();
    match feature {
        HEADER_BUILD_ID => _ = build_ids(bytes, &mut visit),
        HEADER_OSRELEASE => visit(Record::KernelRelease(c_string(after_count))),
        HEADER_BPF_PROG_INFO => _ = bpf_programs(after_count, &mut visit),
        _ => {}
    }
}

fn build_ids(mut bytes: &[u8], visit: &mut impl FnMut(Record<'_>)) -> Option<()> {
    loop {
        let (header, body) = (Header::parse(bytes)?, &bytes[Header::SIZE..]);
        let (body, rest) = body.split_at_checked(header.body_len)?;
        if !is_guest_record(header.misc) {
            visit(build_id(header.misc, body)?);
        }
        bytes = rest;
    }
}

pub fn build_id(misc: u32, body: &[u8]) -> Option<Record<'_>> {
    let (id, path) = body.get(4..)?.split_at_checked(24)?;
    let len = if misc & MISC_BUILD_ID_SIZE != 0 { id[20] } else { BuildId::MAX_LEN };
    Some(Record::BuildId { path: c_string(path), id: BuildId::new(id, len) })
}

/// Each is two lengths, a word of flags, a `bpf_prog_info`, and the data into which that has offsets.
fn bpf_programs(mut bytes: &[u8], visit: &mut impl FnMut(Record<'_>)) -> Option<()> {
    loop {
        let (info, rest) = bytes.get(16..)?.split_at_checked(read_le::<4>(bytes, 0)? as usize)?;
        let (data, rest) = rest.split_at_checked(read_le::<4>(bytes, 4)? as usize)?;
        bpf_program(info, data, visit);
        bytes = rest;
    }
}

fn bpf_program(info: &[u8], data: &[u8], visit: &mut impl FnMut(Record<'_>)) -> Option<()> {
    let (u64_at, u32_at) = field_readers(info);
    let array = |index| data.get(u64_at(index)? as usize..);
    let (id, functions) = (u32_at(1)?, u32_at(26)? as usize);
    let (mut rest, addresses, lengths) = (array(3)?, array(14)?, array(15)?);
    for index in 0..functions {
        let code;
        (code, rest) = rest.split_at_checked(read_le::<4>(lengths, 4 * index)? as usize)?;
        visit(Record::BpfFunction { id, address: read_le::<8>(addresses, 8 * index)?, code });
    }
    Some(())
}

//! Saves a test's last trace as a perf.data, which the host keeps if the test fails.

use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_host::Record;

use crate::records::{ATTR_SIZE, Fields};
use crate::{PROGRAM, intel_pt, system, workload};

pub const FILE: &str = "/tmp/perf.data";

// The kinds of record that perf itself adds.
const AUXTRACE_INFO: u32 = 70;
const AUXTRACE: u32 = 71;
const INTEL_PT: u64 = 1;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    [bytes, &[0; 8][..bytes.len().wrapping_neg() % 8]].concat()
}

fn record(kind: u32, body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    let header = u64::from(kind)
        | u64::from(sys::PERF_RECORD_MISC_USER) << 32
        | (8 + body.len() as u64) << 48;
    [words(&[header]), body].concat()
}

/// It is decoded as this thread's, without time. The traces of samples follow that of the ring.
pub fn save(attr: &perf_event_attr, records: &[Record], pieces: &[Vec<u8>]) {
    let (thread, program) =
        (u64::from(system::thread_id()), padded(format!("{PROGRAM}\0").as_bytes()));
    let task = u64::from(std::process::id()) | thread << 32;
    let (samples, others): (Vec<_>, Vec<_>) =
        records.iter().partition(|it| it.kind() == sys::PERF_RECORD_SAMPLE);
    let others: Vec<_> =
        others.into_iter().filter(|it| it.kind() == sys::PERF_RECORD_AUX).collect();
    let id = others.first().map_or(1, |record| record.event());
    let identity = words(&[task, 0, id]);
    let load_address = workload::count_address()
        - system::offset_in_program(workload::count_address()).unwrap_or(0);
    let info = [
        INTEL_PT,
        attr.type_.into(),
        0,
        1,
        0,
        0,
        intel_pt::TSC,
        intel_pt::NO_RETURN_COMPRESSION,
        0,
        0,
        0,
    ];

    let mut data = [
        record(AUXTRACE_INFO, &[&words(&info)]),
        record(sys::PERF_RECORD_COMM, &[&words(&[task]), &program, &identity]),
        record(
            sys::PERF_RECORD_MMAP,
            &[&words(&[task, load_address, 16 << 20, 0]), &program, &identity],
        ),
    ]
    .concat();
    let traces = pieces.iter().map(Vec::as_slice).chain(samples.iter().map(|it| it.trace()));
    for (index, trace) in (0..).zip(traces.filter(|it| !it.is_empty()).map(padded)) {
        // Pieces whose offsets do not join are decoded apart.
        let place = [trace.len() as u64, index << 32, index, thread << 32, u32::MAX.into()];
        data.extend([record(AUXTRACE, &[&words(&place)]), trace].concat());
    }
    data.extend(others.iter().flat_map(|record| record.bytes()));
    // The test's result does not depend on the file.
    _ = std::fs::write(FILE, [head(attr, id, data.len()), data].concat());
}

/// The header, and after it the one event and its ID.
fn head(attr: &perf_event_attr, id: u64, data_size: usize) -> Vec<u8> {
    const HEADER: u64 = 104;
    const EVENT: u64 = ATTR_SIZE as u64 + 16;
    let sections = [HEADER, EVENT, HEADER, EVENT, HEADER + EVENT + 8, data_size as u64];
    let header = [&b"PERFILE2"[..], &words(&sections), &words(&[0; 6])].concat();
    [&header, &system::bytes_of(attr)[..ATTR_SIZE], &words(&[HEADER + EVENT, 8, id])].concat()
}

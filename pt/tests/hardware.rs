//! Streams from real processors, which lie outside the project, in `../shared/traces`.
//! Tests that are built without them count as ignored.

use std::collections::BTreeMap;
use std::path::Path;

use flow::{Event, TraceContext};
use ptvmm_pt::host::{ClockSample, HostFormat, Rewriter, Transitions};
use ptvmm_pt::packet::{Packet, Rates, ReadError, Reader};
use serde_json::Value;

const STREAMS: [(&str, &str); 3] =
    [("kvm-host", "pt_example_trace.bin"), ("quipper", "cpu0.pt"), ("quipper", "cpu3.pt")];

/// A stream, and what libipt and perf find in it.
fn load((folder, name): (&str, &str)) -> (Vec<u8>, Value) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/traces").join(folder);
    let expected = std::fs::read(folder.join("expected.json")).unwrap();
    let expected: Value = serde_json::from_slice(&expected).unwrap();
    (std::fs::read(folder.join(name)).unwrap(), expected["files"][name].clone())
}

/// The whole, and pieces of up to 3 and up to 5,000 bytes.
fn chunkings(bytes: &[u8]) -> [Vec<&[u8]>; 3] {
    let mut rng = fastrand::Rng::with_seed(1);
    [bytes.len()..=bytes.len(), 1..=3, 1..=5000].map(|sizes| {
        let mut rest = bytes;
        let mut piece = || rest.split_off(..rng.usize(sizes.clone()).min(rest.len()));
        std::iter::from_fn(|| piece().filter(|piece| !piece.is_empty())).collect()
    })
}

#[test_with::path(../shared/traces)]
#[test]
fn packets_are_counted_as_libipt_and_perf_count_them() {
    for (bytes, expected) in STREAMS.map(load) {
        let start = expected["bytes_before_first_psb"].as_u64().unwrap() as usize;
        assert_eq!(ptvmm_pt::packet::find_psb(&bytes), Some(start));
        for pieces in chunkings(&bytes[start..]) {
            let (mut counts, mut tnt_bits) = (BTreeMap::<_, u64>::new(), 0);
            let (mut unread, mut state) = (Vec::new(), Reader::new(&[]));
            for piece in pieces {
                unread.extend(piece);
                let mut reader = state.continued(&unread);
                for packet in reader.by_ref() {
                    *counts.entry(packet.name()).or_default() += 1;
                    tnt_bits += if let Packet::Tnt(bits) = packet { bits.ilog2() } else { 0 };
                }
                assert_eq!(reader.read(), Err(ReadError::End));
                (state, unread) = (reader.continued(&[]), reader.rest().to_vec());
            }
            assert_eq!(serde_json::to_value(counts).unwrap(), expected["packets"]);
            assert_eq!(tnt_bits, expected["tnt_bits"]);
        }
    }
}

#[test_with::path(../shared/traces)]
#[test]
fn every_entry_and_exit_is_found_and_only_the_guests_flow_is_kept() {
    const HOST_CR3: u64 = 0xB2D_3E00 << 5;
    let (bytes, expected) = load(STREAMS[0]);
    let format = HostFormat {
        rates: Rates { tsc_ratio: (1, 1), mtc_frequency: 0 },
        linear_addresses: false,
    };
    for pieces in chunkings(&bytes) {
        let mut rewriter = Rewriter::new(format, TraceContext::flat(0, 0), ClockSample::default());
        let (mut jumps, mut resumptions) = (0, 0);
        for piece in pieces {
            rewriter.feed(piece, ClockSample::default(), &mut |batch| {
                jumps += batch.branches.iter().filter(|it| it.outcomes().count() == 0).count();
                resumptions += usize::from(batch.end.destination().is_some());
                assert!(!matches!(batch.end, Event::Gap { .. } | Event::Cr3Somewhere(HOST_CR3)));
                assert!(batch.end.destination().is_none_or(|to| to.cr3 != HOST_CR3));
            });
        }
        assert_eq!(rewriter.transitions(), Transitions { entries: 2583, exits: 2583 });
        let in_guest = &expected["vmx_from_perf_dump"]["packets_while_nr1_outside_psb"];
        assert_eq!(jumps + resumptions, in_guest["tip"].as_u64().unwrap() as usize + 609);
        assert_eq!(in_guest["tip.pge"], 609);
    }
}

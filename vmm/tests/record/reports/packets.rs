//! Streams that need no guest: damaged ones as a report sees them, and the encoder's as libipt does.

use std::process::Command;

use flow::{Batch, Branch, Event, Kind, Outcomes, TraceContext};
use pt::encoder::{Clock, Config, Encoder};
use pt::packet::PSB;
use serde_json::{Value, json};

use super::{number, report};
use crate::common::Vm;
use crate::tracing::exactness::build_with_libipt;
use crate::tracing::on_host;

const TNT: u8 = 0x06;
const OVF: [u8; 2] = [0x02, 0xF3];

/// A PSB+ with the address 0x1000.
fn status() -> Vec<u8> {
    [&PSB[..], &[0x99, 0x01, 0x3D, 0x00, 0x10, 0x02, 0x23]].concat()
}

fn report_on(parts: &[&[u8]]) -> Value {
    let vm = Vm::new();
    vm.write("trace", parts.concat());
    report(&vm, "trace")
}

/// The offset and the size of each span that is no packet.
fn bad_bytes(report: &Value) -> Vec<[u64; 2]> {
    let spans = report["undecodable"].as_array().unwrap().iter();
    let bad = spans.filter(|it| it["reason"] == "the bytes are no packet");
    bad.map(|it| [&it["offset"], &it["bytes"]].map(number)).collect()
}

#[test]
fn bytes_that_are_no_packet_are_named_and_measured() {
    let tma = |reserved: u8, upper: u8| vec![0x02, 0x73, 1, 2, reserved, 3, upper];
    let maintenance = [&[0x02, 0xC3, 0x87][..], &[0; 8]].concat();
    for bad in [vec![0x02, 0xFF], tma(1, 0), tma(0, 2), maintenance, vec![0xAD]] {
        let report = report_on(&[&status(), &[TNT], &bad, &[TNT; 4000], &OVF, &status(), &[TNT]]);
        let start = status().len() as u64 + 1;
        assert_eq!(bad_bytes(&report), [[start, bad.len() as u64 + 4002]], "{report}");
        assert_eq!([&report["packets"]["psb"], &report["packets"]["tnt.8"]], [2, 2]);
    }
    let sound = report_on(&[&status(), &tma(0, 1)]);
    assert!(bad_bytes(&sound).is_empty() && sound["packets"]["tma"] == 1);
}

#[test]
fn a_tip_without_an_address_is_counted_past() {
    for (header, name) in [(0x0D, "tip"), (0x11, "tip.pge")] {
        let report = report_on(&[&status(), &[TNT, header], &[TNT; 4000], &OVF]);
        assert_eq!([name, "tnt.8", "ovf"].map(|it| number(&report["packets"][it])), [1, 4001, 1]);
        assert_eq!(report["undecodable_bytes"], 4004);
        assert_eq!(report["missing"][0]["bytes"], 4004);
    }
}

#[test]
fn a_packet_that_is_cut_short_hides_no_psb() {
    let tip = [0xCD, 1, 2, 3, 4, 5, 6, 7, 8];
    for cut in (1..tip.len()).map(|len| &tip[..len]).chain([&PSB[..1], &PSB[..6]]) {
        let report = report_on(&[&[TNT; 5], &status(), cut, &status(), &[TNT]]);
        assert_eq!(bad_bytes(&report), [[5 + status().len() as u64, cut.len() as u64]]);
        assert_eq!([&report["packets"]["psb"], &report["packets"]["tnt.8"]], [2, 1]);
        assert_eq!([&report["skipped_bytes"], &report["partial"]], [&json!(5), &Value::Null]);
        assert_eq!(report_on(&[&status(), cut])["partial"], "stream 0 ends inside a packet");
    }
}

#[test]
fn libipt_keeps_its_calibration_across_untraced_time() {
    let clock = Clock { tsc_per_crystal_tick: 80, core_bus_ratio: 20 };
    let (user, vm) = (TraceContext { cpl: 3, ..TraceContext::flat(0x1000, 0) }, Vm::new());
    let judge = build_with_libipt("libipt_time", vm.dir());
    let mut rng = fastrand::Rng::with_seed(1);
    for frequency in [0, 3] {
        let timed = Config {
            tsc: true,
            mtc_frequency: Some(frequency),
            cyc_threshold: Some(0),
            ..Config::new(clock)
        };
        let (config, period) = (Config { kernel: false, ..timed }, 80 << frequency);
        let (mut trace, mut tsc) = (Vec::new(), 1 << 20);
        // As when the traced task is scheduled anew.
        for _ in 0..300 {
            tsc += rng.u64(..2000 * period);
            let mut encoder = Encoder::new(config, user, tsc);
            trace.extend(encoder.begin());
            let jumps = [Branch::new(Outcomes::NONE, Kind::Jump, user.ip); 8];
            for _ in 0..10 {
                let untraced = rng.u64(250 * period..262 * period);
                for (branches, end, ticks) in [
                    (&jumps[..], Event::FarJump(TraceContext::flat(1 << 40, 0)), 3 * period),
                    (&[], Event::FarJump(user), untraced),
                ] {
                    tsc += ticks;
                    trace.extend(encoder.encode(Batch { branches, end, tsc }));
                }
            }
            trace.extend(encoder.end());
        }
        let rates = [&frequency.to_string(), "80", "20"];
        let verdict = on_host(Command::new(&judge).arg(vm.write("trace", trace)).args(rates));
        // libipt also counts the way out and the way back.
        assert_eq!(
            verdict,
            format!("{} 0 0\n", 300 * 10 * (8 + 2)),
            "timed, uncalibrated, reversed"
        );
    }
}

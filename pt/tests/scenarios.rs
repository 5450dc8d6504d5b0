//! Short flows and the packets that the SDM prescribes for them.

mod common;

use flow::{Batch, Branch, Event, Kind, Outcomes, TraceContext};
use ptvmm_pt::encoder::{Config, Encoder, Range, Ranges};
use ptvmm_pt::packet::Packet::{self, *};
use ptvmm_pt::packet::{Reader, decodable_prefix};
use x86::CodeSize;

use common::{KERNEL, PLAIN, USER};

const TIMED: Config = Config { tsc: true, mtc_frequency: Some(3), ..PLAIN };
const MTC_PERIOD: u64 = 80 << 3;

fn record(kind: Kind, address: u64) -> Branch {
    Branch::new(Outcomes::NONE, kind, address)
}

/// The packets that follow those which open the stream, at time 0.
fn packets(
    config: Config,
    start: TraceContext,
    batches: &[(&[Branch], Event, u64)],
) -> Vec<Packet> {
    let mut encoder = Encoder::new(config, start, 0);
    let mut bytes = encoder.begin().to_vec();
    let opening = Reader::new(&bytes).count();
    for &(branches, end, tsc) in batches {
        bytes.extend(encoder.encode(Batch { branches, end, tsc }));
    }
    Reader::new(&bytes).skip(opening).collect()
}

#[test]
fn bytes_of_a_whole_stream() {
    let mut encoder = Encoder::new(TIMED, KERNEL, 0x1234 * 80 + 7);
    let mut expected = [0x02, 0x82].repeat(8);
    expected.extend([0x19, 0x47, 0xB0, 0x05, 0, 0, 0, 0]); // TSC
    expected.extend([0x02, 0x73, 0x34, 0x12, 0, 7, 0]); // TMA
    expected.extend([0x02, 0x43, 0x00, 0x05, 0, 0, 0, 0]); // PIP
    expected.extend([0x02, 0x03, 20, 0, 0x02, 0x23]); // CBR, PSBEND
    expected.extend([0x99, 0x01, 0x71, 0, 0, 0, 0x81, 0xFF, 0xFF]); // MODE.Exec, TIP.PGE
    assert_eq!(encoder.begin(), expected);

    let outcomes = Outcomes::NONE.then(true).then(false);
    let branches = [
        Branch::new(outcomes, Kind::Jump, KERNEL.ip + 0xABCD),
        record(Kind::Jump, KERNEL.ip + 0x12_0000),
    ];
    let batch =
        Batch { branches: &branches, end: Event::At(KERNEL.ip + 0x12_0004), tsc: 0x1238 * 80 };
    assert_eq!(encoder.encode(batch), [0x0C, 0x2D, 0xCD, 0xAB, 0x4D, 0, 0, 0x12, 0x81, 0x59, 0x47]);
    assert_eq!(encoder.end(), [0x3D, 0x04, 0x00, 0x01]);
}

/// The vCPU may have been descheduled at the end of such a batch, while its code was patched.
#[test]
fn a_batch_of_stale_code_has_no_later_time_before_its_end() {
    let jumps = [record(Kind::Jump, KERNEL.ip); 2000];
    let batch = |tsc| Batch { branches: &jumps, end: Event::At(KERNEL.ip), tsc };
    let later_times_inside_and_after = |bytes: &[u8], start: u64| {
        let packets: Vec<_> = Reader::new(bytes).collect();
        let last_tip = packets.iter().rposition(|it| matches!(it, Tip(_))).unwrap();
        assert!(packets[..last_tip].contains(&Psb));
        let is_later = |it: &Packet| matches!(*it, Mtc(_)) || matches!(*it, Tsc(it) if it > start);
        [&packets[..last_tip], &packets[last_tip..]].map(|part| part.iter().any(is_later))
    };
    for cyc_threshold in [None, Some(1)] {
        let config = Config { psb_period: 2048, cyc_threshold, ..TIMED };
        let mut encoder = Encoder::new(config, KERNEL, 0);
        encoder.begin();
        encoder.expect_stale_code();
        let stale = encoder.encode(batch(100 * MTC_PERIOD));
        assert_eq!(later_times_inside_and_after(stale, 0), [false, true]);
        // With CYC packets, the last branch has the end's time already.
        let next = encoder.encode(batch(200 * MTC_PERIOD));
        assert_eq!(
            later_times_inside_and_after(next, 100 * MTC_PERIOD),
            [true, cyc_threshold.is_none()]
        );
    }
}

#[test]
fn user_tracing_pauses_in_the_kernel() {
    let in_kernel = [record(Kind::Jump, KERNEL.ip + 8)];
    let flow = [
        (&[][..], Event::FarJump(KERNEL), 1),
        (&in_kernel, Event::Cr3(TraceContext { cr3: 0x9000, ..KERNEL }), 2),
        (&in_kernel, Event::FarJump(USER), 85),
        (&[], Event::Interrupt { from: USER.ip + 2, to: KERNEL }, 86),
    ];
    let stamp = Tma { crystal: 1, fast_counter: 5 };
    assert_eq!(
        packets(Config { kernel: false, ..TIMED }, USER, &flow),
        [TipPgd(None), Tsc(85), stamp, TipPge(USER.ip), Fup(USER.ip + 2), TipPgd(None)]
    );
}

#[test]
fn mode_comes_between_fup_and_tip() {
    let start = TraceContext { code_size: CodeSize::Bits32, ..USER };
    assert_eq!(
        packets(PLAIN, start, &[(&[], Event::Interrupt { from: 0x1234, to: KERNEL }, 0)]),
        [Fup(0x1234), ModeExec(CodeSize::Bits64), Tip(KERNEL.ip)]
    );
}

#[test]
fn only_the_newest_64_returns_are_compressed() {
    let calls = (1..=66).map(|n| record(Kind::Call, n));
    let branches: Vec<_> = calls.chain((1..=66).rev().map(|n| record(Kind::Return, n))).collect();
    let found = packets(PLAIN, USER, &[(&branches, Event::At(1), 0)]);
    let (tnts, tips) = found.split_at(found.len() - 2);
    let taken = |packet: &Packet| match packet {
        Tnt(bits) => bits.count_ones() - 1,
        other => panic!("{other:?}"),
    };
    assert_eq!((tnts.iter().map(taken).sum::<u32>(), tips), (64, &[Tip(2), Tip(1)][..]));
}

#[test]
fn an_indirect_call_keeps_its_return_compressed() {
    let branches = [record(Kind::Call, 5), record(Kind::Jump, 9), record(Kind::Return, 5)];
    let flow = [(&branches[..], Event::FarJump(USER), 0)];
    assert_eq!(packets(PLAIN, USER, &flow), [Tip(9), Tnt(0b11), Tip(USER.ip)]);
    let config = Config { compress_returns: false, ..PLAIN };
    assert_eq!(packets(config, USER, &flow), [Tip(9), Tip(5), Tip(USER.ip)]);
}

#[test]
fn a_stall_costs_one_report() {
    let stall =
        |config, periods| packets(config, USER, &[(&[], Event::At(1), periods * MTC_PERIOD)]);
    assert_eq!(stall(TIMED, 255), [Mtc(255)]);
    assert_eq!(stall(TIMED, 256), [Tsc(256 * MTC_PERIOD), Tma { crystal: 2048, fast_counter: 0 }]);
    assert_eq!(stall(Config { tsc: false, ..TIMED }, (1 << 30) + 3), [Mtc(3)]);
}

#[test]
fn a_cut_leaves_no_half_of_a_compound_event() {
    let mut encoder = Encoder::new(PLAIN, USER, 0);
    let opening = encoder.begin().to_vec();
    let status = opening.len() - 9;
    for len in 0..opening.len() {
        assert_eq!(decodable_prefix(&opening[..len]), if len < status { 0 } else { status });
    }
    let end = Event::Interrupt { from: USER.ip, to: KERNEL };
    let interrupt = encoder.encode(Batch { branches: &[], end, tsc: 0 });
    assert_eq!(decodable_prefix(&interrupt[..interrupt.len() - 1]), 0);
    assert_eq!(decodable_prefix(interrupt), interrupt.len());
}

const INSIDE: u64 = USER.ip + 0x10;
const OUTSIDE: u64 = USER.ip + 0x100;

fn with_range(first: u64, last: u64, stops: bool) -> Config {
    Config { ranges: Ranges([None, Some(Range { first, last, stops }), None, None]), ..PLAIN }
}

#[test]
fn a_branch_that_leaves_a_filter_shows_its_target_unless_it_would_be_a_bit() {
    let config = with_range(USER.ip, OUTSIDE - 1, false);
    let not_taken = Outcomes::NONE.then(false);
    let conditional = Branch::new(not_taken.then(true), Kind::Conditional, OUTSIDE);
    let jump = Branch::new(not_taken, Kind::Conditional, OUTSIDE);
    let call = record(Kind::Call, OUTSIDE);
    for (leaving, expected) in [
        (&[conditional][..], &[Tnt(0b10), TipPgd(None)][..]),
        (&[jump], &[Tnt(0b10), TipPgd(Some(OUTSIDE))]),
        (&[call, record(Kind::Conditional, OUTSIDE)], &[TipPgd(Some(OUTSIDE))]),
        (&[record(Kind::Jump, OUTSIDE)], &[TipPgd(Some(OUTSIDE))]),
        (&[record(Kind::Return, OUTSIDE)], &[TipPgd(Some(OUTSIDE))]),
        (
            &[call, record(Kind::Conditional, INSIDE), record(Kind::Return, OUTSIDE)],
            &[TipPgd(None)],
        ),
    ] {
        let unseen_then_back = [conditional, record(Kind::Conditional, INSIDE)];
        let flow = [(leaving, Event::At(OUTSIDE), 0), (&unseen_then_back, Event::At(INSIDE), 0)];
        assert_eq!(packets(config, USER, &flow), [expected, &[TipPge(INSIDE)]].concat());
    }
}

#[test]
fn an_exit_that_is_spelled_out_needs_no_knowledge_of_the_filter() {
    let config = Config { explicit_range_exits: true, ..with_range(USER.ip, OUTSIDE - 1, false) };
    for (leaving, own) in [
        (Branch::new(Outcomes::NONE.then(true), Kind::Conditional, OUTSIDE), &[Tnt(0b11)][..]),
        (record(Kind::Conditional, OUTSIDE), &[]),
        (record(Kind::Jump, OUTSIDE), &[Tip(OUTSIDE)]),
    ] {
        let flow = [(&[leaving][..], Event::At(OUTSIDE), 0)];
        assert_eq!(packets(config, USER, &flow), [own, &[Fup(OUTSIDE), TipPgd(None)]].concat());
    }
}

#[test]
fn events_cross_a_filter_but_falling_through_does_not() {
    let flow = [
        (&[][..], Event::At(OUTSIDE), 0),
        (&[], Event::Interrupt { from: OUTSIDE, to: KERNEL }, 0),
        (&[], Event::FarJump(USER), 0),
    ];
    assert_eq!(
        packets(with_range(USER.ip, INSIDE, false), USER, &flow),
        [Fup(OUTSIDE), TipPgd(Some(KERNEL.ip)), TipPge(USER.ip)]
    );
}

#[test]
fn nothing_follows_a_stop() {
    let branches = [record(Kind::Conditional, OUTSIDE), record(Kind::Jump, INSIDE)];
    let flow = [(&branches[..], Event::FarJump(KERNEL), 0); 2];
    let config = with_range(OUTSIDE, OUTSIDE, true);
    assert_eq!(packets(config, USER, &flow), [TipPgd(Some(OUTSIDE)), TraceStop]);
    assert_eq!(packets(Config { branches: false, ..config }, USER, &flow), [TraceStop]);
}

#[test]
fn ptwrite_needs_its_enable_but_no_branches() {
    let write = |wide| (&[][..], Event::PtWrite { ip: INSIDE, len: 4, value: 7, wide }, 0);
    let config = Config { ptwrite: true, branches: false, ..PLAIN };
    assert_eq!(packets(PLAIN, USER, &[write(true)]), []);
    assert_eq!(packets(Config { user: false, ..config }, USER, &[write(true)]), []);
    assert_eq!(
        packets(config, USER, &[write(true)]),
        [PtWrite { value: 7, wide: true, fup: false }]
    );
    assert_eq!(
        packets(Config { fup_on_ptwrite: true, ..config }, USER, &[write(false)]),
        [PtWrite { value: 7, wide: false, fup: true }, Fup(INSIDE)]
    );
}

#[test]
fn without_tnt_only_uncompressed_branches_remain() {
    let call = Branch::new(Outcomes::NONE.then(true), Kind::Call, 5);
    let branches = [call, record(Kind::Return, 5), record(Kind::Return, 6)];
    let config = Config { omit_tnt: true, ..PLAIN };
    assert_eq!(
        packets(config, USER, &[(&branches, Event::FarJump(USER), 0)]),
        [Tip(6), Tip(USER.ip)]
    );
}

#[test]
fn cycles_follow_instructions_and_wait_for_their_threshold() {
    let branches = [10, 3, 40].map(|count| record(Kind::Jump, INSIDE).with_instructions(count));
    let found = |threshold| {
        let config = Config { cyc_threshold: Some(threshold), ..PLAIN };
        packets(config, USER, &[(&branches, Event::At(INSIDE), 53 * 100)])
    };
    let tip = Tip(INSIDE);
    assert_eq!(found(1), [Cyc(1000), tip, Cyc(300), tip, Cyc(4000), tip]);
    assert_eq!(found(512), [Cyc(1000), tip, tip, Cyc(4300), tip]);
}

#[test]
fn addresses_include_the_segments_base_only_if_they_are_linear() {
    let segment = TraceContext { ip: 0x7C10, code_base: 0x7C00, ..KERNEL };
    let jump = [record(Kind::Jump, 0x7C20)];
    let flow = [
        (&[][..], Event::FarJump(segment), 0),
        (&jump, Event::Interrupt { from: 0x7C24, to: KERNEL }, 0),
    ];
    for (linear_addresses, base) in [(true, 0x7C00), (false, 0)] {
        assert_eq!(
            packets(Config { linear_addresses, ..PLAIN }, KERNEL, &flow),
            [Tip(base + 0x10), Tip(base + 0x20), Fup(base + 0x24), Tip(KERNEL.ip)]
        );
    }
}

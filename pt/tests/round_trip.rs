//! Encodes generated flow, then follows it through the packets as perf and libipt would.

mod common;

use std::collections::VecDeque;

use flow::{Batch, Branch, Event, Kind, Outcomes, TraceContext};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ptvmm_pt::encoder::{Config, Encoder};
use ptvmm_pt::packet::{Packet, Reader};
use x86::CodeSize;

use common::{CLOCK, KERNEL, PLAIN, USER};

#[derive(Clone, Debug)]
struct OwnedBatch {
    branches: Vec<Branch>,
    end: Event,
    tsc: u64,
}

fn address() -> impl Strategy<Value = u64> + Clone {
    (0..4usize, 0..64u64).prop_map(|(base, offset)| {
        [USER.ip, USER.ip + 0x7_0000, 0x7FFF_1234_0000, KERNEL.ip][base] + offset
    })
}

fn context() -> impl Strategy<Value = TraceContext> {
    (address(), any::<bool>(), 0..8, 0..4).prop_map(|(ip, kernel, size, space)| TraceContext {
        ip,
        cpl: if kernel { 0 } else { 3 },
        code_size: if size == 0 { CodeSize::Bits32 } else { CodeSize::Bits64 },
        cr3: if space == 0 { 0x9000 } else { USER.cr3 },
        code_base: 0,
    })
}

fn event() -> impl Strategy<Value = Event> {
    (0..8, address(), context()).prop_map(|(choice, from, to)| match choice {
        0 => Event::FarJump(to),
        1 => Event::FarCallOrReturn(to),
        2 => Event::Interrupt { from, to },
        3 => Event::Cr3(to),
        _ => Event::At(from),
    })
}

/// Batches in which most returns match their calls, and calls may nest deeply.
fn flow() -> impl Strategy<Value = Vec<OwnedBatch>> {
    let record = (0..=7u32, any::<u8>(), 0..100u32, address());
    let records = (0..9u32)
        .prop_flat_map(move |scale| prop::collection::vec(record.clone(), 0..1usize << scale));
    let batch = (records, 20..80u32, event(), 0..24u32, any::<u32>());
    prop::collection::vec(batch, 1..24).prop_map(|batches| {
        let (mut calls, mut tsc, mut here) = (Vec::new(), 0, KERNEL);
        let mut flow = Vec::new();
        for (records, call_share, mut end, time_scale, time) in batches {
            let mut branches = Vec::new();
            for (count, bits, choice, address) in records {
                let outcomes = (0..count).fold(Outcomes::NONE, |o, n| o.then(bits >> n & 1 != 0));
                let (kind, address) = match choice {
                    0 => (Kind::Return, address),
                    1..4 => (Kind::Jump, address),
                    4..16 => (Kind::Conditional, address),
                    _ if choice < 16 + call_share => (Kind::Call, *calls.push_mut(address)),
                    _ => (Kind::Return, calls.pop().unwrap_or(address)),
                };
                branches.push(Branch::new(outcomes, kind, address).with_instructions(bits % 64));
            }
            match &mut end {
                Event::Cr3(to) if here.cpl != 0 => end = Event::At(to.ip),
                Event::Cr3(to) => {
                    here = TraceContext { ip: to.ip, cr3: to.cr3, ..here };
                    *to = here;
                }
                Event::FarJump(to) | Event::FarCallOrReturn(to) | Event::Interrupt { to, .. } => {
                    to.cr3 = here.cr3;
                    here = *to;
                }
                _ => {}
            }
            tsc += u64::from(time) % (1 << time_scale);
            flow.push(OwnedBatch { branches, end, tsc });
        }
        flow
    })
}

fn config() -> impl Strategy<Value = Config> {
    let mostly = || prop::bool::weighted(0.8);
    let cycles = prop::option::of(0..15u32).prop_map(|scale| scale.map(|scale| 1 << scale));
    (mostly(), mostly(), mostly(), mostly(), 0..16u8, cycles, 6..12u32).prop_map(
        |(kernel, user, any_space, compress_returns, frequency, cyc_threshold, psb_scale)| Config {
            kernel,
            user,
            cr3: (!any_space).then_some(USER.cr3),
            compress_returns,
            tsc: true,
            mtc_frequency: Some(frequency),
            cyc_threshold,
            psb_period: 1 << psb_scale,
            ..PLAIN
        },
    )
}

fn traces(config: &Config, context: TraceContext) -> bool {
    [config.kernel, config.user][usize::from(context.cpl != 0)]
        && config.cr3.is_none_or(|cr3| cr3 == context.cr3)
}

fn destination(here: TraceContext, end: Event) -> TraceContext {
    match end {
        Event::At(ip) => TraceContext { ip, ..here },
        Event::FarJump(to)
        | Event::FarCallOrReturn(to)
        | Event::Interrupt { to, .. }
        | Event::Cr3(to) => to,
        other => unreachable!("{other:?} is not generated"),
    }
}

/// What the packets say of control flow.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Token {
    Bit(bool),
    Tip(u64, CodeSize),
    Enable(u64, CodeSize),
    Disable,
    Fup(u64),
    Pip(u64),
    PsbPlus(Option<u64>),
}

fn tokens(bytes: &[u8]) -> VecDeque<Token> {
    let mut reader = Reader::new(bytes);
    let (mut tokens, mut size, mut psb_plus) = (VecDeque::new(), None, None);
    while let Some(packet) = reader.next() {
        let bound = matches!(tokens.back(), Some(Token::Fup(_)));
        assert!(
            !bound || matches!(packet, Packet::ModeExec(_) | Packet::Tip(_) | Packet::TipPgd(None))
        );
        match (packet, &mut psb_plus) {
            (Packet::Psb, None) => (size, psb_plus) = (None, Some(None)),
            (Packet::Fup(ip), Some(context)) => *context = Some(ip),
            (Packet::PsbEnd, Some(_)) => tokens.extend(psb_plus.take().map(Token::PsbPlus)),
            (Packet::ModeExec(new), _) => size = Some(new),
            (Packet::Tsc(_) | Packet::Tma { .. } | Packet::Cyc(_), _) | (Packet::Mtc(_), None) => {}
            (Packet::Cbr(_) | Packet::Pip { .. }, Some(_)) => {}
            (Packet::Cbr(_), None) => {
                let next = reader.clone().find(|it| !matches!(it, Packet::Cyc(_)));
                assert!(matches!(next, Some(Packet::Mtc(_))));
            }
            (Packet::Tnt(bits), None) => {
                assert!(bits > 1);
                tokens.extend((0..bits.ilog2()).rev().map(|n| Token::Bit(bits >> n & 1 != 0)));
            }
            (Packet::Tip(ip), None) => tokens.push_back(Token::Tip(ip, size.unwrap())),
            (Packet::TipPge(ip), None) => tokens.push_back(Token::Enable(ip, size.unwrap())),
            (Packet::TipPgd(None), None) => tokens.push_back(Token::Disable),
            (Packet::Fup(ip), None) => tokens.push_back(Token::Fup(ip)),
            (Packet::Pip { cr3, non_root: false }, None) => tokens.push_back(Token::Pip(cr3)),
            misplaced => panic!("{misplaced:?}"),
        }
    }
    assert!(reader.rest().is_empty());
    tokens
}

struct Decoders {
    config: Config,
    tokens: VecDeque<Token>,
    /// perf pops at every return, and pushes far calls.
    perf_calls: Vec<u64>,
    /// libipt pops at compressed returns only, and keeps 64 calls.
    libipt_calls: VecDeque<u64>,
}

impl Decoders {
    #[track_caller]
    fn expect(&mut self, token: Token) {
        assert_eq!(self.tokens.pop_front(), Some(token));
    }

    /// Passes a point at which a PSB+ may stand.
    fn reach(&mut self, ip: Option<u64>) {
        while self.tokens.pop_front_if(|token| *token == Token::PsbPlus(ip)).is_some() {
            self.perf_calls.clear();
            self.libipt_calls.clear();
        }
    }

    fn branch(&mut self, branch: Branch, size: CodeSize) {
        let (outcomes, address) = (branch.outcomes(), branch.address());
        for n in (0..outcomes.count()).rev() {
            self.expect(Token::Bit(outcomes.bits() >> n & 1 != 0));
        }
        match branch.kind() {
            Kind::Conditional => return,
            Kind::Call => {
                self.perf_calls.push(address);
                self.libipt_calls.push_front(address);
                return self.libipt_calls.truncate(64);
            }
            Kind::Return if self.tokens[0] == Token::Bit(true) && self.config.compress_returns => {
                self.tokens.pop_front();
                assert_eq!(
                    [self.perf_calls.pop(), self.libipt_calls.pop_front()],
                    [Some(address); 2]
                );
            }
            Kind::Return => {
                self.perf_calls.pop();
                self.expect(Token::Tip(address, size));
            }
            Kind::Jump => self.expect(Token::Tip(address, size)),
        }
        self.reach(Some(address));
    }

    fn batch(&mut self, here: TraceContext, batch: &OwnedBatch) -> TraceContext {
        let to = destination(here, batch.end);
        let (was_traced, traced) = (traces(&self.config, here), traces(&self.config, to));
        if was_traced {
            batch.branches.iter().for_each(|&branch| self.branch(branch, here.code_size));
        }
        match batch.end {
            Event::Interrupt { from, .. } if was_traced => self.expect(Token::Fup(from)),
            Event::FarCallOrReturn(_) if was_traced => self.perf_calls.push(u64::MAX),
            Event::Cr3(_) if traced => self.expect(Token::Pip(to.cr3)),
            _ => {}
        }
        match (was_traced, traced) {
            (false, true) => self.expect(Token::Enable(to.ip, to.code_size)),
            (true, false) => self.expect(Token::Disable),
            (true, true) if !matches!(batch.end, Event::At(_) | Event::Cr3(_)) => {
                self.expect(Token::Tip(to.ip, to.code_size));
            }
            _ => {}
        }
        self.reach(traced.then_some(to.ip));
        to
    }
}

/// A decoder's idea of the time.
#[derive(Default)]
struct Time {
    now: u64,
    period_start: u64,
    /// The bits of the period's number that are known, and their mask.
    count: (u8, u8),
}

impl Time {
    fn follow(&mut self, bytes: &[u8], frequency: u8) {
        let ratio = u64::from(CLOCK.tsc_per_crystal_tick);
        for packet in Reader::new(bytes) {
            let before = self.now;
            match packet {
                Packet::Tsc(tsc) => self.now = tsc,
                Packet::Cyc(cycles) => self.now += cycles,
                Packet::Tma { crystal, fast_counter } => {
                    let ticks = u64::from(crystal) % (1 << frequency);
                    self.period_start = self.now - u64::from(fast_counter) - ticks * ratio;
                    self.count = ((crystal >> frequency) as u8, (u16::MAX >> frequency) as u8);
                }
                Packet::Mtc(count) => {
                    let step = count.wrapping_sub(self.count.0) & self.count.1;
                    assert_ne!(step, 0);
                    self.period_start += (u64::from(step) * ratio) << frequency;
                    (self.now, self.count) = (self.period_start, (count, u8::MAX));
                }
                _ => {}
            }
            assert!(self.now >= before);
        }
    }
}

fn encode<'a>(encoder: &'a mut Encoder, batch: &OwnedBatch) -> &'a [u8] {
    encoder.encode(Batch { branches: &batch.branches, end: batch.end, tsc: batch.tsc })
}

fn stream(config: Config, flow: &[OwnedBatch]) -> Vec<u8> {
    let mut encoder = Encoder::new(config, KERNEL, 0);
    let mut bytes = encoder.begin().to_vec();
    flow.iter().for_each(|batch| bytes.extend(encode(&mut encoder, batch)));
    bytes.extend(encoder.end());
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_time: 5000,
        ..ProptestConfig::with_cases(400)
    })]

    #[test]
    fn both_decoders_recover_the_flow(config in config(), flow in flow()) {
        let tokens = tokens(&stream(config, &flow));
        let mut decoders =
            Decoders { config, tokens, perf_calls: Vec::new(), libipt_calls: VecDeque::new() };
        decoders.expect(Token::PsbPlus(None));
        if config.kernel {
            decoders.expect(Token::Enable(KERNEL.ip, KERNEL.code_size));
        }
        let last = flow.iter().fold(KERNEL, |here, batch| decoders.batch(here, batch));
        if traces(&config, last) {
            decoders.expect(Token::Fup(last.ip));
            decoders.expect(Token::Disable);
        }
        prop_assert_eq!(decoders.tokens, []);
    }

    #[test]
    fn decoded_time_is_monotonic_and_within_a_period(config in config(), flow in flow()) {
        let frequency = config.mtc_frequency.unwrap();
        let period = u64::from(CLOCK.tsc_per_crystal_tick) << frequency;
        let mut encoder = Encoder::new(config, KERNEL, 0);
        let (mut time, mut here) = (Time::default(), KERNEL);
        time.follow(encoder.begin(), frequency);
        for batch in &flow {
            time.follow(encode(&mut encoder, batch), frequency);
            here = destination(here, batch.end);
            prop_assert!(time.now <= batch.tsc);
            prop_assert!(!traces(&config, here) || batch.tsc - time.now < period);
            if let (Some(threshold), Event::FarJump(to)) = (config.cyc_threshold, batch.end) {
                prop_assert!(!traces(&config, to) || batch.tsc - time.now < threshold.into());
            }
        }
    }

    #[test]
    fn disabled_packets_never_appear(config in config(), flow in flow()) {
        let config = Config { branches: false, tsc: false, mtc_frequency: None, cyc_threshold: None, ..config };
        for packet in Reader::new(&stream(config, &flow)) {
            let allowed = matches!(packet, Packet::Psb | Packet::Cbr(_) | Packet::PsbEnd)
                || config.kernel && matches!(packet, Packet::Pip { .. });
            prop_assert!(allowed, "{packet:?}");
        }
    }
}

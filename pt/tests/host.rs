//! The host's stream becomes the guest's flow. `vmm/tests/host_source.rs` has libipt judge the whole.

use flow::ledger::Cause;
use flow::{Event, Kind, TraceContext};
use ptvmm_pt::host::{ClockSample, HostFormat, Rewriter};
use ptvmm_pt::packet::{PSB, Rates};
use x86::CodeSize;

const FORMAT: HostFormat =
    HostFormat { rates: Rates { tsc_ratio: (200, 2), mtc_frequency: 3 }, linear_addresses: true };
const NOW: ClockSample = ClockSample { tsc: 1 << 60, offset: (1 << 60) - 1_000_000 };
const START: TraceContext = TraceContext::flat(0x1000, 0x5000);
const KERNEL: u64 = 0xFFFF_FFFF_8100_0000;
const HOST: u64 = 0xFFFF_FFFF_C000_0000;

fn ip(opcode: u8, address: u64) -> Vec<u8> {
    [&[0xC0 | opcode][..], &address.to_le_bytes()].concat()
}

fn tip(address: u64) -> Vec<u8> {
    ip(0x0D, address)
}

fn fup(address: u64) -> Vec<u8> {
    ip(0x1D, address)
}

fn pip(non_root: bool) -> Vec<u8> {
    vec![0x02, 0x43, non_root.into(), if non_root { 0x05 } else { 0x09 }, 0, 0, 0, 0]
}

fn psb_plus(inside: &[Vec<u8>]) -> Vec<u8> {
    [&PSB[..], &inside.concat(), &[0x02, 0x23]].concat()
}

fn entry(address: u64) -> Vec<u8> {
    [pip(true), tip(address)].concat()
}

fn exit(address: u64) -> Vec<u8> {
    [fup(address), pip(false), tip(HOST), vec![0b1010], tip(HOST + 8)].concat()
}

fn started(format: HostFormat, place: TraceContext) -> Rewriter {
    let mut rewriter = Rewriter::new(format, place, ClockSample { tsc: 0, ..NOW });
    rewriter.feed(&psb_plus(&[pip(false), fup(HOST)]), NOW, &mut |batch| panic!("{batch:?}"));
    rewriter
}

/// Each batch's conditional branches, end and time.
fn flow(rewriter: &mut Rewriter, packets: &[Vec<u8>]) -> Vec<(u32, Event, u64)> {
    let mut flow = Vec::new();
    rewriter.feed(&packets.concat(), NOW, &mut |batch| {
        flow.push((
            batch.branches.iter().map(|it| it.outcomes().count()).sum(),
            batch.end,
            batch.tsc,
        ));
    });
    flow
}

fn ends(packets: &[Vec<u8>]) -> Vec<Event> {
    flow(&mut started(FORMAT, START), packets).into_iter().map(|batch| batch.1).collect()
}

#[test]
fn an_entry_goes_on_after_a_short_instruction_and_is_otherwise_an_interrupt() {
    let jumped = |ip| Event::Interrupt { from: 0x1000, to: TraceContext::flat(ip, 0x5000) };
    assert_eq!(ends(&[entry(0x1000)]), [Event::At(0x1000)]);
    assert_eq!(ends(&[entry(0x1002)]), [Event::At(0x1002)]);
    for ip in [0x1003, 0xFFF, KERNEL] {
        assert_eq!(ends(&[entry(ip)]), [jumped(ip)]);
    }
}

#[test]
fn a_change_of_level_or_mode_is_a_far_jump() {
    let narrow = TraceContext { code_size: CodeSize::Bits32, ..START };
    assert_eq!(
        ends(&[entry(0x1000), tip(KERNEL), vec![0x99, 2], tip(0x1000)])[1..],
        [Event::FarJump(TraceContext::flat(KERNEL, 0x5000)), Event::FarJump(narrow)]
    );
}

#[test]
fn a_change_of_mode_alone_is_a_far_jump_too() {
    let (to_32, to_64, padding) = (vec![0x99, 0b10], vec![0x99, 0b01], vec![0; 16]);
    let near = |address: u16| [&[0x2D][..], &address.to_le_bytes()].concat();
    let place = |ip, code_size| Event::FarJump(TraceContext { ip, code_size, ..START });
    assert_eq!(
        ends(&[entry(0x1000), to_32, near(0x2000), to_64, near(0x3000), padding])[1..],
        [place(0x2000, CodeSize::Bits32), place(0x3000, CodeSize::Bits64)]
    );
}

#[test]
fn the_fups_of_other_packets_are_no_interrupts() {
    let (transaction, ptwrite) = (vec![0x99, 0x21], vec![0x02, 0x92, 1, 2, 3, 4]);
    let packets =
        [entry(0x1000), transaction, fup(0x1004), tip(0x2000), ptwrite, fup(0x2000), tip(0x3000)];
    assert_eq!(ends(&packets), [Event::At(0x1000), Event::At(0x3000)]);
}

#[test]
fn host_and_guest_tsc_packets_become_the_guests_time() {
    let tsc = |value: u64| (value << 8 | 0x19).to_le_bytes().to_vec();
    let tma = vec![0x02, 0x73, 0xF9, 0x07, 0, 30, 0];
    let packets = [
        psb_plus(&[tsc(5000), tma, pip(false)]),
        entry(0x1000),
        vec![0x59, 0x01],
        exit(0x1010),
        entry(0x1010),
        psb_plus(&[tsc(NOW.tsc - 7), pip(true), fup(0x1020)]),
    ];
    let times: Vec<_> = flow(&mut started(FORMAT, START), &packets).iter().map(|it| it.2).collect();
    let at_mtc = NOW.offset + 5000 - 30 + 15 * 100;
    assert_eq!(times, [NOW.offset + 5000, at_mtc, at_mtc, NOW.tsc - 7]);
}

#[test]
fn after_loss_packets_are_dropped_until_a_pip_tells_guest_from_host() {
    let gap = |cause, ip| Event::Gap { cause, to: TraceContext::flat(ip, 0x5000) };
    let mut rewriter = started(FORMAT, START);
    let overflow = [entry(0x1000), vec![0b1110, 0x02, 0xF3], fup(HOST), tip(HOST), entry(0x2000)];
    assert_eq!(flow(&mut rewriter, &overflow)[1..], [(2, gap(Cause::HardwareOverflow, 0x2000), 0)]);

    // After a truncation even the last address is unknown, which only a PSB mends.
    rewriter.lose(Cause::HostBufferFull);
    let truncated = [exit(0x2000), entry(0x3000), psb_plus(&[pip(true), fup(0x4000)])];
    assert_eq!(flow(&mut rewriter, &truncated), [(0, gap(Cause::HostBufferFull, 0x4000), 0)]);
}

/// Erratum SKZ84. The byte makes an MTC of the first of PSBEND's, and a CYC of the second.
#[test]
fn a_tma_with_a_byte_too_many_is_accounted_for() {
    let bad_psb_plus =
        [&PSB[..], &pip(true), &fup(0x1010), &[0x02, 0x73, 0, 0, 0, 0, 0, 0x59, 0x02, 0x23]];
    let packets = [
        entry(0x1000),
        bad_psb_plus.concat(),
        vec![0b1110],
        tip(0x2000),
        psb_plus(&[pip(true), fup(0x3000)]),
    ];
    let gap = Event::Gap { cause: Cause::HardwareOverflow, to: TraceContext::flat(0x3000, 0x5000) };
    assert_eq!(ends(&packets), [Event::At(0x1000), gap]);
}

#[test]
fn settling_joins_the_stream_to_the_registers_of_either_kind_of_host() {
    let place = TraceContext { ip: 0x7C10, code_base: 0x7C00, ..START };
    for (linear_addresses, ip) in [(true, 0x7C10), (false, 0x10)] {
        let mut rewriter = started(HostFormat { linear_addresses, ..FORMAT }, place);
        assert_eq!(flow(&mut rewriter, &[entry(ip), exit(ip)]).len(), 2);
        let mut ends = Vec::new();
        rewriter.flush(place, NOW, &mut |batch| ends.push((batch.end, batch.tsc)));
        assert_eq!(ends, [(Event::At(ip), NOW.tsc)]);
    }
}

#[test]
fn no_input_makes_it_panic_stall_or_grow() {
    let mut rng = fastrand::Rng::with_seed(1);
    let parts = [
        entry(0x1000),
        exit(7),
        psb_plus(&[pip(true), fup(9)]),
        PSB.to_vec(),
        vec![0xFE; 9000],
        vec![0x02, 0xA3],
    ];
    for _ in 0..300 {
        let mut rewriter = started(FORMAT, START);
        for _ in 0..60 {
            let mut bytes = parts[rng.usize(..parts.len())].clone();
            bytes.truncate(if rng.u8(..8) == 0 { rng.usize(..20) } else { usize::MAX });
            bytes.extend((0..rng.u8(..4) / 3 * 12).map(|_| rng.u8(..)));
            rewriter.feed(&bytes, NOW, &mut |batch| {
                assert!(batch.branches.len() <= 8192 && batch.tsc <= NOW.tsc);
                assert!(
                    batch
                        .branches
                        .iter()
                        .all(|it| matches!(it.kind(), Kind::Conditional | Kind::Jump))
                );
            });
        }
    }
}

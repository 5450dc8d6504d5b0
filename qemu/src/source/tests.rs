//! What only a device, or luck, brings about in a guest. Whole guests check the rest.

use flow::{Branch, Demand, Detail, Kind, Outcomes};

use super::*;
use crate::translate::describe;

const START: u64 = 0x7F00_0000_1000;
/// To three bytes before itself.
const JNZ_BACK: &[u8] = &[0x75, 0xFB];
const JMP_RAX: &[u8] = &[0xFF, 0xE0];

const USER: Mode = Mode::new().with_cpl(3).with_is_64_bit(true);

/// In a block of ten bytes and four instructions.
fn running(last: &[u8]) -> Source {
    let mut source = Source::new();
    source.log.restart(Demand::new(Detail::Branches));
    source.enter(describe(10, 4, USER, last), START);
    source.restart_queue(true);
    source
}

fn leave(last: &[u8], offset: u64, last_length: u64, has_faulted: bool) -> (Exit, Vec<Branch>) {
    let mut source = running(last);
    let exit = source.leave(Arrival { ip: START + offset, last_length, has_faulted }, |_| 2);
    (exit, source.log.records().into())
}

fn record(outcomes: Outcomes, kind: Kind, address: u64, instructions: u8) -> Vec<Branch> {
    vec![Branch::new(outcomes, kind, address).with_instructions(instructions)]
}

#[test]
fn a_restart_is_told_from_a_branch_to_the_same_place() {
    assert!(running(JNZ_BACK).block.marks_last());
    let two_instructions = record(Outcomes::NONE, Kind::Conditional, 0, 2);
    assert_eq!(leave(JNZ_BACK, 5, 0, false), (Exit::Early, two_instructions));
    let taken = record(Outcomes::NONE.then(true), Kind::Conditional, 0, 4);
    assert_eq!(leave(JNZ_BACK, 5, 2, false), (Exit::Ended(Ending::Conditional), taken));
}

#[test]
fn a_fault_at_a_branch_is_told_from_one_at_its_target() {
    assert_eq!(leave(JMP_RAX, 8, 2, true).0, Exit::Early);
    let jump = record(Outcomes::NONE, Kind::Jump, START + 5, 4);
    assert_eq!(leave(JMP_RAX, 5, 2, true), (Exit::Ended(Ending::IndirectJump), jump));
}

#[test]
fn no_branch_is_made_up_for_a_place_to_which_the_block_cannot_lead() {
    assert_eq!(leave(JNZ_BACK, 0x100, 2, false), (Exit::Diverted, vec![]));
    // The first block of the queue takes another path than the others.
    for starts in [&[START + 0x100][..], &[START + 5, START + 0x100]] {
        let mut source = running(JNZ_BACK);
        assert!(starts.iter().all(|&it| source.queue.push(describe(5, 2, USER, JNZ_BACK), it)));
        assert_eq!(source.advance(0), Some(starts.len() - 1));
        assert_eq!(source.log.len(), starts.len() - 1);
    }
}

/// A block's last instruction, and how far beyond it that may lead. An indirect one may lead anywhere.
const ENDINGS: [(&[u8], [i64; 2]); 9] = [
    (&[0x90], [0, 0]),
    (JNZ_BACK, [0, -5]),
    (&[0x0F, 0x85, 0, 0, 1, 0], [0, 0x10000]),
    (&[0xEB, 0x10], [0x10, 0x10]),
    (&[0xE8, 0, 0, 0, 0], [0, 0]),
    (&[0xE8, 0, 0, 0, 0x80], [-1 << 31, -1 << 31]),
    (JMP_RAX, [0, -1 << 40]),
    (&[0xFF, 0xD0], [0, 0x1234]),
    (&[0xC3], [0, 1 << 33]),
];

#[test]
fn queued_blocks_are_logged_as_single_ones_are() {
    // The address of such a record means nothing without targets.
    let meant = |source: &Source| -> Vec<_> {
        let has_address = |it: &Branch| source.log.has_targets || it.kind() != Kind::Conditional;
        let meant =
            |it: &Branch| (it.shape(), it.instructions(), has_address(it).then(|| it.address()));
        source.log.records().iter().map(meant).collect()
    };
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let demand = Demand::new([Detail::Branches, Detail::Targets][seed as usize % 2]);
        let [mut single, mut queued] = [JNZ_BACK; 2].map(running);
        [&mut single, &mut queued].into_iter().for_each(|it| it.log.restart(demand));
        let mut ip = START + 10;
        loop {
            let (last, distances) = random.choice(ENDINGS).unwrap();
            let (size, instructions) = (random.u64(6..1000), random.usize(1..80));
            let block = describe(size, instructions, USER, last);
            if random.u8(..) == 0 || !queued.queue.push(block, ip) {
                break;
            }
            queued.queue.reserve(block.extra_records());
            let exit = single.leave(Arrival { ip, last_length: 1, has_faulted: false }, |_| 0);
            assert!(matches!(exit, Exit::Ended(_)));
            single.enter(block, ip);
            ip = (ip + size).wrapping_add_signed(random.choice(distances).unwrap());
        }
        assert_eq!(queued.advance(0), None);
        assert_eq!((meant(&queued), queued.end), (meant(&single), single.end), "{seed}");
    }
}

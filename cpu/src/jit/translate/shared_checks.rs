//! Finds the accesses in a block that one TLB check can cover.
//!
//! Accesses share a check if they lie at small, known distances from one value of one base. The
//! first of them checks all the bytes that the group touches.

use std::ops::Range;

use iced_x86::{Code, OpKind};
use x86::{Gpr, PAGE_SIZE};

use super::address::home_of;
use super::decode::{Class, Decoded};
use crate::jit::frame::{HOMES, Home, SHARED_CHECKS};

/// A group that straddles two pages loses its shared check, so a wider one would too often.
const MAX_SPAN: i64 = 256;

/// How an instruction's access is checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sharing {
    Alone,
    /// It checks `bytes`, counted from its own address, and leaves the addend in `slot`.
    Leader {
        slot: usize,
        bytes: Range<i64>,
        write: bool,
    },
    Follower {
        slot: usize,
    },
}

struct Group {
    base: Home,
    /// The bit of the base among the general registers, if it is one.
    base_bit: u16,
    /// Cleared once the base holds an unrelated value.
    open: bool,
    /// How far the base has moved since the leader.
    moved: i64,
    /// Counted from the base as it was at the leader.
    bytes: Range<i64>,
    write: bool,
    leader: usize,
    leader_displacement: i64,
    slot: Option<usize>,
}

/// Keeps its buffers from block to block.
#[derive(Default)]
pub struct CheckPlanner {
    groups: Vec<Group>,
    /// One for each instruction of the last block.
    pub plan: Vec<Sharing>,
}

impl CheckPlanner {
    pub fn plan_unshared(&mut self, instructions: &[Decoded]) {
        self.plan.clear();
        self.plan.resize(instructions.len(), Sharing::Alone);
    }

    /// `page` is the base of RIP-relative addresses.
    pub fn plan_shared(&mut self, instructions: &[Decoded], page: Home) {
        self.plan_unshared(instructions);
        self.groups.clear();
        let mut free_slots = 0..SHARED_CHECKS;
        for (index, decoded) in instructions.iter().enumerate() {
            self.add_to_group(index, decoded, page, &mut free_slots);
            self.track_bases(decoded);
        }
        for group in &self.groups {
            if let Some(slot) = group.slot {
                let origin = group.leader_displacement;
                let bytes = group.bytes.start - origin..group.bytes.end - origin;
                self.plan[group.leader] = Sharing::Leader { slot, bytes, write: group.write };
            }
        }
    }

    fn add_to_group(
        &mut self,
        index: usize,
        decoded: &Decoded,
        page: Home,
        free_slots: &mut Range<usize>,
    ) {
        let Some(access) = decoded.access.filter(|_| !decoded.needs_own_check()) else { return };
        let Some(base) = access.address.sole_base() else { return };
        let (displacement, size) = (i64::from(access.address.displacement), i64::from(access.size));
        for group in self.groups.iter_mut().filter(|group| group.open && group.base == base) {
            let start = group.moved + displacement;
            let bytes = group.bytes.start.min(start)..group.bytes.end.max(start + size);
            let page_of = |offset: i64| offset.div_euclid(PAGE_SIZE as i64);
            let fits = match base == page {
                true => page_of(bytes.start) == page_of(bytes.end - 1),
                false => bytes.end - bytes.start <= MAX_SPAN,
            };
            // The leader must be able to encode the first byte's displacement.
            if fits
                && i32::try_from(bytes.start).is_ok()
                && let Some(slot) = group.slot.or_else(|| free_slots.next())
            {
                (group.bytes, group.slot) = (bytes, Some(slot));
                group.write |= access.write;
                self.plan[index] = Sharing::Follower { slot };
                return;
            }
        }
        self.groups.push(Group {
            base,
            base_bit: base.bit(),
            open: true,
            moved: 0,
            bytes: displacement..displacement + size,
            write: access.write,
            leader: index,
            leader_displacement: displacement,
            slot: None,
        });
    }

    /// An addend is only safe for addresses near the checked one, so this must miss no change.
    fn track_bases(&mut self, decoded: &Decoded) {
        // What STAC lets the kernel reach must not be reached after CLAC.
        let closes_all = decoded.instruction.code() == Code::Clac;
        if decoded.written == 0 && !closes_all || self.groups.is_empty() {
            return;
        }
        let step = constant_step(decoded);
        for group in self.groups.iter_mut().filter(|group| group.open) {
            match step {
                Some((home, distance)) if home == group.base => group.moved += distance,
                _ => group.open = !closes_all && decoded.written & group.base_bit == 0,
            }
        }
    }
}

/// The register that the instruction moves by a constant, and that constant.
pub fn constant_step(decoded: &Decoded) -> Option<(Home, i64)> {
    let instruction = &decoded.instruction;
    let stack = HOMES[Gpr::Rsp as usize];
    let immediate = || instruction.immediate(1) as i64;
    let distance = match (decoded.class, instruction.code()) {
        (Class::Push | Class::PushFlags | Class::Call, _) => return Some((stack, -8)),
        (Class::Pop, _) => return Some((stack, 8)),
        (_, Code::Add_rm64_imm8 | Code::Add_rm64_imm32) => immediate(),
        (_, Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32) => -immediate(),
        _ => return None,
    };
    (instruction.op0_kind() == OpKind::Register)
        .then(|| (home_of(instruction.op0_register()), distance))
}

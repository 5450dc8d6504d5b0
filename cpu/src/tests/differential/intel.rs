//! How the state after a fault differs between Intel's processors and AMD's, which ours follows.
//! Running the instruction again gives the same result either way.

use iced_x86::{Instruction, Mnemonic};
use x86::Gpr;

use super::case::{Case, DATA, Ending, Outcome, State};

/// Copies from `own` to `host` just the state in which the vendors differ.
pub fn reconcile(case: &Case, own: &Outcome, host: &mut Outcome) {
    use Mnemonic::*;
    let faulted = case.instructions().into_iter().find(|it| it.ip() == own.state.rip);
    let Some(instruction) = faulted.filter(|_| own.ending != Ending::Breakpoint) else { return };
    let both_fault = host.ending != Ending::Breakpoint && host.state.rip == own.state.rip;
    let (ours, theirs) = (&own.state, &mut host.state);
    match (instruction.mnemonic(), own.ending, host.ending) {
        // An access that wraps at 4 GiB need not break the limit.
        (_, Ending::Protection | Ending::StackFault, Ending::PageFault { address, .. })
            if case.bitness == 32
                && address + instruction.memory_size().size() as u64 > 1 << 32 =>
        {
            host.ending = own.ending;
        }
        // Misalignment comes first, where it counts at all.
        (
            Sha1rnds4 | Sha1nexte | Sha1msg1 | Sha1msg2 | Sha256rnds2 | Sha256msg1 | Sha256msg2,
            Ending::PageFault { .. } | Ending::StackFault,
            Ending::Protection,
        ) => {
            host.ending = own.ending;
        }
        // The top of the x87 stack has been reset, which rotates the image of its registers.
        _ if both_fault && stores_mmx(&instruction) => {
            let top = |state: &State| usize::from(state.fpu.fxsave.status >> 11 & 7);
            let turns = (8 + top(ours) - top(theirs)) % 8;
            theirs.fpu.fxsave.registers.rotate_left(turns);
            theirs.fpu.fxsave.status |= ours.fpu.fxsave.status & 0x3800;
        }
        // The conversion comes first, with its flags and its exception.
        (Vcvtps2ph, ..) if both_fault && own.ending != Ending::FloatingPointError => {
            theirs.fpu.fxsave.mxcsr &= ours.fpu.fxsave.mxcsr | !0x3F;
            if host.ending == Ending::FloatingPointError {
                host.ending = own.ending;
            }
        }
        // The flags are those from before the first round.
        _ if both_fault
            && instruction.is_string_instruction()
            && instruction.rflags_written() != 0 =>
        {
            theirs.rflags = ours.rflags;
        }
        // Some registers have been popped.
        (Popa | Popad, ..) if both_fault => {
            let stack = theirs.gpr[Gpr::Rsp as usize];
            theirs.gpr = ours.gpr;
            theirs.gpr[Gpr::Rsp as usize] = stack;
        }
        // The return address has been stored before the target is refused.
        (Call, Ending::Protection, Ending::Protection) => {
            let top = ours.gpr[Gpr::Rsp as usize].wrapping_sub(DATA) as usize;
            let slot = top.saturating_sub(8)..top;
            if let Some(bytes) = ours.data.get(slot.clone()) {
                theirs.data[slot].copy_from_slice(bytes);
            }
        }
        // An unmasked exception suppresses the store, and the store's fault with it.
        (
            Fst | Fstp | Fist | Fistp | Fisttp | Fbstp,
            Ending::PageFault { .. },
            Ending::Breakpoint,
        ) if theirs.fpu.fxsave.status & 0x80 != 0 => {
            *host = own.clone();
        }
        _ => {}
    }
}

fn stores_mmx(instruction: &Instruction) -> bool {
    instruction.op0_kind() == iced_x86::OpKind::Memory && instruction.op1_register().is_mm()
}

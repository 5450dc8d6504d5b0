//! Unwinds the kernel's stack with ORC, or else with frame pointers. ORC unwinding stops in
//! modules.

use x86::{Gpr, VcpuState};

use super::orc::{Base, FrameKind, Orc};
use crate::{Linux, Memory, is_kernel_address};

const MAX_FRAMES: usize = 64;

// Offsets in `struct pt_regs`, and of RSP in its IRET frame.
const SAVED_BP: u64 = 4 * 8;
const INTERRUPT_FRAME: u64 = 16 * 8;
const SAVED_SP: u64 = 3 * 8;

#[derive(Clone, Copy)]
struct Frame {
    ip: u64,
    sp: u64,
    bp: u64,
    /// If set, the unwind rule is that of the call just before `ip`.
    is_return_address: bool,
}

impl Linux {
    /// The RIP of a vCPU that is in the kernel, followed by the return addresses on its stack.
    pub fn call_chain(&self, state: &VcpuState) -> Vec<u64> {
        let first = Frame {
            ip: state.rip,
            sp: state[Gpr::Rsp],
            bp: state[Gpr::Rbp],
            is_return_address: false,
        };
        let has_frame_pointers = self.orc.is_none() && self.has_frame_pointers();
        let frames = std::iter::successors(Some(first), |&frame| match &self.orc {
            Some(orc) => self.caller_by_orc(frame, orc),
            None if !has_frame_pointers => None,
            None => Some(Frame {
                ip: self.word(frame.bp.wrapping_add(8))?,
                bp: self.word(frame.bp)?,
                ..frame
            }),
        });
        frames
            .map(|frame| frame.ip)
            .take_while(|&ip| is_kernel_address(ip))
            .take(MAX_FRAMES)
            .collect()
    }

    /// Looks at the prologue of `schedule`, which has a stack frame in every kernel.
    pub(crate) fn has_frame_pointers(&self) -> bool {
        const MOV_RSP_TO_RBP: &[u8] = &[0x48, 0x89, 0xE5];
        let start = self.symbol("schedule").and_then(|it| self.bytes::<48>(it));
        start.is_some_and(|code| memchr::memmem::find(&code, MOV_RSP_TO_RBP).is_some())
    }

    fn caller_by_orc(&self, frame: Frame, orc: &Orc) -> Option<Frame> {
        let ip = frame
            .ip
            .checked_sub(frame.is_return_address.into())
            .filter(|ip| self.image.contains(ip))?;
        let rule = orc.rule(self, ip)?;
        let sp = match rule.sp_base? {
            Base::Sp => frame.sp.wrapping_add_signed(rule.sp_offset),
            Base::Bp => frame.bp.wrapping_add_signed(rule.sp_offset),
            Base::SpIndirect => self.word(frame.sp)?.wrapping_add_signed(rule.sp_offset),
            Base::BpIndirect => self.word(frame.bp.wrapping_add_signed(rule.sp_offset))?,
            Base::PreviousSp => return None,
        };
        let bp = match (rule.bp_base, rule.kind) {
            (Some(Base::PreviousSp), _) => self.word(sp.wrapping_add_signed(rule.bp_offset))?,
            (Some(Base::Bp), _) => self.word(frame.bp.wrapping_add_signed(rule.bp_offset))?,
            (_, FrameKind::Registers) => self.word(sp.wrapping_add(SAVED_BP))?,
            _ => frame.bp,
        };
        let saved = match rule.kind {
            FrameKind::Call => {
                let ip = self.word(sp.wrapping_sub(8))?;
                return Some(Frame { ip, sp, bp, is_return_address: true });
            }
            FrameKind::Registers => sp.wrapping_add(INTERRUPT_FRAME),
            FrameKind::Interrupt => sp,
        };
        Some(Frame {
            ip: self.word(saved)?,
            sp: self.word(saved.wrapping_add(SAVED_SP))?,
            bp,
            is_return_address: false,
        })
    }
}

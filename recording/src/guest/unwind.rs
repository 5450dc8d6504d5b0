//! The kernel's call chain: by its ORC tables, or else by frame pointers. It ends at a module's code.

use x86::{Gpr, VcpuState};

use super::{Linux, Memory, is_kernel_address};

const MAX_FRAMES: usize = 64;
const ENTRY_SIZE: u64 = 6;

// What an entry's offsets count from.
const PREVIOUS_SP: u8 = 1;
const BP: u8 = 4;
const SP: u8 = 5;
const AT_BP: u8 = 8;
const AT_SP: u8 = 9;

// Offsets in `struct pt_regs`, and in the processor's part of it.
const SAVED_BP: u64 = 4 * 8;
const INTERRUPT_FRAME: u64 = 16 * 8;
const SAVED_SP: u64 = 3 * 8;

#[derive(Clone, Copy)]
struct Frame {
    ip: u64,
    sp: u64,
    bp: u64,
    /// The address is a return address, so its call lies just before it.
    has_called: bool,
}

impl Linux {
    /// The address at which a vCPU in the kernel is, and then those of its callers.
    pub fn call_chain(&self, state: &VcpuState) -> Vec<u64> {
        let first =
            Frame { ip: state.rip, sp: state[Gpr::Rsp], bp: state[Gpr::Rbp], has_called: false };
        let tables = self.orc_tables();
        let frames = std::iter::successors(Some(first), |&frame| match tables {
            Some(tables) => self.caller_by_orc(frame, tables),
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

    /// The table of addresses, its length, and the table of entries.
    fn orc_tables(&self) -> Option<[u64; 3]> {
        let start = self.symbol("__start_orc_unwind_ip")?;
        let count = self.symbol("__stop_orc_unwind_ip")?.checked_sub(start)? / 4;
        Some([start, count, self.symbol("__start_orc_unwind")?])
    }

    fn caller_by_orc(&self, frame: Frame, [addresses, count, entries]: [u64; 3]) -> Option<Frame> {
        let ip =
            frame.ip.checked_sub(frame.has_called.into()).filter(|ip| self.image.contains(ip))?;
        let (mut low, mut high) = (0, count);
        while low < high {
            let (middle, at) = (low.midpoint(high), addresses + 4 * low.midpoint(high));
            let start = at.wrapping_add_signed(i32::from_le_bytes(self.bytes(at)?).into());
            (low, high) = if start <= ip { (middle + 1, high) } else { (low, middle) };
        }
        let [sp0, sp1, bp0, bp1, bases, kind] =
            self.bytes(entries.wrapping_add(low.checked_sub(1)?.wrapping_mul(ENTRY_SIZE)))?;
        let [sp_offset, bp_offset] =
            [[sp0, sp1], [bp0, bp1]].map(|it| i64::from(i16::from_le_bytes(it)));
        // Linux 6.4, which gave the tables a header, put two kinds before that of a call.
        let kind = if self.symbol("__start_orc_header").is_some() {
            (kind & 7).checked_sub(2)?
        } else {
            kind & 3
        };
        let sp = match bases & 0xF {
            SP => frame.sp.wrapping_add_signed(sp_offset),
            BP => frame.bp.wrapping_add_signed(sp_offset),
            AT_SP => self.word(frame.sp)?.wrapping_add_signed(sp_offset),
            AT_BP => self.word(frame.bp.wrapping_add_signed(sp_offset))?,
            _ => return None,
        };
        let bp = match (bases >> 4, kind) {
            (PREVIOUS_SP, _) => self.word(sp.wrapping_add_signed(bp_offset))?,
            (BP, _) => self.word(frame.bp.wrapping_add_signed(bp_offset))?,
            (_, 1) => self.word(sp.wrapping_add(SAVED_BP))?,
            _ => frame.bp,
        };
        if kind == 0 {
            return Some(Frame { ip: self.word(sp.wrapping_sub(8))?, sp, bp, has_called: true });
        }
        let saved = sp.wrapping_add(if kind == 1 { INTERRUPT_FRAME } else { 0 });
        Some(Frame {
            ip: self.word(saved)?,
            sp: self.word(saved.wrapping_add(SAVED_SP))?,
            bp,
            has_called: false,
        })
    }
}

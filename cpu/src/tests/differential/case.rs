//! A few instructions, the state in which they start, and the state in which they end.

use std::fmt::Write;

use iced_x86::{Decoder, DecoderOptions, Instruction, Register};
use x86::{PAGE_SIZE, Rflags};
use zerocopy::IntoBytes;

use crate::fpu::Fpu;

/// Two pages, so that code can cross from one to the other.
pub const CODE: u64 = 0x1000_0000;
pub const CODE_SIZE: usize = 2 * PAGE_SIZE as usize;
/// Three writable pages and a read-only one, with nothing on either side.
pub const DATA: u64 = 0x2000_0000;
pub const DATA_SIZE: usize = 4 * PAGE_SIZE as usize;
pub const WRITABLE_SIZE: usize = 3 * PAGE_SIZE as usize;

/// Fills the code pages, so that wherever a case goes, it ends.
pub const INT3: u8 = 0xCC;

#[derive(Clone)]
pub struct State {
    pub gpr: [u64; 16],
    pub rip: u64,
    pub rflags: Rflags,
    pub fs_base: u64,
    pub gs_base: u64,
    pub fpu: Fpu,
    pub data: Vec<u8>,
}

pub struct Case {
    pub bitness: u32,
    /// At the start's RIP.
    pub code: Vec<u8>,
    pub start: State,
}

/// The exceptions, as finely as Linux's signals tell them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Breakpoint,
    DivideError,
    FloatingPointError,
    InvalidOpcode,
    /// #GP, #BR or #OF.
    Protection,
    StackFault,
    Misaligned,
    PageFault {
        address: u64,
        present: bool,
    },
}

#[derive(Clone)]
pub struct Outcome {
    pub ending: Ending,
    pub state: State,
}

impl Case {
    pub fn code_pages(&self) -> Vec<u8> {
        let mut pages = vec![INT3; CODE_SIZE];
        pages[(self.start.rip - CODE) as usize..][..self.code.len()].copy_from_slice(&self.code);
        pages
    }

    pub fn instructions(&self) -> Vec<Instruction> {
        Decoder::with_ip(self.bitness, &self.code, self.start.rip, DecoderOptions::NONE)
            .into_iter()
            .collect()
    }

    /// The linear address of a memory operand, with the registers of the start.
    pub fn address_of(&self, instruction: &Instruction, operand: u32) -> u64 {
        let value = |register: Register, _, _| match register {
            Register::FS => Some(self.start.fs_base),
            Register::GS => Some(self.start.gs_base),
            _ if register.is_gpr() => Some(self.start.gpr[register.full_register().number()]),
            _ => Some(0),
        };
        instruction.virtual_address(operand, 0, value).unwrap()
    }

    pub fn describe(&self) -> String {
        let mut text = format!(
            "{:02x?} with {:x?}, flags {:x}\n",
            self.code,
            self.start.gpr,
            self.start.rflags.into_bits()
        );
        for instruction in self.instructions() {
            writeln!(text, "  {:x} {instruction}", instruction.ip()).unwrap();
        }
        text
    }
}

impl Outcome {
    /// One line for each way in which `self` differs from the `host`'s outcome.
    pub fn differences(&self, host: &Self) -> Vec<String> {
        let mut lines = Vec::new();
        macro_rules! compare {
            ($name:expr, $own:expr, $host:expr) => {
                if $own != $host {
                    lines.push(format!("{}: {:x?}, but the host has {:x?}", $name, &$own, &$host));
                }
            };
        }
        compare!("ending", self.ending, host.ending);
        let (own, host) = (&self.state, &host.state);
        for number in 0..16 {
            compare!(format!("gpr {number}"), own.gpr[number], host.gpr[number]);
            compare!(
                format!("ymm {number}"),
                own.fpu.ymm[number].as_bytes(),
                host.fpu.ymm[number].as_bytes()
            );
        }
        compare!("rip", own.rip, host.rip);
        let flags = |state: &State| state.rflags.with_resume(false).into_bits();
        compare!("rflags", flags(own), flags(host));
        compare!("bases", (own.fs_base, own.gs_base), (host.fs_base, host.gs_base));
        let words =
            |Fpu { fxsave, .. }: &Fpu| (fxsave.control, fxsave.status, fxsave.tags, fxsave.mxcsr);
        compare!("x87 words and mxcsr", words(&own.fpu), words(&host.fpu));
        compare!("x87 registers", own.fpu.fxsave.registers, host.fpu.fxsave.registers);
        if own.data != host.data {
            let offset =
                own.data.iter().zip(&host.data).position(|(own, host)| own != host).unwrap();
            let bytes = offset..DATA_SIZE.min(offset + 16);
            compare!(
                format!("data at {:x}", DATA + offset as u64),
                own.data[bytes.clone()],
                host.data[bytes.clone()]
            );
        }
        lines
    }
}

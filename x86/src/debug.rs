//! The debug registers (SDM vol. 3, "Debug Registers").

#![allow(missing_docs, reason = "the fields carry the SDM's names")]

use bitfield_struct::bitfield;

use crate::VcpuState;

/// DR6.
#[bitfield(u64)]
pub struct Dr6 {
    /// A bit for each breakpoint.
    #[bits(4)]
    pub hits: u8,
    #[bits(9)]
    __: u16,
    pub register_access: bool,
    pub single_step: bool,
    pub task_switch: bool,
    #[bits(48)]
    __: u64,
}

/// DR7.
#[bitfield(u64)]
pub struct Dr7 {
    /// Two bits for each breakpoint, of which either enables it.
    pub enables: u8,
    #[bits(5)]
    __: u8,
    pub general_detect: bool,
    #[bits(2)]
    __: u8,
    /// Four bits for each breakpoint: its condition, then its length.
    pub kinds: u16,
    __: u32,
}

/// What a breakpoint waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Execute,
    Write,
    Port,
    Access,
}

/// One of DR0 to DR3, with its part of DR7.
#[derive(Clone, Copy, Debug)]
pub struct Breakpoint {
    pub number: usize,
    pub condition: Condition,
    /// A multiple of the length.
    pub address: u64,
    pub len: u64,
}

impl Breakpoint {
    /// Whether it covers any of `len` bytes at `address`.
    pub fn overlaps(&self, address: u64, len: usize) -> bool {
        address.wrapping_sub(self.address) < self.len
            || self.address.wrapping_sub(address) < len as u64
    }
}

/// The breakpoints that are enabled.
pub fn breakpoints(state: &VcpuState) -> impl Iterator<Item = Breakpoint> + use<> {
    use Condition::*;
    let (dr7, addresses) = (Dr7::from(state.dr7), state.breakpoints);
    (0..addresses.len()).filter(move |n| dr7.enables() >> (2 * n) & 3 != 0).map(move |number| {
        let kind = usize::from(dr7.kinds() >> (4 * number));
        let condition = [Execute, Write, Port, Access][kind & 3];
        let len = if condition == Execute { 1 } else { [1, 2, 8, 4][kind >> 2 & 3] };
        Breakpoint { number, condition, address: addresses[number] & !(len - 1), len }
    })
}

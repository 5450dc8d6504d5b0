//! Writes packets to a flat buffer. Every store has eight bytes, and the cursor moves by the true length.

use x86::CodeSize;

use super::opcode;

/// Branch results that wait for a packet: a 1, then a bit each, oldest first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tnt(u64);

impl Tnt {
    pub const EMPTY: Self = Self(1);
    /// As many results as eight short packets, and so one store, hold.
    pub const CAPACITY: u32 = 48;
    /// As many results as a long packet holds.
    pub const LONG_CAPACITY: u32 = 47;
    /// Where eight short packets have their results.
    pub const SPREAD: u64 = 0x7E7E_7E7E_7E7E_7E7E;

    #[inline(always)]
    pub fn new(bits: u64, count: u32) -> Self {
        Self(1 << count | bits)
    }

    /// The results, without the 1.
    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0 ^ 1 << self.len()
    }

    #[inline(always)]
    pub fn push(&mut self, results: Results) {
        self.0 = self.0.wrapping_mul(results.scale.into()) | u64::from(results.bits);
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        (self.0 | 1).ilog2()
    }

    /// Whether the results, or the 1 before them, have a bit of `mask`.
    #[inline(always)]
    pub fn reaches(self, mask: i64) -> bool {
        self.0 & mask as u64 != 0
    }
}

/// At most eight results, to be appended. Multiplying takes fewer micro-operations than shifting by CL.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(crate) struct Results {
    scale: u16,
    bits: u8,
}

impl Results {
    pub const fn new(count: u8, bits: u8) -> Self {
        Self { scale: 1 << count, bits }
    }
}

/// How some number of results is cut into short TNT packets. Only the first may be partial.
#[derive(Clone, Copy)]
struct TntLayout {
    /// The stop bits, with the newest packet in the lowest byte.
    stop_bits: u64,
    packets: u8,
}

static TNT_LAYOUTS: [TntLayout; 64] = {
    let mut layouts = [TntLayout { stop_bits: 0, packets: 0 }; 64];
    let mut count = 1;
    while count <= Tnt::CAPACITY {
        let full_bytes = ((1u128 << (count / 6 * 8)) - 1) as u64;
        let partial = if count % 6 == 0 { 0 } else { 2 << (count / 6 * 8 + count % 6) };
        layouts[count as usize] = TntLayout {
            stop_bits: 0x8080_8080_8080_8080 & full_bytes | partial,
            packets: count.div_ceil(6) as u8,
        };
        count += 1;
    }
    layouts
};

/// Appends packets to a buffer, which must reach [`Writer::SLACK`] bytes beyond the last of them.
#[derive(Debug)]
pub(crate) struct Writer<'a> {
    buffer: &'a mut [u8],
    len: usize,
    last_ip: u64,
}

impl<'a> Writer<'a> {
    pub const SLACK: usize = size_of::<u64>();

    /// A last IP that shares its upper half with no canonical address. After a PSB decoders
    /// disagree on the last IP, so the first address must not depend on it.
    pub const NO_LAST_IP: u64 = 1 << 63;

    pub fn new(buffer: &'a mut [u8], last_ip: u64) -> Self {
        Self { buffer, len: 0, last_ip }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn last_ip(&self) -> u64 {
        self.last_ip
    }

    /// Runs `write` on the next `N` bytes. The compiler can then keep the cursor in registers, and knows the bound.
    #[inline(always)]
    pub fn in_window<const N: usize>(&mut self, write: impl FnOnce(&mut Writer<'_>)) {
        let mut window = Writer::new(&mut self.buffer[self.len..][..N], self.last_ip);
        write(&mut window);
        (self.len, self.last_ip) = (self.len + window.len, window.last_ip);
    }

    #[inline(always)]
    fn put(&mut self, bytes: u64, len: usize) {
        assert!(self.len <= self.buffer.len() - Self::SLACK);
        self.buffer[self.len..][..Self::SLACK].copy_from_slice(&bytes.to_le_bytes());
        self.len = self.len.wrapping_add(len);
    }

    fn extended(&mut self, opcode: u8, payload: u64, payload_len: usize) {
        self.put(
            payload << 16 | u64::from(opcode) << 8 | u64::from(opcode::EXTENDED),
            2 + payload_len,
        );
    }

    /// Empties `tnt` into short packets, which are denser than long ones.
    #[inline(always)]
    pub fn tnt(&mut self, tnt: &mut Tnt) {
        let bits = std::mem::replace(tnt, Tnt::EMPTY).0;
        // Code that is dense in TIPs has one packet here, or none.
        if bits < 1 << 7 {
            return self.put(bits << 1, usize::from(bits != Tnt::EMPTY.0));
        }
        let count = Tnt(bits).len();
        // Spread the groups of six bits over bytes.
        let bits = bits & 0xFF_FFFF | (bits & 0xFFFF_FF00_0000) << 8;
        let bits = bits & 0x0000_0FFF_0000_0FFF | (bits & 0x00FF_F000_00FF_F000) << 4;
        let bits = (bits & 0x003F_003F_003F_003F) << 1 | (bits & 0x0FC0_0FC0_0FC0_0FC0) << 3;
        self.spread_tnt(bits, count);
    }

    /// Writes `count` results, which lie in the low bits of [`Tnt::SPREAD`], as short packets.
    #[inline(always)]
    pub fn spread_tnt(&mut self, results: u64, count: u32) {
        let layout = TNT_LAYOUTS[count as usize % TNT_LAYOUTS.len()];
        let newest_first = results | layout.stop_bits;
        let oldest_first = newest_first.swap_bytes().rotate_left(u32::from(layout.packets) * 8);
        self.put(oldest_first, layout.packets.into());
    }

    /// Empties `tnt`, which has 1 to 47 results, into a long packet.
    pub fn long_tnt(&mut self, tnt: &mut Tnt) {
        self.extended(opcode::LONG_TNT, std::mem::replace(tnt, Tnt::EMPTY).0, 6);
    }

    /// Forms 1 and 2 replace 16 and 32 bits of the last IP; form 3 is 48 bits, sign-extended.
    #[inline(always)]
    fn ip(&mut self, opcode: u8, ip: u64) {
        let changed = ip ^ std::mem::replace(&mut self.last_ip, ip);
        let form = 1 + u64::from(changed >> 16 != 0) + u64::from(changed >> 32 != 0);
        self.put(ip << 8 | form << 5 | u64::from(opcode), 1 + 2 * form as usize);
    }

    #[inline(always)]
    pub fn tip(&mut self, ip: u64) {
        self.ip(opcode::TIP, ip);
    }

    pub fn tip_pge(&mut self, ip: u64) {
        self.ip(opcode::TIP_PGE, ip);
    }

    pub fn tip_pgd(&mut self, ip: Option<u64>) {
        match ip {
            Some(ip) => self.ip(opcode::TIP_PGD, ip),
            None => self.put(opcode::TIP_PGD.into(), 1),
        }
    }

    pub fn trace_stop(&mut self) {
        self.extended(opcode::TRACE_STOP, 0, 0);
    }

    pub fn ptw(&mut self, value: u64, wide: bool, ip: Option<u64>) {
        let (opcode, len) = if wide { (opcode::PTW_8, 8) } else { (opcode::PTW_4, 4) };
        self.extended(opcode | ip.map_or(0, |_| opcode::FUP_FOLLOWS), 0, 0);
        self.put(value, len);
        ip.into_iter().for_each(|ip| self.fup(ip));
    }

    /// Five bits go into the first byte and seven into each further one, beside a bit for "more".
    pub fn cyc(&mut self, cycles: u64) {
        let mut rest = cycles >> 5;
        self.put((cycles & 0x1F) << 3 | u64::from(rest != 0) << 2 | u64::from(opcode::CYC), 1);
        while rest != 0 {
            self.put((rest & 0x7F) << 1 | u64::from(rest >> 7 != 0), 1);
            rest >>= 7;
        }
    }

    pub fn fup(&mut self, ip: u64) {
        self.ip(opcode::FUP, ip);
    }

    pub fn psb(&mut self) {
        self.put(opcode::PSB_HALF, 8);
        self.put(opcode::PSB_HALF, 8);
        self.last_ip = Self::NO_LAST_IP;
    }

    pub fn overflow(&mut self) {
        self.extended(opcode::OVF, 0, 0);
        self.last_ip = Self::NO_LAST_IP;
    }

    pub fn psb_end(&mut self) {
        self.extended(opcode::PSB_END, 0, 0);
    }

    pub fn mode_exec(&mut self, size: CodeSize) {
        let mode = match size {
            CodeSize::Bits16 => 0,
            CodeSize::Bits64 => 1,
            CodeSize::Bits32 => 2,
        };
        self.put(mode << 8 | u64::from(opcode::MODE), 2);
    }

    pub fn pip(&mut self, cr3: u64, non_root: bool) {
        self.extended(opcode::PIP, cr3 >> 5 << 1 | u64::from(non_root), 6);
    }

    pub fn vmcs(&mut self, address: u64) {
        self.extended(opcode::VMCS, address >> 12, 5);
    }

    pub fn tsc(&mut self, tsc: u64) {
        self.put(tsc << 8 | u64::from(opcode::TSC), 8);
    }

    pub fn tma(&mut self, crystal: u16, fast_counter: u16) {
        self.extended(opcode::TMA, u64::from(fast_counter) << 24 | u64::from(crystal), 5);
    }

    #[inline]
    pub fn mtc(&mut self, count: u8) {
        self.put(u64::from(count) << 8 | u64::from(opcode::MTC), 2);
    }

    pub fn cbr(&mut self, ratio: u8) {
        self.extended(opcode::CBR, ratio.into(), 2);
    }
}

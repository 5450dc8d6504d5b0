//! Reads packets: those of the encoder, and all that processors write.

use x86::CodeSize;

use super::{MAX_LEN, PAD, PSB, Packet, opcode};

/// The byte between a TMA's two fields, and the bits above the second.
const TMA_RESERVED: u64 = 0xFE_00FF_0000;

/// Why there is no next packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadError {
    /// The bytes end here, or inside the packet that begins here.
    End,
    /// No packet begins with these bytes.
    Malformed,
}

/// The packets in some bytes. As an iterator it ends at the first that is [`ReadError`].
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    pub(super) rest: &'a [u8],
    pub(super) last_ip: u64,
    /// The length of a BIP while a block is open, and else 0. Its header is otherwise a TNT's.
    pub(super) item_len: u8,
}

impl<'a> Reader<'a> {
    /// Starts at the first of `bytes`. Addresses are right from the first PSB on.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, last_ip: 0, item_len: 0 }
    }

    /// Goes on with `bytes`, which take the place of [`rest`](Self::rest).
    pub fn continued<'b>(&self, bytes: &'b [u8]) -> Reader<'b> {
        Reader { rest: bytes, last_ip: self.last_ip, item_len: self.item_len }
    }

    /// The bytes not yet read.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Skips to the next PSB, which may be right here. If there is none, says so, and leaves only
    /// the bytes in which one could yet begin.
    pub fn sync(&mut self) -> bool {
        let found = find_psb(self.rest);
        self.rest = &self.rest[found.unwrap_or(self.rest.len().saturating_sub(PSB.len() + 1))..];
        found.is_some()
    }

    /// Reads the next packet. An error leaves the reader where it is.
    #[inline(always)]
    pub fn read(&mut self) -> Result<Packet, ReadError> {
        let window = match self.rest.first_chunk() {
            Some(window) => u128::from_le_bytes(*window),
            None => padded(self.rest),
        };
        let (packet, len) = self.parse(window, self.rest.len())?;
        self.rest = self.rest.get(len..).ok_or(ReadError::End)?;
        match packet {
            Packet::Psb | Packet::Overflow => self.last_ip = 0,
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(Some(ip)) | Packet::Fup(ip) => {
                self.last_ip = ip;
            }
            _ => {}
        }
        if self.item_len != 0 || matches!(packet, Packet::Other { .. }) {
            self.follow_block(packet, window);
        }
        Ok(packet)
    }

    /// The packet at the start of `window` and its length, which may exceed the bytes `present`.
    #[inline(always)]
    fn parse(&self, window: u128, present: usize) -> Result<(Packet, usize), ReadError> {
        let (header, payload) = (window as u8, (window >> 8) as u64);
        Ok(match header {
            PAD => (Packet::Pad, 1),
            opcode::EXTENDED => return extended(window, present),
            _ if header & 1 == 0 => match self.item_len {
                len @ 1.. if header & 7 == opcode::BIP => other("bip", len.into()),
                _ => (Packet::Tnt(header >> 1), 1),
            },
            _ if header & 3 == opcode::CYC => return cyc(window),
            opcode::TSC => (Packet::Tsc(low_bytes(payload, 7)), 8),
            opcode::MTC => (Packet::Mtc(payload as u8), 2),
            opcode::MODE => (mode(payload as u8)?, 2),
            opcode::TRIG => {
                let (fup, has_count) = (payload & 0x80 != 0, payload & 0x40 != 0);
                (Packet::Other { name: "trig", fup }, if has_count { 5 } else { 3 })
            }
            _ => return self.with_address(header, payload),
        })
    }

    #[inline(always)]
    fn with_address(&self, header: u8, payload: u64) -> Result<(Packet, usize), ReadError> {
        let replacing = |len: u32| self.last_ip >> (8 * len) << (8 * len) | low_bytes(payload, len);
        let (ip, len) = match header >> 5 {
            0 => (None, 1),
            1 => (Some(replacing(2)), 3),
            2 => (Some(replacing(4)), 5),
            3 => (Some(x86::canonical(payload)), 7),
            4 => (Some(replacing(6)), 7),
            6 => (Some(payload), 9),
            _ => return Err(ReadError::Malformed),
        };
        let packet = match (header & 0x1F, ip) {
            (opcode::TIP, Some(ip)) => Packet::Tip(ip),
            (opcode::TIP_PGE, Some(ip)) => Packet::TipPge(ip),
            (opcode::TIP, None) => Packet::TipWithoutIp { enables: false },
            (opcode::TIP_PGE, None) => Packet::TipWithoutIp { enables: true },
            (opcode::TIP_PGD, ip) => Packet::TipPgd(ip),
            (opcode::FUP, ip) => ip.map_or(Packet::FupWithoutIp, Packet::Fup),
            _ => return Err(ReadError::Malformed),
        };
        Ok((packet, len))
    }

    /// Only padding, time and power may come between the items of a block.
    #[cold]
    fn follow_block(&mut self, packet: Packet, window: u128) {
        match packet.name() {
            "bbp" => self.item_len = if (window >> 16) as u8 & 0x80 != 0 { 5 } else { 9 },
            "bip" | "pad" | "tsc" | "tma" | "mtc" | "cyc" | "cbr" | "fup" | "mnt" | "exstop"
            | "pwre" | "pwrx" => {}
            _ => self.item_len = 0,
        }
    }
}

impl Iterator for Reader<'_> {
    type Item = Packet;

    #[inline(always)]
    fn next(&mut self) -> Option<Packet> {
        self.read().ok()
    }
}

#[cold]
fn padded(bytes: &[u8]) -> u128 {
    let mut window = [0; MAX_LEN];
    window[..bytes.len()].copy_from_slice(bytes);
    u128::from_le_bytes(window)
}

#[inline(always)]
fn low_bytes(value: u64, count: u32) -> u64 {
    value & ((1 << (8 * count)) - 1)
}

fn other(name: &'static str, len: usize) -> (Packet, usize) {
    (Packet::Other { name, fup: false }, len)
}

fn extended(window: u128, present: usize) -> Result<(Packet, usize), ReadError> {
    let (second, payload) = ((window >> 8) as u8, (window >> 16) as u64);
    let fup = second & opcode::FUP_FOLLOWS != 0;
    let cut_or_malformed =
        |len| Err(if present < len { ReadError::End } else { ReadError::Malformed });
    Ok(match second {
        opcode::PSB if window.to_le_bytes() == PSB => (Packet::Psb, PSB.len()),
        opcode::PSB => return cut_or_malformed(PSB.len()),
        opcode::PSB_END => (Packet::PsbEnd, 2),
        opcode::OVF => (Packet::Overflow, 2),
        opcode::TRACE_STOP => (Packet::TraceStop, 2),
        opcode::CBR => (Packet::Cbr(payload as u8), 4),
        opcode::PIP => {
            (Packet::Pip { cr3: low_bytes(payload, 6) >> 1 << 5, non_root: payload & 1 != 0 }, 8)
        }
        opcode::VMCS => (Packet::Vmcs(low_bytes(payload, 5) << 12), 7),
        opcode::TMA if payload & TMA_RESERVED != 0 => return Err(ReadError::Malformed),
        opcode::TMA => {
            let fast_counter = (payload >> 24) as u16 & 0x1FF;
            (Packet::Tma { crystal: payload as u16, fast_counter }, 7)
        }
        opcode::LONG_TNT => match low_bytes(payload, 6) {
            0 => return cut_or_malformed(8),
            bits => (Packet::LongTnt(bits), 8),
        },
        opcode::CFE => (Packet::Other { name: "cfe", fup: payload & 0x80 != 0 }, 4),
        opcode::EVD => other("evd", 11),
        opcode::MNT if payload as u8 != opcode::MNT_THIRD => return cut_or_malformed(3),
        opcode::MNT => other("mnt", 11),
        opcode::MWAIT => other("mwait", 10),
        opcode::PWRE => other("pwre", 4),
        opcode::PWRX => other("pwrx", 7),
        opcode::BBP => other("bbp", 3),
        _ => match second & !opcode::FUP_FOLLOWS {
            opcode::PTW_4 => {
                (Packet::PtWrite { value: low_bytes(payload, 4), wide: false, fup }, 6)
            }
            opcode::PTW_8 => (Packet::PtWrite { value: payload, wide: true, fup }, 10),
            opcode::EXSTOP => (Packet::Other { name: "exstop", fup }, 2),
            opcode::BEP => (Packet::Other { name: "bep", fup }, 2),
            _ => return cut_or_malformed(2),
        },
    })
}

fn mode(payload: u8) -> Result<Packet, ReadError> {
    Ok(match (payload >> 5, payload & 3) {
        (0, 0) => Packet::ModeExec(CodeSize::Bits16),
        (0, 1) => Packet::ModeExec(CodeSize::Bits64),
        (0, 2) => Packet::ModeExec(CodeSize::Bits32),
        (1, bits) => Packet::ModeTsx { inside: bits & 1 != 0, aborted: bits & 2 != 0 },
        _ => return Err(ReadError::Malformed),
    })
}

#[inline]
fn cyc(window: u128) -> Result<(Packet, usize), ReadError> {
    let bytes = window.to_le_bytes();
    let (mut cycles, mut more, mut len) = (u64::from(bytes[0] >> 3), bytes[0] & 4 != 0, 1);
    while more {
        let bits = u64::from(bytes[len] >> 1).checked_shl(7 * len as u32 - 2);
        cycles |= bits.ok_or(ReadError::Malformed)?;
        more = bytes[len] & 1 != 0;
        len += 1;
    }
    Ok((Packet::Cyc(cycles), len))
}

/// Where the first PSB in `bytes` begins. The packet before one may end in its two bytes, so of a
/// longer run of them it is the last sixteen.
pub fn find_psb(bytes: &[u8]) -> Option<usize> {
    let first = memchr::memmem::find(bytes, &PSB)?;
    let excess = bytes[first + PSB.len()..].chunks_exact(2).take_while(|pair| *pair == &PSB[..2]);
    Some(first + 2 * excess.count())
}

/// How many of `bytes`, the beginning of some output of the encoder, decode without the rest:
/// they end neither inside a packet, nor inside a PSB+, nor on a packet that binds to the next.
pub fn decodable_prefix(bytes: &[u8]) -> usize {
    let mut reader = Reader::new(bytes);
    let (mut whole, mut in_psb_plus, mut after_ptwrite) = (0, false, false);
    while let Some(packet) = reader.next() {
        in_psb_plus = packet == Packet::Psb || in_psb_plus && packet != Packet::PsbEnd;
        let binds = match packet {
            Packet::Fup(_) => !after_ptwrite,
            _ => matches!(packet, Packet::ModeExec(_) | Packet::PtWrite { fup: true, .. }),
        };
        after_ptwrite = matches!(packet, Packet::PtWrite { fup: true, .. });
        if !in_psb_plus && !binds {
            whole = bytes.len() - reader.rest.len();
        }
    }
    whole
}

//! Reads packets back.

use x86::CodeSize;

use super::{PAD, Packet, opcode};

/// The packets in some bytes, up to the first that is cut short or is not a [`Packet`].
#[derive(Clone, Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
    last_ip: u64,
}

impl<'a> Reader<'a> {
    /// Starts at the first of `bytes`. Addresses are right from the first PSB on.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, last_ip: 0 }
    }

    /// The bytes not yet read.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// The little-endian number in `len` bytes at `offset`.
    fn field(&self, offset: usize, len: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        bytes[..len].copy_from_slice(self.rest.get(offset..offset + len)?);
        Some(u64::from_le_bytes(bytes))
    }

    fn peek(&self) -> Option<(Packet, usize)> {
        Some(match *self.rest.first()? {
            PAD => (Packet::Pad, 1),
            opcode::EXTENDED => self.peek_extended()?,
            tnt if tnt & 1 == 0 => (Packet::Tnt(tnt >> 1), 1),
            opcode::TIP_PGD => (Packet::TipPgd, 1),
            opcode::TSC => (Packet::Tsc(self.field(1, 7)?), 8),
            opcode::MTC => (Packet::Mtc(*self.rest.get(1)?), 2),
            opcode::MODE => {
                let sizes = [CodeSize::Bits16, CodeSize::Bits64, CodeSize::Bits32];
                (Packet::ModeExec(*sizes.get(usize::from(*self.rest.get(1)?))?), 2)
            }
            header => self.peek_address(header)?,
        })
    }

    fn peek_extended(&self) -> Option<(Packet, usize)> {
        Some(match *self.rest.get(1)? {
            opcode::PSB if [self.field(0, 8)?, self.field(8, 8)?] == [opcode::PSB_HALF; 2] => {
                (Packet::Psb, 16)
            }
            opcode::PSB_END => (Packet::PsbEnd, 2),
            opcode::CBR => (Packet::Cbr(self.field(2, 2)? as u8), 4),
            opcode::PIP => (Packet::Pip(self.field(2, 6)? >> 1 << 5), 8),
            opcode::TMA => {
                let (crystal, fast_counter) = (self.field(2, 2)? as u16, self.field(5, 2)? as u16);
                (Packet::Tma { crystal, fast_counter }, 7)
            }
            _ => return None,
        })
    }

    fn peek_address(&self, header: u8) -> Option<(Packet, usize)> {
        let (ip, len) = match header >> 5 {
            1 => (self.last_ip >> 16 << 16 | self.field(1, 2)?, 3),
            2 => (self.last_ip >> 32 << 32 | self.field(1, 4)?, 5),
            3 => (x86::canonical(self.field(1, 6)?), 7),
            _ => return None,
        };
        match header & 0x1F {
            opcode::TIP => Some((Packet::Tip(ip), len)),
            opcode::TIP_PGE => Some((Packet::TipPge(ip), len)),
            opcode::FUP => Some((Packet::Fup(ip), len)),
            _ => None,
        }
    }
}

impl Iterator for Reader<'_> {
    type Item = Packet;

    fn next(&mut self) -> Option<Packet> {
        let (packet, len) = self.peek()?;
        self.rest = &self.rest[len..];
        match packet {
            Packet::Psb => self.last_ip = 0,
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::Fup(ip) => self.last_ip = ip,
            _ => {}
        }
        Some(packet)
    }
}

/// How many of `bytes`, the beginning of some output of the encoder, make sense without the rest:
/// they end neither inside a packet, nor inside a PSB+, nor on a packet that announces another.
pub fn whole_prefix(bytes: &[u8]) -> usize {
    let mut reader = Reader::new(bytes);
    let (mut whole, mut in_status) = (0, false);
    while let Some(packet) = reader.next() {
        in_status = packet == Packet::Psb || in_status && packet != Packet::PsbEnd;
        if !in_status && !matches!(packet, Packet::Fup(_) | Packet::ModeExec(_)) {
            whole = bytes.len() - reader.rest.len();
        }
    }
    whole
}

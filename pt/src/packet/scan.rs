//! Fast paths for TNT and TIP packets. They use a table, since a branch on the kind would often be mispredicted.

use flow::{Branch, Kind, Outcomes};

use super::{PAD, Reader, opcode};

/// A header, and the eight bytes that can follow it.
const WINDOW: usize = 9;

/// What a header means to a scan.
#[derive(Clone, Copy)]
struct Step {
    /// The bits of the last IP that the packet replaces.
    mask: u64,
    /// The upper half of its flow record.
    tag: u16,
    /// 0 for a packet at which every scan stops.
    len: u8,
    /// How many of the address's upper bits are copies of the one below them.
    extension: u8,
    /// How many records it makes, or [`Step::NO_BRANCH`].
    records: u8,
}

impl Step {
    const NO_BRANCH: u8 = u8::MAX;

    const fn of(header: u8) -> Self {
        let other = Self { mask: 0, tag: 0, len: 0, extension: 0, records: Self::NO_BRANCH };
        let (len, extension) = match header >> 5 {
            0 => (0, 0),
            1 => (2, 0),
            2 => (4, 0),
            3 => (6, 16),
            4 => (6, 0),
            6 => (8, 0),
            _ => (u8::MAX, 0),
        };
        match (header, header & 0x1F) {
            (PAD, _) => Self { len: 1, records: 0, ..other },
            (opcode::EXTENDED, _) => other,
            _ if header & 1 == 0 => {
                let tag = Branch::tag(Outcomes::from_tnt(header >> 1), Kind::Conditional, 0);
                Self { tag, len: 1, records: 1, ..other }
            }
            (_, kind @ (opcode::TIP | opcode::TIP_PGE | opcode::TIP_PGD | opcode::FUP))
                if len <= 8 =>
            {
                Self {
                    mask: ((1u128 << (8 * len)) - 1) as u64,
                    tag: Branch::tag(Outcomes::NONE, Kind::Jump, 0),
                    len: 1 + len,
                    extension,
                    records: if kind == opcode::TIP && len > 0 { 1 } else { Self::NO_BRANCH },
                }
            }
            _ => other,
        }
    }

    #[inline(always)]
    fn next_ip(&self, last_ip: u64, window: &[u8; WINDOW]) -> u64 {
        let [_, payload @ ..] = *window;
        let ip = last_ip & !self.mask | u64::from_le_bytes(payload) & self.mask;
        ((ip << self.extension) as i64 >> self.extension) as u64
    }
}

static STEPS: [Step; 256] = {
    let mut steps = [Step::of(0); 256];
    let mut header = 0;
    while header < steps.len() {
        steps[header] = Step::of(header as u8);
        header += 1;
    }
    steps
};

/// How many of the first seven bytes of `word` are a PAD or a short TNT.
#[inline(always)]
fn single_bytes(word: u64) -> usize {
    const ONES: u64 = u64::MAX / 0xFF;
    let zero_if_extended = word ^ (ONES * u64::from(opcode::EXTENDED));
    let extended = zero_if_extended.wrapping_sub(ONES) & !zero_if_extended & (ONES << 7);
    (extended | word & ONES | 1 << 63).trailing_zeros() as usize / 8
}

impl Reader<'_> {
    /// Skips padding, short TNTs and the packets with an address. It may stop short of the last.
    #[inline(never)]
    pub(crate) fn skip_branches(&mut self) {
        let (bytes, mut last_ip, mut at) = (self.rest, self.last_ip, 0);
        while self.item_len == 0
            && let Some(ahead) = bytes.get(at..).and_then(<[u8]>::first_chunk::<{ 7 + WINDOW }>)
        {
            let skipped = single_bytes(u128::from_le_bytes(*ahead) as u64);
            let window = ahead[skipped..].first_chunk().expect("at most seven are skipped");
            let step = &STEPS[usize::from(window[0])];
            at += skipped + usize::from(step.len);
            if step.len == 0 {
                break;
            }
            last_ip = step.next_ip(last_ip, window);
        }
        (self.rest, self.last_ip) = (&bytes[at..], last_ip);
    }

    /// Turns short TNTs, and TIPs that stay in the same half of the address space as `ip`, into
    /// `records`. Returns how many it made. It may stop short of the last.
    #[inline(never)]
    pub(crate) fn read_branches(&mut self, ip: u64, records: &mut [Branch]) -> usize {
        let (bytes, mut last_ip, mut at, mut made) = (self.rest, self.last_ip, 0, 0);
        while self.item_len == 0
            && let Some(window) = bytes.get(at..).and_then(<[u8]>::first_chunk)
            && let Some(record) = records.get_mut(made)
        {
            let step = &STEPS[usize::from(window[0])];
            let next_ip = step.next_ip(last_ip, window);
            if step.records == Step::NO_BRANCH || ((next_ip ^ ip) as i64) < 0 {
                break;
            }
            *record = Branch::tagged(step.tag, next_ip);
            (last_ip, at, made) =
                (next_ip, at + usize::from(step.len), made + usize::from(step.records));
        }
        (self.rest, self.last_ip) = (&bytes[at..], last_ip);
        made
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::packet::Packet;

    #[test]
    fn scans_agree_with_reading_packet_by_packet() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let common = [0, 2, 3, 6, 0x2D, 0x4D, 0x6D, 0x8D, 0xCD, 0x01, 0x3D];
            let mut byte =
                || if rng.bool() { rng.u8(..) } else { common[rng.usize(..common.len())] };
            let bytes: [u8; 40] = std::array::from_fn(|_| byte());
            let (mut skipper, mut gatherer) = (Reader::new(&bytes), Reader::new(&bytes));
            let mut records = [Branch::default(); 40];
            skipper.skip_branches();
            let made = gatherer.read_branches(0, &mut records);

            let mut reader = Reader::new(&bytes);
            let mut expected = Vec::new();
            while reader.rest.len() > gatherer.rest.len() {
                expected.extend(
                    match reader.read().unwrap() {
                        Packet::Pad => None,
                        Packet::Tnt(bits) => Some((Outcomes::from_tnt(bits), Kind::Conditional)),
                        Packet::Tip(_) => Some((Outcomes::NONE, Kind::Jump)),
                        other => panic!("{other:?}"),
                    }
                    .map(|(outcomes, kind)| Branch::new(outcomes, kind, reader.last_ip)),
                );
            }
            assert_eq!((reader.rest, &records[..made]), (gatherer.rest, &expected[..]));

            let mut reader = Reader::new(&bytes);
            while reader.rest.len() > skipper.rest.len() {
                reader.read().unwrap();
            }
            assert_eq!((reader.rest, reader.last_ip), (skipper.rest, skipper.last_ip));
        }
    }
}

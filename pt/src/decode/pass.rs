//! One pass over some packets: it pairs them up into events, and finds the way again after a fault.

use x86::CodeSize;

use super::walk::Walk;
use super::{Code, Fault, Happening, Visitor};
use crate::packet::{PSB, Packet, Rates, Reader, Stopwatch, Unreadable};

pub(super) struct Pass<'a, C, V> {
    walk: Walk<'a, C, V>,
    reader: Reader<'a>,
    len: usize,
    rates: Rates,
    stopwatch: Stopwatch,
    reference: u64,
    /// The last MODE.Exec, which holds from the next address on.
    next_size: CodeSize,
    /// A FUP that waits for the rest of its event.
    fup: Option<u64>,
    /// The next FUP only says where something happened.
    claims_fup: bool,
    is_lost: bool,
    /// The way has been lost since the last PSB, and with it the calls that returns may refer to.
    is_shaken: bool,
}

impl<'a, C: Code, V: Visitor> Pass<'a, C, V> {
    pub fn new(walk: Walk<'a, C, V>, bytes: &'a [u8], rates: Rates, reference: u64) -> Self {
        Self {
            walk,
            reader: Reader::new(bytes),
            len: bytes.len(),
            rates,
            stopwatch: Stopwatch::default(),
            reference,
            next_size: CodeSize::Bits64,
            fup: None,
            claims_fup: false,
            is_lost: false,
            is_shaken: false,
        }
    }

    pub fn run(mut self, limit: usize) {
        while self.reader.sync() && self.offset() < limit {
            if self.follow(limit) != Err(Unreadable::Malformed) {
                break;
            }
            self.lose(Fault::BadPacket);
            self.reader = Reader::new(&self.reader.rest()[1..]);
        }
        self.find();
    }

    fn offset(&self) -> usize {
        self.len - self.reader.rest().len()
    }

    fn follow(&mut self, limit: usize) -> Result<(), Unreadable> {
        loop {
            let packet = self.reader.read()?;
            if packet == Packet::Psb && self.offset() - PSB.len() >= limit {
                return self.status(false);
            }
            self.walk.visitor.packet(&packet);
            let outcome = match packet {
                Packet::Tnt(bits) => self.outcomes(bits.into()),
                Packet::LongTnt(bits) => self.outcomes(bits),
                Packet::Psb => {
                    self.status(true)?;
                    Ok(())
                }
                packet => self.event(packet),
            };
            if let Err(fault) = outcome {
                self.lose(fault);
            }
        }
    }

    /// `bits` are a 1, then a bit for each branch.
    #[inline(always)]
    fn outcomes(&mut self, bits: u64) -> Result<(), Fault> {
        let mut left = if self.walk.ip.is_some() { bits.ilog2() } else { 0 };
        while left > 0 {
            left = self.walk.take_bits(bits, left)?;
            if left > 0 {
                self.deferred_tip()?;
            }
        }
        Ok(())
    }

    /// A processor may hold a TIP back until the TNT packet with the later branches is full.
    #[cold]
    fn deferred_tip(&mut self) -> Result<(), Fault> {
        loop {
            let packet = self.reader.clone().read().map_err(|_| Fault::Mismatch)?;
            if !matches!(packet, Packet::Tip(_) | Packet::Pad | Packet::Mtc(_) | Packet::Cyc(_)) {
                return Err(Fault::Mismatch);
            }
            self.reader.next();
            self.walk.visitor.packet(&packet);
            self.event(packet)?;
            if let Packet::Tip(_) = packet {
                return Ok(());
            }
        }
    }

    #[inline]
    fn event(&mut self, packet: Packet) -> Result<(), Fault> {
        match packet {
            Packet::Tip(ip) if self.walk.ip.is_none() => self.resume(ip),
            Packet::Tip(ip) => {
                let is_far = self.leave(None).inspect_err(|&fault| self.lose(fault));
                self.walk.ip = Some(ip);
                match is_far {
                    Ok(false) => {}
                    Ok(true) => self.change_context(),
                    Err(_) => self.resume(ip),
                }
            }
            Packet::TipPge(ip) => self.resume(ip),
            Packet::TipPgd(target) if self.walk.ip.is_some() => {
                self.leave(Some(target))?;
                self.walk.ip = None;
            }
            Packet::Fup(ip) if std::mem::take(&mut self.claims_fup) => self.walk.reach(ip)?,
            // Outside a PSB+ this follows an OVF, or the way is lost.
            Packet::Fup(ip) if self.walk.ip.is_none() => self.resume(ip),
            Packet::Fup(ip) => self.fup = Some(ip),
            Packet::ModeExec(size) => self.next_size = size,
            Packet::ModeTsx { aborted, .. } => self.claims_fup = !aborted,
            Packet::PtWrite { fup, .. } | Packet::Aside { fup, .. } => self.claims_fup |= fup,
            Packet::Overflow => {
                (self.walk.ip, self.fup, self.claims_fup) = (None, None, false);
                self.walk.forget_calls();
            }
            Packet::Tsc(_) | Packet::Tma { .. } | Packet::Mtc(_) => self.time(packet),
            _ => {}
        }
        Ok(())
    }

    /// Goes to the branch or event of a TIP, or of a TIP.PGD that `disables` with or without an
    /// address. Says whether that is a far one.
    #[inline]
    fn leave(&mut self, disables: Option<Option<u64>>) -> Result<bool, Fault> {
        let Some(from) = self.fup.take() else { return self.walk.take_tip(disables) };
        self.walk.reach(from)?;
        self.walk.visitor.happening(Happening::Interrupt);
        Ok(true)
    }

    fn time(&mut self, packet: Packet) {
        match packet {
            Packet::Tsc(tsc) => self.stopwatch.tsc(tsc),
            Packet::Tma { crystal, fast_counter } => {
                return self.stopwatch.tma(crystal, fast_counter);
            }
            Packet::Mtc(count) => self.stopwatch.mtc(count, &self.rates),
            _ => return,
        }
        if let Some(tsc) = self.stopwatch.read(0, self.reference) {
            self.walk.visitor.happening(Happening::Time(tsc));
        }
    }

    /// Reads a PSB+. One that is not this part's `own` only says where the part ends.
    fn status(&mut self, own: bool) -> Result<(), Unreadable> {
        let (mut ip, mut timing) = (None, [Packet::Pad; 2]);
        loop {
            let packet = self.reader.read()?;
            if own {
                self.walk.visitor.packet(&packet);
            }
            match packet {
                Packet::PsbEnd | Packet::Overflow => break,
                Packet::Fup(at) => ip = Some(at),
                Packet::ModeExec(size) => self.next_size = size,
                Packet::Tsc(_) => timing[0] = packet,
                Packet::Tma { .. } => timing[1] = packet,
                _ => {}
            }
        }
        // The code up to here belongs to the time before.
        if let Err(fault) = ip.map_or(Ok(()), |ip| self.walk.reach(ip)) {
            self.lose(fault);
        }
        if own {
            timing.into_iter().for_each(|packet| self.time(packet));
            self.walk.forget_calls();
            self.find();
            (self.is_shaken, self.fup, self.claims_fup) = (false, None, false);
            match (self.walk.ip, ip) {
                (None, Some(ip)) => self.resume(ip),
                _ => {
                    self.walk.ip = ip;
                    self.change_context();
                }
            }
        }
        Ok(())
    }

    fn resume(&mut self, ip: u64) {
        (self.walk.ip, self.fup) = (Some(ip), None);
        self.change_context();
        if !self.is_lost || self.walk.has_code(ip) {
            self.find();
            self.walk.visitor.happening(Happening::Resumed);
        } else {
            self.walk.ip = None;
        }
    }

    fn change_context(&mut self) {
        self.walk.change_context(self.next_size, self.stopwatch.read(0, self.reference));
    }

    #[cold]
    fn lose(&mut self, fault: Fault) {
        let ip = self.walk.ip.take();
        self.walk.forget_calls();
        self.fup = None;
        let is_consequence = self.is_shaken && fault == Fault::Mismatch;
        if !self.is_lost && !is_consequence {
            self.walk.visitor.happening(Happening::Lost(fault, ip, self.offset()));
            self.is_lost = true;
        }
        self.is_shaken = true;
    }

    fn find(&mut self) {
        if std::mem::take(&mut self.is_lost) {
            self.walk.visitor.happening(Happening::Found(self.offset()));
        }
    }
}

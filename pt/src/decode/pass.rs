//! One pass over some packets: it pairs them up into events, and finds the way again after a fault.

use std::convert::Infallible;
use std::ops::Range;

use x86::CodeSize;

use super::walk::Walk;
use super::{Code, Fault, Happening, Visitor};
use crate::packet::{PSB, Packet, Rates, Reader, Stopwatch, Unreadable, find_psb};

pub(super) struct Pass<'a, C, V> {
    walk: Walk<'a, C, V>,
    reader: Reader<'a>,
    /// The offsets at which the reader's bytes end, and at which the packet in hand begins.
    end: usize,
    packet_offset: usize,
    rates: Rates,
    stopwatch: Stopwatch,
    reference: u64,
    /// A TSC packet has come since the code was last sought.
    is_stamped: bool,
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
    pub fn new(walk: Walk<'a, C, V>, rates: Rates, reference: u64) -> Self {
        Self {
            walk,
            reader: Reader::new(&[]),
            end: 0,
            packet_offset: 0,
            rates,
            stopwatch: Stopwatch::default(),
            reference,
            is_stamped: false,
            next_size: CodeSize::Bits64,
            fup: None,
            claims_fup: false,
            is_lost: false,
            is_shaken: false,
        }
    }

    /// The reader is given the bytes from one PSB to the next, so no damaged packet can hide a PSB.
    pub fn run(mut self, bytes: &'a [u8], limit: usize) -> Range<usize> {
        let Some(first) = find_psb(bytes).filter(|&it| it < limit) else { return 0..0 };
        let mut start = first;
        while start < bytes.len() {
            let after = start + PSB.len();
            self.end = find_psb(&bytes[after..]).map_or(bytes.len(), |it| after + it);
            (self.reader, self.packet_offset) = (Reader::new(&bytes[start..self.end]), start);
            if start >= limit {
                _ = self.status(false);
                break;
            }
            let Err(stop) = self.follow();
            self.packet_offset = self.offset();
            match stop {
                _ if self.reader.rest().is_empty() => {}
                Unreadable::End if self.end == bytes.len() => {
                    self.walk.visitor.happening(Happening::Cut(self.offset()));
                }
                _ => {
                    self.find();
                    self.lose(Fault::BadPacket);
                    self.reader = Reader::new(&[]);
                    self.find();
                }
            }
            start = self.end;
        }
        self.find();
        first..start
    }

    fn offset(&self) -> usize {
        self.end - self.reader.rest().len()
    }

    fn follow(&mut self) -> Result<Infallible, Unreadable> {
        loop {
            self.packet_offset = self.offset();
            let packet = self.reader.read()?;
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
        if self.is_stamped {
            self.seek();
        }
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
                    Ok(false) if self.is_stamped => self.seek(),
                    Ok(false) => {}
                    Ok(true) => self.change_context(),
                    Err(_) => self.resume(ip),
                }
            }
            Packet::TipPge(ip) => {
                self.resume(ip);
                self.walk.visitor.happening(Happening::Resumed);
            }
            Packet::TipPgd(target) if self.walk.ip.is_some() => {
                self.leave(Some(target))?;
                self.walk.ip = None;
                self.walk.visitor.happening(Happening::Paused);
            }
            Packet::TipWithoutIp { .. } => {
                self.leave(None)?;
                return Err(Fault::NoAddress);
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
                self.walk.visitor.happening(Happening::Gap);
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
        self.walk.visitor.happening(Happening::Interrupt(from));
        Ok(true)
    }

    fn time(&mut self, packet: Packet) {
        match packet {
            Packet::Tsc(tsc) => {
                self.stopwatch.tsc(tsc);
                self.is_stamped = true;
            }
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
        match ip.map(|ip| self.walk.reach(ip)) {
            Some(Err(fault)) => self.lose(fault),
            None if self.walk.ip.is_some() => self.walk.visitor.happening(Happening::Gap),
            _ => {}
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
        } else {
            self.walk.ip = None;
            self.walk.visitor.happening(Happening::StillLost(ip, self.offset()));
        }
    }

    fn change_context(&mut self) {
        self.walk.change_size(self.next_size);
        self.seek();
    }

    #[inline(never)]
    fn seek(&mut self) {
        self.is_stamped = false;
        self.walk.seek(self.stopwatch.read(0, self.reference));
    }

    #[cold]
    fn lose(&mut self, fault: Fault) {
        let ip = self.walk.ip.take();
        self.walk.forget_calls();
        self.fup = None;
        let fault =
            if fault == Fault::UnknownCall && !self.is_shaken { Fault::Mismatch } else { fault };
        if !self.is_lost {
            self.walk.visitor.happening(Happening::Lost(fault, ip, self.packet_offset));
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

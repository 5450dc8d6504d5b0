//! Flow as text, a line for each thing that happened. `docs/reference/recording.md` gives the format.

use std::io::Write;

use flow::{Batch, Event, Kind, TraceContext};
use pt::encoder::Config;

pub struct Branches {
    config: Config,
    place: TraceContext,
    text: Vec<u8>,
}

impl Branches {
    pub fn new(config: Config, place: TraceContext) -> Self {
        Self { config, place, text: Vec::new() }
    }

    /// A line that says where the vCPU is, at the start or after a gap.
    pub fn state(&mut self, word: &str, tsc: u64) -> &[u8] {
        self.text.clear();
        self.arrive(word, tsc);
        &self.text
    }

    pub fn describe(&mut self, batch: Batch<'_>) -> &[u8] {
        self.text.clear();
        let was_traced = self.config.traces(&self.place);
        for record in batch.branches.iter().filter(|_| was_traced) {
            let outcomes = record.outcomes();
            for bit in (0..outcomes.count()).rev() {
                self.text.extend(if outcomes.bits() >> bit & 1 != 0 { b"T\n" } else { b"N\n" });
            }
            let word = match record.kind() {
                Kind::Conditional => continue,
                Kind::Call => "call",
                Kind::Return => "return",
                Kind::Jump => "jump",
            };
            _ = writeln!(self.text, "{word} {:x}", record.address());
        }
        let (word, place) = match batch.end {
            Event::At(ip) => (None, TraceContext { ip, ..self.place }),
            Event::Cr3Somewhere(cr3) => (None, TraceContext { cr3, ..self.place }),
            Event::PtWrite { ip, len, value, .. } => {
                if was_traced {
                    _ = writeln!(self.text, "ptwrite {ip:x} {value:x}");
                }
                (None, TraceContext { ip: ip.wrapping_add(len.into()), ..self.place })
            }
            Event::Interrupt { from, to } => {
                if was_traced {
                    _ = writeln!(self.text, "interrupt {from:x}");
                }
                (Some("far"), to)
            }
            Event::FarJump(to) | Event::FarCallOrReturn(to) => (Some("far"), to),
            Event::Cr3(to) => (Some("cr3"), to),
            Event::Gap { to, .. } => (Some("gap"), to),
        };
        self.place = place;
        if let Some(word) = word.filter(|_| was_traced || self.config.traces(&place)) {
            self.arrive(word, batch.tsc);
        }
        &self.text
    }

    fn arrive(&mut self, word: &str, tsc: u64) {
        let TraceContext { ip, cpl, code_size, cr3, .. } = self.place;
        _ = writeln!(
            self.text,
            "{word} {ip:x} cpl={cpl} bits={} cr3={cr3:x} tsc={tsc}",
            code_size as u8
        );
    }
}

//! Prints flow as text, one line for each branch or event. `docs/reference/recording.md` gives the format.

use std::io::Write;

use flow::{Batch, Event, Kind, TraceContext};
use pt::encoder::Config;

pub struct BranchPrinter {
    config: Config,
    context: TraceContext,
    text: Vec<u8>,
}

impl BranchPrinter {
    pub fn new(config: Config, context: TraceContext) -> Self {
        Self { config, context, text: Vec::new() }
    }

    /// Prints where the vCPU is, at the start or after a gap.
    pub fn print_state(&mut self, keyword: &str, tsc: u64) -> &[u8] {
        self.text.clear();
        self.print_context(keyword, tsc);
        &self.text
    }

    pub fn print(&mut self, batch: Batch<'_>) -> &[u8] {
        self.text.clear();
        let was_traced = self.config.traces(&self.context);
        for record in batch.branches.iter().filter(|_| was_traced) {
            let outcomes = record.outcomes();
            for bit in (0..outcomes.count()).rev() {
                self.text.extend(if outcomes.bits() >> bit & 1 != 0 { b"T\n" } else { b"N\n" });
            }
            let keyword = match record.kind() {
                Kind::Conditional => continue,
                Kind::Call => "call",
                Kind::Return => "return",
                Kind::Jump => "jump",
            };
            _ = writeln!(self.text, "{keyword} {:x}", record.address());
        }
        let (keyword, context) = match batch.end {
            Event::At(ip) => (None, TraceContext { ip, ..self.context }),
            Event::Cr3Somewhere(cr3) => (None, TraceContext { cr3, ..self.context }),
            Event::PtWrite { ip, len, value, .. } => {
                if was_traced {
                    _ = writeln!(self.text, "ptwrite {ip:x} {value:x}");
                }
                (None, TraceContext { ip: ip.wrapping_add(len.into()), ..self.context })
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
        self.context = context;
        if let Some(keyword) = keyword.filter(|_| was_traced || self.config.traces(&context)) {
            self.print_context(keyword, batch.tsc);
        }
        &self.text
    }

    fn print_context(&mut self, keyword: &str, tsc: u64) {
        let TraceContext { ip, cpl, code_size, cr3, .. } = self.context;
        _ = writeln!(
            self.text,
            "{keyword} {ip:x} cpl={cpl} bits={} cr3={cr3:x} tsc={tsc}",
            code_size as u8
        );
    }
}

//! `--inject`, `--strict`, `--log` and `--fail-on`.

use clap::{Args, ValueEnum};
use intel_pt::{Fault, REGISTERS, Schedule};

use super::pairs::{address, pairs, switch, word};
use super::values::size;
use crate::devices::complaint::Severity;
use crate::machine::{Ambush, Injection, Spot, TrialPlan};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Topic {
    /// The trace unit's MSRs, ToPA regions and PMIs
    Rtit,
}

#[derive(Debug, Args)]
pub struct TrialOptions {
    /// Make something rare happen; may be repeated
    ///
    /// Faults: pmi-delay[,bytes=SIZE], pmi-drop, pmi-spurious, overflow, topa-error, msr-reset,
    /// enabled-at-boot, long-tnt, padding, cbr, and nmi with at=SYMBOL+OFFSET, sweep=FUNCTION or
    /// after=MSR[,value=BITS][,mask=BITS], and optionally pmi.
    /// When: every=SIZE, chance=P, skip=N, count=N
    #[arg(long, value_name = "FAULT[,OPTIONS]", value_parser = injection)]
    inject: Vec<Injection>,

    /// Decides what --inject leaves to chance
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,

    /// Report what a driver must not do to the trace unit
    #[arg(long)]
    strict: bool,

    /// Show these events on stderr as they happen
    #[arg(long, value_name = "TOPIC")]
    log: Option<Topic>,

    /// End the run with status 123 when the guest's kernel complains
    #[arg(long, value_name = "LEVEL", value_delimiter = ',')]
    fail_on: Vec<Severity>,
}

impl TrialOptions {
    pub fn fail_on(&self) -> Option<Severity> {
        self.fail_on.iter().copied().min()
    }

    pub fn plan(&self) -> TrialPlan {
        TrialPlan {
            injections: self.inject.clone(),
            seed: self.seed,
            strict: self.strict,
            fails_on_report: self.fail_on() == Some(Severity::Warn),
            log: self.log == Some(Topic::Rtit),
        }
    }
}

pub fn injection(text: &str) -> Result<Injection, String> {
    let (name, options) = text.split_once(',').unwrap_or((text, ""));
    let mut draft = Draft::new(&word(name))?;
    for (key, value) in pairs(options) {
        draft.set(&key, value).map_err(|problem| format!("{key:?}: {problem}"))?;
    }
    draft.finish()
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    InUnit(Fault),
    EnabledAtBoot,
    Nmi,
}

struct Draft {
    kind: Kind,
    schedule: Schedule,
    count: Option<u64>,
    spot: Option<Spot>,
    is_pmi: bool,
    value: Option<u64>,
    mask: Option<u64>,
}

impl Draft {
    fn new(name: &str) -> Result<Self, String> {
        let in_unit = Fault::NAMES.map(|(name, fault)| (name, Kind::InUnit(fault)));
        let kinds = [&in_unit[..], &[("enabled-at-boot", Kind::EnabledAtBoot), ("nmi", Kind::Nmi)]]
            .concat();
        let names = || kinds.iter().map(|it| it.0).collect::<Vec<_>>().join(", ");
        let kind = kinds
            .iter()
            .find(|it| it.0 == name)
            .ok_or_else(|| format!("the faults are {}", names()))?
            .1;
        let schedule = match kind {
            Kind::InUnit(Fault::Padding) => Schedule { every: 16, ..Schedule::default() },
            Kind::InUnit(Fault::Cbr) => Schedule { every: 1024, ..Schedule::default() },
            _ => Schedule::default(),
        };
        Ok(Self { kind, schedule, count: None, spot: None, is_pmi: false, value: None, mask: None })
    }

    fn keys(&self) -> &'static [&'static str] {
        match self.kind {
            Kind::EnabledAtBoot | Kind::InUnit(Fault::LongTnt) => &[],
            Kind::Nmi => {
                &["at", "sweep", "after", "value", "mask", "pmi", "chance", "skip", "count"]
            }
            Kind::InUnit(Fault::PmiDelay(_)) => &["bytes", "chance", "skip", "count"],
            Kind::InUnit(fault) if fault.is_in_trace() => &["every", "chance", "skip", "count"],
            Kind::InUnit(_) => &["chance", "skip", "count"],
        }
    }

    fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        let whole = || text.parse::<u64>().map_err(|_| "give a whole number");
        match key {
            _ if self.keys().is_empty() => return Err("this fault takes no options".into()),
            _ if !self.keys().contains(&key) => {
                return Err(format!("the options are {}", self.keys().join(", ")));
            }
            "at" | "sweep" | "after" if self.spot.is_some() => {
                return Err("give one place for the NMI".into());
            }
            "at" => self.spot = Some(instruction(text)?),
            "sweep" => self.spot = Some(Spot::Sweep(text.into())),
            "after" => self.spot = Some(Spot::AfterWrite { index: msr(text)?, mask: 0, value: 0 }),
            "value" => self.value = Some(address(text)?),
            "mask" => self.mask = Some(address(text)?),
            "pmi" => self.is_pmi = switch(text)?,
            "bytes" => self.kind = Kind::InUnit(Fault::PmiDelay(Some(size(text)?))),
            "every" => {
                self.schedule.every =
                    Some(size(text)?).filter(|&it| it > 0).ok_or("give a size above 0")?
            }
            "skip" => self.schedule.skip = whole()?,
            "count" => self.count = Some(whole()?),
            _ => {
                let chance = text.parse().ok().filter(|it| (0.0..=1.0).contains(it));
                self.schedule.chance = chance.ok_or("give a probability from 0 to 1")?;
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<Injection, String> {
        let times = |count| Schedule { count: self.count.unwrap_or(count), ..self.schedule };
        let (spot, schedule) = match (self.kind, self.spot) {
            (Kind::InUnit(fault), _) => return Ok(Injection::InUnit(fault, times(u64::MAX))),
            (Kind::EnabledAtBoot, _) => return Ok(Injection::EnabledAtBoot),
            (_, None) => return Err("say where, with at=, sweep= or after=".into()),
            (_, Some(Spot::AfterWrite { index, .. })) => {
                let mask = self.mask.unwrap_or(if self.value.is_some() { u64::MAX } else { 0 });
                (
                    Spot::AfterWrite { index, mask, value: self.value.unwrap_or(mask) & mask },
                    times(1),
                )
            }
            _ if self.value.or(self.mask).is_some() => {
                return Err("value= and mask= go with after=".into());
            }
            (_, Some(spot @ Spot::Sweep(_))) => (spot, times(u64::MAX)),
            (_, Some(spot)) => (spot, times(1)),
        };
        Ok(Injection::Nmi(Ambush { spot, is_pmi: self.is_pmi, schedule }))
    }
}

/// As an oops gives it: `pt_event_start+0x1a/0x90`. An offset without `0x` is decimal.
fn instruction(text: &str) -> Result<Spot, String> {
    let place = text.split('/').next().unwrap_or(text);
    let (name, offset) = place.split_once('+').unwrap_or((place, "0"));
    let (name, is_hex) = (name.trim(), |text| word(text).starts_with("0x"));
    let offset = if is_hex(offset) { address(offset).ok() } else { offset.trim().parse().ok() };
    match offset {
        Some(offset) if is_hex(name) => Ok(Spot::At(None, address(name)?.wrapping_add(offset))),
        Some(offset) if !name.is_empty() => Ok(Spot::At(Some(name.into()), offset)),
        _ => Err("give an instruction, as in pt_event_start+0x1a".into()),
    }
}

fn msr(text: &str) -> Result<u32, String> {
    let name = text.to_ascii_uppercase();
    let name =
        ["MSR_", "IA32_", "RTIT_"].iter().fold(&*name, |name, it| name.trim_start_matches(it));
    let known = REGISTERS.iter().find(|it| it.0.strip_prefix("RTIT_") == Some(name)).map(|it| it.1);
    let numbered = || address(text).ok()?.try_into().ok();
    known
        .or_else(numbered)
        .ok_or("give a register such as RTIT_CTL, or a number such as 0x570".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_are_read_as_people_write_them() {
        for (text, spot) in [
            ("at=f", r#"At(Some("f"), 0)"#),
            ("at=f+0x1a/0x90", r#"At(Some("f"), 26)"#),
            (" AT = F + 0X1A", r#"At(Some("F"), 26)"#),
            ("at=0x100+16", "At(None, 272)"),
            ("after=MSR_IA32_RTIT_CTL,mask=1", "AfterWrite { index: 1392, mask: 1, value: 1 }"),
            ("after=0x571", "AfterWrite { index: 1393, mask: 0, value: 0 }"),
        ] {
            let Ok(Injection::Nmi(ambush)) = injection(&format!("nmi,{text}")) else {
                panic!("{text}")
            };
            assert_eq!((format!("{:?}", ambush.spot).as_str(), ambush.schedule.count), (spot, 1));
        }
    }

    #[test]
    fn a_refusal_names_the_cure() {
        for (text, words) in [
            ("pmi", "pmi-delay, pmi-drop"),
            ("nmi", "at="),
            ("nmi,at=f,sweep=g", "one place"),
            ("nmi,at=f,value=1", "after="),
            ("pmi-drop,every=4K", "chance, skip, count"),
            ("overflow,chance=2", "0 to 1"),
            ("overflow,every=0", "above 0"),
            ("long-tnt,count=1", "no options"),
        ] {
            assert!(injection(text).unwrap_err().contains(words), "{text}");
        }
    }
}

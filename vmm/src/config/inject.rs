//! The syntax of `--inject`.

use intel_pt::{Fault, REGISTERS, Schedule};

use super::pairs::{address, normalize, on_off, pairs};
use super::values::size;
use crate::inject::{Injection, NmiInjection, NmiKind, NmiLocation};

pub fn injection(text: &str) -> Result<Injection, String> {
    let (name, options) = text.split_once(',').unwrap_or((text, ""));
    let mut builder = InjectionBuilder::new(&normalize(name))?;
    for (key, value) in pairs(options) {
        builder.set(&key, value).map_err(|problem| format!("{key:?}: {problem}"))?;
    }
    builder.finish()
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unit(Fault),
    EnabledAtBoot,
    Nmi,
}

struct InjectionBuilder {
    kind: Kind,
    schedule: Schedule,
    count: Option<u64>,
    location: Option<NmiLocation>,
    is_pmi: bool,
    value: Option<u64>,
    mask: Option<u64>,
    within: Option<String>,
}

impl InjectionBuilder {
    fn new(name: &str) -> Result<Self, String> {
        let in_unit = Fault::NAMES.map(|(name, fault)| (name, Kind::Unit(fault)));
        let kinds = [&in_unit[..], &[("enabled-at-boot", Kind::EnabledAtBoot), ("nmi", Kind::Nmi)]]
            .concat();
        let names = || kinds.iter().map(|it| it.0).collect::<Vec<_>>().join(", ");
        let kind = kinds
            .iter()
            .find(|it| it.0 == name)
            .ok_or_else(|| format!("the faults are {}", names()))?
            .1;
        let schedule = match kind {
            Kind::Unit(Fault::Padding) => Schedule { every: 16, ..Schedule::default() },
            Kind::Unit(Fault::Cbr) => Schedule { every: 1024, ..Schedule::default() },
            _ => Schedule::default(),
        };
        Ok(Self {
            kind,
            schedule,
            count: None,
            location: None,
            is_pmi: false,
            value: None,
            mask: None,
            within: None,
        })
    }

    fn keys(&self) -> &'static [&'static str] {
        match self.kind {
            Kind::EnabledAtBoot | Kind::Unit(Fault::LongTnt) => &[],
            Kind::Nmi => {
                &["at", "sweep", "after", "value", "mask", "in", "pmi", "chance", "skip", "count"]
            }
            Kind::Unit(Fault::PmiDelay(_)) => &["bytes", "chance", "skip", "count"],
            Kind::Unit(fault) if fault.is_in_trace() => &["every", "chance", "skip", "count"],
            Kind::Unit(_) => &["chance", "skip", "count"],
        }
    }

    fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        let whole = || text.parse::<u64>().map_err(|_| "give a whole number");
        match key {
            _ if self.keys().is_empty() => return Err("this fault takes no options".into()),
            _ if !self.keys().contains(&key) => {
                return Err(format!("the options are {}", self.keys().join(", ")));
            }
            "at" | "sweep" | "after" if self.location.is_some() => {
                return Err("give one place for the NMI".into());
            }
            "at" => self.location = Some(instruction(text)?),
            "sweep" => self.location = Some(NmiLocation::Sweep(text.into())),
            "after" => {
                self.location = Some(NmiLocation::AfterWrite {
                    index: msr(text)?,
                    mask: 0,
                    value: 0,
                    within: None,
                })
            }
            "value" => self.value = Some(address(text)?),
            "mask" => self.mask = Some(address(text)?),
            "in" => self.within = Some(text.into()),
            "pmi" => self.is_pmi = on_off(text)?,
            "bytes" => self.kind = Kind::Unit(Fault::PmiDelay(Some(size(text)?))),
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
        let (location, schedule) = match (self.kind, self.location) {
            (Kind::Unit(fault), _) => return Ok(Injection::Unit(fault, times(u64::MAX))),
            (Kind::EnabledAtBoot, _) => return Ok(Injection::EnabledAtBoot),
            (_, None) => return Err("say where, with at=, sweep= or after=".into()),
            (_, Some(NmiLocation::AfterWrite { index, .. })) => {
                let mask = self.mask.unwrap_or(if self.value.is_some() { u64::MAX } else { 0 });
                (
                    NmiLocation::AfterWrite {
                        index,
                        mask,
                        value: self.value.unwrap_or(mask) & mask,
                        within: self.within,
                    },
                    times(1),
                )
            }
            _ if self.value.or(self.mask).is_some() || self.within.is_some() => {
                return Err("value=, mask= and in= go with after=".into());
            }
            (_, Some(location @ NmiLocation::Sweep(_))) => (location, times(u64::MAX)),
            (_, Some(location)) => (location, times(1)),
        };
        let kind = if self.is_pmi { NmiKind::Pmi } else { NmiKind::Unknown };
        Ok(Injection::Nmi(NmiInjection { location, kind, schedule }))
    }
}

/// Parses a location as an oops prints it: `pt_event_start+0x1a/0x90`. An offset without `0x` is
/// decimal.
fn instruction(text: &str) -> Result<NmiLocation, String> {
    let place = text.split('/').next().unwrap_or(text);
    let (name, offset) = place.split_once('+').unwrap_or((place, "0"));
    let (name, is_hex) = (name.trim(), |text| normalize(text).starts_with("0x"));
    let offset = if is_hex(offset) { address(offset).ok() } else { offset.trim().parse().ok() };
    match offset {
        Some(offset) if is_hex(name) => {
            Ok(NmiLocation::At(None, address(name)?.wrapping_add(offset)))
        }
        Some(offset) if !name.is_empty() => Ok(NmiLocation::At(Some(name.into()), offset)),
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
    fn nmi_locations_are_parsed() {
        for (text, location) in [
            ("at=f", r#"At(Some("f"), 0)"#),
            ("at=f+0x1a/0x90", r#"At(Some("f"), 26)"#),
            (" AT = F + 0X1A", r#"At(Some("F"), 26)"#),
            ("at=0x100+16", "At(None, 272)"),
            (
                "after=MSR_IA32_RTIT_CTL,mask=1",
                "AfterWrite { index: 1392, mask: 1, value: 1, within: None }",
            ),
            (
                "after=0x571,in=f",
                r#"AfterWrite { index: 1393, mask: 0, value: 0, within: Some("f") }"#,
            ),
        ] {
            let Ok(Injection::Nmi(nmi)) = injection(&format!("nmi,{text}")) else {
                panic!("{text}")
            };
            assert_eq!((format!("{:?}", nmi.location).as_str(), nmi.schedule.count), (location, 1));
        }
    }

    #[test]
    fn errors_suggest_a_fix() {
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

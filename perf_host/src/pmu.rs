//! What sysfs says of a PMU.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Error;

const DEVICES: &str = "/sys/bus/event_source/devices";

/// A source of events that the kernel has a driver for.
#[derive(Clone, Debug)]
pub struct Pmu {
    directory: PathBuf,
    kind: u32,
}

impl Pmu {
    /// The PMU with this name, such as `intel_pt`.
    pub fn find(name: &str) -> Result<Self, Error> {
        Self::at(Path::new(DEVICES).join(name)).ok_or_else(|| {
            Error::new(
                format!("the host has no {name} PMU"),
                "use a host whose CPU has one, outside any VM",
            )
        })
    }

    fn at(directory: PathBuf) -> Option<Self> {
        let pmu = Self { directory, kind: 0 };
        Some(Self { kind: pmu.attribute("type")?.parse().ok()?, ..pmu })
    }

    /// The `type` of its events.
    pub fn kind(&self) -> u32 {
        self.kind
    }

    /// The text of one of its files, such as `tsc_art_ratio`.
    pub fn attribute(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.directory.join(name)).ok().map(|text| text.trim().into())
    }

    /// One of its capabilities, which is 0 if the kernel does not know of it.
    pub fn capability(&self, name: &str) -> u64 {
        let text = self.attribute(&format!("caps/{name}"));
        text.and_then(|text| u64::from_str_radix(&text, 16).ok()).unwrap_or(0)
    }

    /// The `config` of an event with these terms, which perf writes as `pmu/term=value/`.
    pub fn config(&self, terms: &[(&str, u64)]) -> Result<u64, Error> {
        terms.iter().try_fold(0, |config, &(term, value)| {
            let field =
                self.attribute(&format!("format/{term}")).and_then(|it| deposit(&it, value));
            let refusal = || {
                Error::new(
                    format!("the PMU does not take {term}={value}"),
                    "see its format directory in sysfs",
                )
            };
            Ok(config | field.ok_or_else(refusal)?)
        })
    }
}

/// Spreads `value` over the bits of a `format` such as `config:0-7,32`, if it fits.
fn deposit(format: &str, mut value: u64) -> Option<u64> {
    let mut field = 0;
    for range in format.strip_prefix("config:")?.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for bit in first.parse::<u32>().ok()?..=last.parse().ok()? {
            field |= (value & 1).checked_shl(bit)?;
            value >>= 1;
        }
    }
    (value == 0).then_some(field)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_and_capabilities_come_from_the_files() {
        let sysfs = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("type", "8"),
            ("format/tsc", "config:10"),
            ("format/event", "config:0-3,32-33"),
            ("format/other", "config1:0"),
            ("caps/mtc_periods", "249"),
        ] {
            let path = sysfs.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let pmu = Pmu::at(sysfs.path().into()).unwrap();
        assert_eq!(
            (pmu.kind(), pmu.capability("mtc_periods"), pmu.capability("mtc")),
            (8, 0x249, 0)
        );
        assert_eq!(pmu.config(&[("tsc", 1), ("event", 0x25)]).unwrap(), 2 << 32 | 0x405);
        for term in [("tsc", 2), ("other", 1), ("absent", 1)] {
            assert!(pmu.config(&[term]).unwrap_err().reason.contains(term.0));
        }
    }
}

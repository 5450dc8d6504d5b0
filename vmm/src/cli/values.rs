//! Counts, sizes and durations, as people type them.

use std::time::Duration;

use crate::layout::{GIB, MAX_MEMORY, MIB};
use crate::machine::MAX_CPUS;

const SIZE_FORM: &str = "give a whole number and a unit (K, M, G or T), such as 512M or 4G";

pub fn cpu_count(text: &str) -> Result<u8, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_CPUS).contains(count));
    count.ok_or(format!("give a whole number from 1 to {MAX_CPUS}"))
}

/// A bare number is bytes. What is too large to count becomes the largest size.
pub fn size(text: &str) -> Result<u64, String> {
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let shift = match unit.to_ascii_uppercase().as_str() {
        _ if digits.is_empty() => return Err(SIZE_FORM.into()),
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 10,
        "M" | "MB" | "MIB" => 20,
        "G" | "GB" | "GIB" => 30,
        "T" | "TB" | "TIB" => 40,
        _ => return Err(SIZE_FORM.into()),
    };
    Ok(digits.parse().unwrap_or(u64::MAX).saturating_mul(1 << shift))
}

pub fn memory_size(text: &str) -> Result<u64, String> {
    match size(text)? {
        _ if text.ends_with(|last: char| last.is_ascii_digit()) => Err(SIZE_FORM.into()),
        size if size < 2 * MIB => Err("a guest needs at least 2M, and Linux about 128M".into()),
        size if size > MAX_MEMORY => Err(format!("a guest can have at most {}G", MAX_MEMORY / GIB)),
        size if size % x86::PAGE_SIZE != 0 => Err("the size must be a multiple of 4K".into()),
        size => Ok(size),
    }
}

/// A bare number is seconds, as for timeout(1).
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    duration.filter(|it| !it.is_zero()).ok_or("give a time above zero, such as 500ms, 30s or 5m")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, size) in [("2048K", 2 * MIB), ("512m", 512 * MIB), ("4GiB", 4 * GIB)] {
            assert_eq!(memory_size(text), Ok(size));
        }
        for text in ["", "G", "512", "0M", "-1G", "1.5G", "1T", "2049K", "99999999999999999999G"] {
            assert!(memory_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn cpu_counts() {
        assert_eq!(["1", "64"].map(cpu_count), [Ok(1), Ok(64)]);
        for text in ["", "0", "65", "256", "-1", "two", "1.5"] {
            assert!(cpu_count(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for (text, ms) in [("3", 3000), ("0.5", 500), ("250ms", 250), ("1m 30s", 90_000)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(ms)));
        }
        for text in ["", "0", "0s", "-1", "soon", "inf", "nan", "1e99"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}

//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::image_command::ImageCommand;
use crate::layout::{GIB, MAX_MEMORY, MIB};
use crate::machine::{MAX_CPUS, Processor};

/// Runs Linux guests with a working Intel PT unit on any x86-64 host.
#[derive(Debug, Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Boot a guest that sees this machine's files, and run a command or a shell in it
    #[command(after_help = STATUSES)]
    Run(RunOptions),
    /// Say which accelerator and trace source this host gets, and why not faster ones
    Doctor {
        /// Write JSON
        #[arg(long)]
        json: bool,
    },
    /// Manage the cache of kernels and packages
    #[command(subcommand)]
    Image(ImageCommand),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Accel {
    /// KVM where the host has it, else the software CPU
    Auto,
    /// KVM, and the software CPU only while the guest is traced
    Kvm,
    /// The software CPU throughout
    Soft,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TraceSource {
    /// The host's PT where that traces guests, else the software CPU
    Auto,
    /// The host's PT, and the software CPU only for what that cannot give
    Host,
    /// The software CPU
    Emulated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum GuestClock {
    /// Real time
    Host,
    /// One tick of the TSC for each instruction, and real time while the guest is idle
    Instructions,
}

#[derive(Clone, Copy, Debug)]
pub enum CpuChoice {
    Help,
    Processor(Processor),
}

const STATUSES: &str = "\
Exit status:
  COMMAND's own, or
    2  the command line is wrong    125  ptvmm failed
  123  the guest crashed            126  COMMAND cannot be executed
  124  --timeout ran out            127  COMMAND was not found";

#[derive(Debug, Args)]
pub struct RunOptions {
    /// A bzImage, a vmlinux, a build tree, or a packaged version such as 6.12
    #[arg(long, value_name = "FILE|DIR|VERSION")]
    pub kernel: Option<OsString>,

    /// Boot into this initramfs: the guest sees no host file, and its serial port is the terminal
    #[arg(long, value_name = "FILE")]
    pub initramfs: Option<PathBuf>,

    /// Add to the kernel's command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub cmdline: Option<String>,

    /// The number of the guest's processors
    #[arg(long, value_name = "N", default_value = "1", value_parser = cpu_count)]
    #[arg(allow_hyphen_values = true)]
    pub cpus: u8,

    /// What kind they are; `--cpu help` lists the profiles
    #[arg(long, value_name = "PROFILE[,pt=off][,counters=off]", default_value = "default")]
    #[arg(value_parser = cpu_choice)]
    pub cpu: CpuChoice,

    /// The guest's RAM, such as 512M or 4G
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = memory_size)]
    #[arg(allow_hyphen_values = true)]
    pub memory: u64,

    /// End the guest after this long, such as 30s or 5m
    #[arg(long, value_name = "DURATION", value_parser = duration, allow_hyphen_values = true)]
    pub timeout: Option<Duration>,

    /// Write the serial console, with all kernel messages, to this file
    #[arg(long, value_name = "FILE")]
    pub console: Option<PathBuf>,

    /// What runs the guest
    #[arg(long, default_value = "auto")]
    pub accel: Accel,

    /// Where traces come from
    #[arg(long, default_value = "auto")]
    pub trace_source: TraceSource,

    /// What the guest's time follows
    #[arg(long, default_value = "host")]
    pub clock: GuestClock,

    /// Write figures about the run to this file, as JSON
    #[arg(long, value_name = "FILE")]
    pub stats: Option<PathBuf>,

    /// Show kernel messages on stderr
    #[arg(short, long)]
    pub verbose: bool,

    /// What to run in the guest [default: a shell]
    #[arg(trailing_var_arg = true, conflicts_with = "initramfs")]
    pub command: Vec<OsString>,
}

fn cpu_choice(text: &str) -> Result<CpuChoice, String> {
    if text == "help" { Ok(CpuChoice::Help) } else { text.parse().map(CpuChoice::Processor) }
}

fn cpu_count(text: &str) -> Result<u8, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_CPUS).contains(count));
    count.ok_or(format!("give a whole number from 1 to {MAX_CPUS}"))
}

fn memory_size(text: &str) -> Result<u64, String> {
    const FORM: &str = "give a whole number and a unit (K, M, G or T), such as 512M or 4G";
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let shift = match unit.to_ascii_uppercase().as_str() {
        _ if digits.is_empty() => return Err(FORM.into()),
        "K" | "KB" | "KIB" => 10,
        "M" | "MB" | "MIB" => 20,
        "G" | "GB" | "GIB" => 30,
        "T" | "TB" | "TIB" => 40,
        _ => return Err(FORM.into()),
    };
    match digits.parse().unwrap_or(u64::MAX).saturating_mul(1 << shift) {
        size if size < 2 * MIB => Err("a guest needs at least 2M, and Linux about 128M".into()),
        size if size > MAX_MEMORY => Err(format!("a guest can have at most {}G", MAX_MEMORY / GIB)),
        size if size % x86::PAGE_SIZE != 0 => Err("the size must be a multiple of 4K".into()),
        size => Ok(size),
    }
}

/// A bare number is seconds, as for timeout(1).
fn duration(text: &str) -> Result<Duration, &'static str> {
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

//! The command line.

mod equipment;
pub mod observation;
mod pairs;
mod service;
mod test;
mod trial;
mod values;

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};

pub use self::equipment::EquipmentOptions;
pub use self::observation::ObservationOptions;
pub use self::service::{
    CtlOptions, CtlRequest, FileAction, LogFormat, SampleAction, ServiceOptions,
};
pub use self::test::{Format, TestOptions};
use self::trial::TrialOptions;
use self::values::{cpu_count, duration, memory_size};
use crate::image_command::ImageCommand;
use crate::machine::Processor;
use crate::text;

/// Runs Linux guests with a working Intel PT unit on any x86-64 host.
#[derive(Debug, Parser)]
#[command(version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// Reads the process's arguments, or else says why not and exits.
    pub fn read() -> Self {
        Self::read_from(std::env::args_os().collect()).unwrap_or_else(|error| error.exit())
    }

    fn read_from(words: Vec<OsString>) -> Result<Self, clap::Error> {
        let matches = |words| in_any_case(Self::command()).try_get_matches_from(words);
        // clap quotes what it refuses as it is, so it gets to refuse a harmless copy.
        let harmless =
            words.iter().map(|it| text::printable(it.as_encoded_bytes()).into()).collect();
        let matches = matches(words).map_err(|error| matches(harmless).err().unwrap_or(error))?;
        Self::from_arg_matches(&matches)
    }
}

/// Lets every choice among words, such as `--accel KVM`, be in any case.
fn in_any_case(command: clap::Command) -> clap::Command {
    let takes_values = |arg: &clap::Arg| arg.get_action().takes_values();
    let command =
        command.mut_args(|arg| if takes_values(&arg) { arg.ignore_case(true) } else { arg });
    command.mut_subcommands(in_any_case)
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Boot a guest that sees this machine's files, and run a command or a shell in it
    #[command(after_help = STATUSES)]
    Run(Box<RunOptions>),
    /// Test whether a kernel's support for instruction tracing works
    #[command(after_help = test::STATUSES)]
    Test(Box<TestOptions>),
    /// Ask a running guest's ptvmm about it, trace it, pause it or shut it down
    Ctl(CtlOptions),
    /// Make a recording of the stream on stdin, which comes from `ptvmm ctl SOCKET record start -`
    Receive {
        /// The recording
        file: PathBuf,
    },
    /// Decode a trace, and say what ran and what was lost
    Report(ReportOptions),
    /// Say which accelerator and trace source this host gets, and why not faster ones
    Doctor(DoctorOptions),
    /// Manage the cache of kernels and packages
    #[command(subcommand)]
    Image(ImageCommand),
    /// Print a script that completes ptvmm's arguments in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the manual pages
    Manual {
        /// Where, such as ~/.local/share/man/man1
        directory: PathBuf,
    },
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum OnReboot {
    /// End the run
    Exit,
    /// Reset the machine, and boot it again
    Restart,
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
  123  a crash, or --fail-on        126  COMMAND cannot be executed
  124  --timeout ran out            127  COMMAND was not found";

#[derive(Debug, Args)]
pub struct RunOptions {
    /// A bzImage, a vmlinux, a build tree, or a packaged version such as 6.12
    #[arg(long, value_name = "FILE|DIR|VERSION")]
    pub kernel: Option<OsString>,

    /// Boot into this initramfs: the guest sees no host file, and its serial port is the terminal
    #[arg(long, value_name = "FILE")]
    pub initramfs: Option<PathBuf>,

    /// The perf on the guest's PATH [default: the kernel tree's, else yours, else Debian's]
    #[arg(long, value_name = "FILE", conflicts_with = "initramfs")]
    pub perf: Option<PathBuf>,

    /// Let the command change this directory, and discard the changes at the end; may be repeated
    #[arg(long, value_name = "PATH", conflicts_with_all = ["initramfs", "disk"])]
    pub overlay: Vec<PathBuf>,

    /// What a reboot does in a guest without a command [default: restart with --disk, else exit]
    #[arg(long, value_name = "ACTION", conflicts_with = "command")]
    pub on_reboot: Option<OnReboot>,

    /// Add to the kernel's command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub cmdline: Option<String>,

    /// The number of the guest's processors
    #[arg(long, value_name = "N", default_value = "1", value_parser = cpu_count)]
    #[arg(allow_hyphen_values = true)]
    pub cpus: u8,

    /// What kind they are; `--cpu help` lists the profiles
    #[arg(
        long,
        value_name = "PROFILE[,pt=off][,counters=off][,vmx=on]",
        default_value = "default"
    )]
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

    #[command(flatten, next_help_heading = "Devices")]
    pub equipment: EquipmentOptions,

    #[command(flatten, next_help_heading = "Running as a service")]
    pub service: ServiceOptions,

    #[command(flatten, next_help_heading = "Tracing from the host")]
    pub observation: ObservationOptions,

    #[command(flatten, next_help_heading = "Testing the guest's driver")]
    pub trial: TrialOptions,

    /// What to run in the guest [default: a shell]
    #[arg(trailing_var_arg = true, conflicts_with = "initramfs", help_heading = "Arguments")]
    pub command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub struct ReportOptions {
    /// A recording, a perf.data, a file of bare packets, or - for stdin
    pub file: PathBuf,

    /// Write JSON
    #[arg(long)]
    pub json: bool,

    /// Draw the instructions in each call stack, as SVG
    #[arg(long, value_name = "FILE")]
    pub flamegraph: Option<PathBuf>,

    /// Write a timeline of the calls, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    pub perfetto: Option<PathBuf>,

    /// List the address of every instruction instead
    #[arg(long, conflicts_with = "json")]
    pub instructions: bool,

    /// Decode on this many threads [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZero<usize>>,
}

fn cpu_choice(text: &str) -> Result<CpuChoice, String> {
    let text = cpu_text(text);
    if text == "help" { Ok(CpuChoice::Help) } else { text.parse().map(CpuChoice::Processor) }
}

#[derive(Debug, Args)]
pub struct DoctorOptions {
    /// Write JSON
    #[arg(long)]
    pub json: bool,

    /// Also check each of them against single-stepping, and write a file for a bug report
    #[arg(long)]
    pub check: bool,

    /// Where that file goes
    #[arg(long, value_name = "FILE", default_value = "ptvmm-doctor.json", requires = "check")]
    pub output: PathBuf,

    /// The kernel to check with
    #[arg(long, value_name = "FILE|DIR|VERSION", requires = "check")]
    pub kernel: Option<OsString>,
}

/// An argument of `--cpu`, as the manual spells it.
fn cpu_text(text: &str) -> String {
    let (profile, options) = match text.split_once(',').unwrap_or((text, "")) {
        (first, _) if first.contains('=') => (None, text),
        (profile, options) => (Some(pairs::word(profile)), options),
    };
    let options = pairs::pairs(options).into_iter().map(|(key, value)| {
        format!(
            "{key}={}",
            pairs::switch(value).map_or(value, |is_on| if is_on { "on" } else { "off" })
        )
    });
    profile.into_iter().chain(options).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(words: &[&str]) -> Result<Cli, clap::Error> {
        Cli::read_from(["ptvmm"].iter().chain(words).map(OsString::from).collect())
    }

    #[test]
    fn the_case_of_a_value_does_not_matter() {
        for line in [
            "run --accel=KVM --trace-source=Host --clock=INSTRUCTIONS --on-reboot=Exit --log=RTIT",
            "run --log-format=JSON --sandbox=OFF --fail-on=WARN,Oops --memory=2G --timeout=1M",
            "run --cpu=Skylake,PT=OFF,Vmx=On --inject=PMI-DELAY,BYTES=1K --shutdown-timeout=30S",
            "run --net=USER,MAC=02:00:00:00:00:AB --publish=53:53/UDP --share=PATH=x,READONLY=ON",
            "run --record=t,USER --flight-recorder=f,SIZE=1M --sample=EVENT=CPU-CLOCK",
            "test --format=JUnit --cpu=ALL --cpu=Skylake",
            "completions BASH",
        ] {
            let parse =
                |line: &str| format!("{:?}", read(&line.split(' ').collect::<Vec<_>>()).unwrap());
            assert_eq!(parse(line), parse(&line.to_lowercase()));
        }
        assert_eq!(cpu_text(" Skylake , pt = no, VMX,"), "skylake,pt=off,vmx=on");
    }

    #[test]
    fn a_refusal_cannot_steer_the_terminal() {
        let odd = "\x1b]0;title\x07\r\u{9b}\u{202e}";
        for words in [
            &[odd][..],
            &["run", "--accel", odd],
            &["run", "--cpus", odd],
            &["test", &format!("--{odd}")],
        ] {
            let said = read(words).unwrap_err().render().ansi().to_string();
            assert!(
                said.contains("title") && !said.contains(['\x07', '\r', '\u{9b}', '\u{202e}']),
                "{said:?}"
            );
        }
    }
}

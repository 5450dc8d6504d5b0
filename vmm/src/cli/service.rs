//! The options for running a guest under a supervisor, and those of `ptvmm ctl`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{ArgAction, Args, Subcommand, ValueEnum};

use super::pairs::{split_file, switch};
use super::values::duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    /// An object on each line, with the events of the run
    Json,
}

#[derive(Debug, Args)]
pub struct ServiceOptions {
    /// Take requests from `ptvmm ctl`, or any HTTP client, on this socket
    #[arg(long, value_name = "PATH")]
    pub api_socket: Option<PathBuf>,

    /// Let those requests write only below this directory; may be repeated [default: the working directory, or wherever `ptvmm ctl` can]
    #[arg(long, value_name = "DIR", requires = "api_socket")]
    pub trace_dir: Vec<PathBuf>,

    /// Serve /metrics, and nothing else, on this TCP address
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub metrics_listen: Option<SocketAddr>,

    /// How long the guest gets to obey its power button
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    pub shutdown_timeout: Duration,

    /// How ptvmm writes to stderr
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    /// Confine ptvmm with seccomp and Landlock
    #[arg(long, value_name = "on|off", default_value = "on", value_parser = switch, action = ArgAction::Set)]
    pub sandbox: bool,
}

#[derive(Debug, Args)]
pub struct CtlOptions {
    /// The --api-socket of a running guest
    pub socket: PathBuf,

    #[command(subcommand)]
    pub request: CtlRequest,
}

#[derive(Debug, Subcommand)]
pub enum CtlRequest {
    /// Show what runs the guest and why, and what is being traced
    Status,
    /// Show the figures of --stats, so far
    Stats,
    /// Show them in Prometheus's format
    Metrics,
    /// Stop the guest's processors
    Pause,
    /// Let them run again
    Resume,
    /// Press the guest's power button
    Shutdown,
    /// Write the flight recorder out
    Dump,
    /// Start or stop a recording; a FILE of - streams it to stdout, for `ptvmm receive`
    #[command(subcommand)]
    Record(FileAction),
    /// Start or stop samplers
    #[command(subcommand)]
    Sample(SampleAction),
    /// Start or stop the flight recorder
    #[command(subcommand)]
    FlightRecorder(FileAction),
    /// Make a recording's files for the ptvmm at the other end of stdin, which may not itself
    #[command(hide = true)]
    MakeFiles { recording: PathBuf },
}

#[derive(Debug, Subcommand)]
pub enum FileAction {
    /// Start, with the argument of the flag of this name
    Start {
        #[arg(value_name = "FILE[,OPTIONS]", allow_hyphen_values = true)]
        #[arg(value_parser = OsStringValueParser::new().try_map(file_and_options))]
        argument: (PathBuf, String),
    },
    /// Stop, and complete the file
    Stop,
}

#[derive(Debug, Subcommand)]
pub enum SampleAction {
    /// Start, with an argument of --sample for each sampler
    Start {
        #[arg(value_name = "event=EVENT[,OPTIONS]", required = true)]
        samplers: Vec<String>,
        /// Where the samples go
        #[arg(long, value_name = "FILE", default_value = "samples.data")]
        sample_file: PathBuf,
    },
    /// Stop them all, and complete their files
    Stop,
}

fn file_and_options(text: OsString) -> Result<(PathBuf, String), String> {
    let (file, options) = split_file(&text)?;
    let options: Vec<_> = options.iter().map(|(key, value)| format!("{key}={value}")).collect();
    Ok((file, options.join(",")))
}

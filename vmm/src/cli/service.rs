//! The options for running a guest under a supervisor.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, ValueEnum};

use crate::config::ServiceConfig;
use crate::config::pairs::on_off;
use crate::config::values::duration;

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
    api_socket: Option<PathBuf>,

    /// Let those requests write only below this directory; may be repeated [default: the working directory, or wherever `ptvmm ctl` can]
    #[arg(long, value_name = "DIR", requires = "api_socket")]
    trace_dir: Vec<PathBuf>,

    /// Serve /metrics, and nothing else, on this TCP address
    #[arg(long, value_name = "ADDRESS:PORT")]
    metrics_listen: Option<SocketAddr>,

    /// How long the guest gets to obey its power button
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
    shutdown_timeout: Duration,

    /// How ptvmm writes to stderr
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    /// Confine ptvmm with seccomp and Landlock
    #[arg(long, value_name = "on|off", default_value = "on", value_parser = on_off, action = ArgAction::Set)]
    sandbox: bool,
}

impl ServiceOptions {
    pub fn into_config(self) -> ServiceConfig {
        let Self { api_socket, trace_dir, metrics_listen, shutdown_timeout, sandbox, .. } = self;
        ServiceConfig {
            api_socket,
            trace_dirs: trace_dir,
            metrics_listen,
            shutdown_timeout,
            sandbox,
        }
    }
}

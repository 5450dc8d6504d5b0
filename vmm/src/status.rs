//! The exit statuses that are ptvmm's own.

/// The command line is wrong. clap gives this too.
pub const USAGE: u8 = 2;
/// The guest crashed.
pub const CRASH: u8 = 123;
/// `--timeout` ran out.
pub const TIMEOUT: u8 = 124;
/// ptvmm itself failed. `git bisect run` skips a commit on this status.
pub const FAILURE: u8 = 125;

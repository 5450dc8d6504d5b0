//! ptvmm's own exit statuses.

/// The command line is wrong. clap gives this too.
pub const USAGE: u8 = 2;
/// The guest crashed.
pub const CRASH: u8 = 123;
/// `--timeout` ran out.
pub const TIMEOUT: u8 = 124;
/// ptvmm itself failed. `git bisect run` skips a commit on this status.
pub const FAILURE: u8 = 125;
/// COMMAND cannot be executed.
pub const CANNOT_EXECUTE: u8 = 126;
/// COMMAND was not found.
pub const NOT_FOUND: u8 = 127;

/// The status that a shell gives for a process that `signal` killed.
pub fn killed_by(signal: libc::c_int) -> u8 {
    128 | signal as u8
}

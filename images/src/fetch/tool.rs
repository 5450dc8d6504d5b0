//! Runs the programs that download.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::cache::CacheWriter;
use crate::error::{Context, Error, Result};

pub(super) fn is_installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|it| it.join(program).is_file())
}

/// Runs `command` to fetch `target`, passes each line of its stdout to `on_line`, and returns its
/// stderr.
pub(super) fn run(
    writer: &CacheWriter,
    target: &str,
    command: &mut Command,
    mut on_line: impl FnMut(&str),
) -> Result<String> {
    let log = writer.scratch("tool")?.join("stderr");
    // Pass the lock as stdin, so that a tool that outlives ptvmm still blocks the next build.
    command.stdin(writer.share_lock()?).stdout(Stdio::piped());
    command.stderr(fs::File::create(&log).context("create", &log)?);
    let mut child = command.spawn().context("run", command.get_program())?;
    let output = BufReader::new(child.stdout.take().expect("stdout is piped"));
    for line in output.split(b'\n').map_while(|line| line.ok()) {
        on_line(&String::from_utf8_lossy(&line));
    }
    let status = child.wait().context("wait for", command.get_program())?;
    let diagnostics = String::from_utf8_lossy(&fs::read(&log).context("read", &log)?).into_owned();
    match (status.success(), diagnostics.is_empty()) {
        (true, _) => Ok(diagnostics),
        (false, true) => {
            Err(failure(target, &format!("{}: {status}", command.get_program().display())))
        }
        (false, false) => Err(failure(target, &diagnostics)),
    }
}

pub(super) fn failure(target: &str, diagnostics: &str) -> Error {
    Error::Tool { action: format!("fetch {target}"), diagnostics: diagnostics.trim_end().into() }
}

//! Messages on stderr, and the escaping of untrusted text in them.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, Write};

use parking_lot::Mutex;
use tracing::Level;

/// `bytes` as one line, with control characters escaped so that it is safe on a terminal.
pub fn printable(bytes: &[u8]) -> String {
    let mut line = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        // Unicode's line separators and bidirectional overrides.
        let is_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() && character != '\t' || is_layout {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// Such as `SIGINT`, or `signal 40` for one without a name.
pub fn signal_name(signal: libc::c_int) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), String::from)
}

/// Makes every line on stderr a JSON object, and adds the events of the run.
pub fn log_as_json() {
    let lines = tracing_subscriber::fmt().json().flatten_event(true).with_target(false);
    lines
        .with_current_span(false)
        .with_span_list(false)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();
}

/// Writes a line of guest output to stderr, which may be a terminal in raw mode or a closed pipe.
pub fn show(line: &str) {
    if tracing::enabled!(Level::INFO) {
        return tracing::info!(source = "guest", "{line}");
    }
    let mut stderr = io::stderr();
    let end = if stderr.is_terminal() { "\r\n" } else { "\n" };
    _ = stderr.write_all([line, end].concat().as_bytes());
}

/// Tells the user what has gone wrong, or why the run ended.
pub fn report(message: &str) {
    if tracing::enabled!(Level::WARN) {
        return tracing::warn!("{message}");
    }
    for line in format!("ptvmm: {message}").lines() {
        show(&printable(line.as_bytes()));
    }
}

/// Reports each distinct warning once, since several recordings may find the same problem.
pub fn warn_once(message: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(message.into()) {
        report(&format!("warning: {message}"));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_become_text() {
        let line = super::printable(b"a\tb \x1b[2J \xc2\x9b \xff \xc3\xa9\r");
        assert_eq!(line, "a\tb \\u{1b}[2J \\u{9b} \u{fffd} \u{e9}\\r");
    }
}

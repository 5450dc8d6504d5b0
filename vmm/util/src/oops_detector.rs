//! Recognizes warnings, oopses and panics in Linux's log.

/// How serious a report is, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// A WARN, or a report of lockdep or a sanitizer.
    Warn,
    /// An oops or a BUG.
    Oops,
    /// A panic, even one that kdump catches.
    Panic,
}

const PREFIXES: [(&str, Severity); 9] = [
    ("Kernel panic - not syncing", Severity::Panic),
    ("BUG: KASAN", Severity::Warn),
    ("BUG: KCSAN", Severity::Warn),
    ("BUG: ", Severity::Oops),
    ("kernel BUG at ", Severity::Oops),
    ("Oops: ", Severity::Oops),
    ("WARNING: ", Severity::Warn),
    ("UBSAN: ", Severity::Warn),
    ("unchecked MSR access error", Severity::Warn),
];

/// A line without printk's timestamp and caller ID.
pub fn message(mut line: &str) -> &str {
    while let Some((_, rest)) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
        line = rest;
    }
    line.trim_start()
}

/// The severity of the report that starts at this line, if one does.
pub fn severity(line: &str) -> Option<Severity> {
    let message = message(line);
    // Every oops has a line with its error code and its number.
    let is_oops = || {
        let code = message.split_once(" [#").and_then(|(before, _)| before.rsplit_once(": "));
        code.is_some_and(|(_, code)| code.len() == 4 && u16::from_str_radix(code, 16).is_ok())
    };
    let known = PREFIXES.iter().find(|it| message.starts_with(it.0)).map(|it| it.1);
    known.or_else(|| is_oops().then_some(Severity::Oops))
}

#[cfg(test)]
mod tests {
    use super::Severity::*;
    use super::*;

    #[test]
    fn lines_get_their_severity() {
        for (line, expected) in [
            ("[    1.5] WARNING: CPU: 0 PID: 1 at pt.c:9", Some(Warn)),
            (
                "[ 1.5][    T1] general protection fault, maybe for address 0x1: 0000 [#1] SMP",
                Some(Oops),
            ),
            ("invalid opcode: 0000 [#1] PREEMPT", Some(Oops)),
            ("Kernel panic - not syncing: sysrq", Some(Panic)),
            ("[ 0.1] Spectre V2 : WARNING: Unprivileged eBPF is enabled", None),
            ("note: a [#1] in text", None),
        ] {
            assert_eq!(severity(line), expected, "{line}");
        }
    }
}

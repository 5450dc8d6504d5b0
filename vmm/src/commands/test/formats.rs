//! The results for programs. The guest's words have been made printable already.

use super::verdict::{Report, Status, Tested};

pub fn tap(report: &Report) -> String {
    let mut text =
        format!("TAP version 13\n1..{}\n", report.tests.len() + usize::from(is_empty(report)));
    for (number, tested) in (1..).zip(&report.tests) {
        let (name, reason) =
            (format!("{number} - {} on {}", tested.name, tested.cpu), reason(tested));
        text += &match tested.status {
            Status::Passed => format!("ok {name}\n"),
            Status::Skipped => format!("ok {name} # SKIP {reason}\n"),
            Status::KnownFailure => {
                format!("not ok {name} # TODO {}\n", tested.known_bug.unwrap_or(reason))
            }
            Status::Failed => {
                // A string of JSON is one of YAML.
                let field = |(label, detail): (&str, &str)| {
                    format!("  {label}: {}\n", serde_json::Value::from(detail))
                };
                format!(
                    "not ok {name}\n  ---\n{}  ...\n",
                    tested.details().map(field).collect::<String>()
                )
            }
        };
    }
    if is_empty(report) {
        text += &format!("not ok {} - {NOTHING_PASSED}\n", report.tests.len() + 1);
    }
    text
}

pub fn junit(report: &Report) -> String {
    let extra = usize::from(is_empty(report));
    let mut text = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n  \
         <testsuite name=\"{}\" tests=\"{}\" failures=\"{}\" errors=\"0\" skipped=\"{}\">\n",
        escaped(&format!("ptvmm test {}", report.kernel.as_deref().unwrap_or_default())),
        report.tests.len() + extra,
        report.failed + extra,
        report.skipped + report.known_failures,
    );
    for tested in &report.tests {
        let (cpu, message) = (escaped(&tested.cpu), escaped(reason(tested)));
        let details = escaped(
            &tested.details().map(|(label, it)| format!("{label}: {it}\n")).collect::<String>(),
        );
        let body = match tested.status {
            Status::Passed => String::new(),
            Status::Skipped => format!("<skipped message=\"{message}\"/>"),
            Status::KnownFailure => {
                format!("<skipped message=\"known failure: {message}\">{details}</skipped>")
            }
            Status::Failed => format!("<failure message=\"{message}\">{details}</failure>"),
        };
        let (name, seconds) = (tested.name, tested.seconds);
        text += &format!(
            "    <testcase classname=\"{cpu}\" name=\"{name}\" time=\"{seconds:.3}\">{body}</testcase>\n"
        );
    }
    if is_empty(report) {
        text += &format!(
            "    <testcase classname=\"suite\" name=\"any\"><failure message=\"{NOTHING_PASSED}\"/></testcase>\n"
        );
    }
    text + "  </testsuite>\n</testsuites>\n"
}

const NOTHING_PASSED: &str = "no test passed";

/// Whether the run fails although no test has.
fn is_empty(report: &Report) -> bool {
    !report.success && report.failed == 0
}

fn reason(tested: &Tested) -> &str {
    tested.reason.as_deref().unwrap_or_default()
}

fn escaped(text: &str) -> String {
    let escape = |character: char| match character {
        '<' | '>' | '&' | '"' => format!("&#{};", u32::from(character)),
        // XML has no way to write these.
        '\0'..'\t' | '\u{B}'..' ' | '\u{FFFE}' | '\u{FFFF}' => char::REPLACEMENT_CHARACTER.into(),
        _ => character.into(),
    };
    text.chars().map(escape).collect()
}

//! What is timed, and the files that it needs.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Result;

/// One line of shell that leaves its result in the file `out`.
pub struct Workload {
    pub name: &'static str,
    pub script: &'static str,
}

pub const WORKLOADS: &[Workload] = &[
    Workload { name: "gzip", script: "gzip -n <words >out" },
    Workload { name: "sha256sum", script: "set -- words words words; sha256sum $@ $@ $@ >out" },
    Workload { name: "sort", script: "sort --parallel=1 -S 64M words >out" },
    Workload { name: "python3", script: "python3 -S count.py >out" },
    Workload { name: "gcc", script: "gcc -O2 -pipe -nostdinc -c program.c -o out" },
    Workload {
        name: "exec",
        script: "i=0; while [ $i -lt 300 ]; do /bin/echo $i; i=$((i + 1)); done >out",
    },
];

pub const DIGEST_OUTPUT: &str = "sha256sum out && rm out";

/// Makes every platform run the same programs in the same way.
pub const ENVIRONMENT: &str = "export PATH=/usr/bin:/bin LC_ALL=C PYTHONHASHSEED=0 \
    PYTHONDONTWRITEBYTECODE=1";

const PYTHON: &str = "\
def collatz(n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps

counts = {}
for line in open('words'):
    for word in line.split():
        counts[word] = counts.get(word, 0) + 1
print(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:100])
print(max(range(1, 10_000), key=collatz))
";

pub fn write_inputs(directory: &Path) -> Result<()> {
    fs::write(directory.join("words"), words())?;
    fs::write(directory.join("count.py"), PYTHON)?;
    fs::write(directory.join("program.c"), program()?)?;
    Ok(())
}

/// About 6 MB of lines, in which some words are much commoner than others.
fn words() -> String {
    const SYLLABLES: [&str; 8] = ["ka", "ren", "to", "mil", "us", "po", "dre", "sa"];
    let mut seed = 1u64;
    let mut text = String::new();
    for word in 0..900_000 {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        for syllable in 0..=seed >> 62 {
            text += SYLLABLES[(seed >> (32 + 3 * syllable)) as usize % 8];
        }
        text.push(if word % 3 == 2 { '\n' } else { ' ' });
    }
    text
}

/// Functions with loops and switches, each a little different. It includes no header.
fn program() -> Result<String> {
    let mut text = String::new();
    for n in 0..30 {
        writeln!(
            text,
            "long f{n}(long *a, int size) {{
                long sum = {n};
                for (int i = 1; i < size; i++) {{
                    for (int j = i; j > 0 && a[j - 1] > a[j] + {n}; j--) {{
                        long t = a[j]; a[j] = a[j - 1]; a[j - 1] = t;
                    }}
                    switch (a[i] % ({n} + 5)) {{
                    case 0: sum += a[i] * {n}; break;
                    case 1: sum ^= a[i - 1] >> 3; break;
                    case 2: sum -= f{}(a, i / 2); break;
                    default: sum = sum * 31 + i;
                    }}
                }}
                return sum;
            }}",
            n / 2
        )?;
    }
    Ok(text)
}

/// The host's files that the workloads open, for a guest that cannot see the host.
pub fn host_files() -> Result<BTreeSet<PathBuf>> {
    const FIND: &str = r#"
        programs="/bin/sh /bin/echo $(gcc -print-prog-name=cc1)"
        for name in gzip sha256sum sort python3 gcc as rm; do
            programs="$programs $(command -v $name)" || { echo "$name is not installed" >&2; exit 1; }
        done
        echo $programs $(ldd $programs | grep -o '/[^ ]* (' | tr -d '(')
        python3 -S -c 'import os, sys
for module in list(sys.modules.values()):
    print(*filter(None, (getattr(module, name, None) for name in ("__file__", "__cached__"))))'
    "#;
    let output =
        Command::new("/bin/sh").args(["-ec", &format!("{ENVIRONMENT}\n{FIND}")]).output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).trim().into());
    }
    let paths = str::from_utf8(&output.stdout)?.split_whitespace().map(PathBuf::from);
    Ok(paths.filter(|path| path.is_file()).collect())
}

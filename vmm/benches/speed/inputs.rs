//! The files that the workloads need.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use images::Cache;

use crate::Result;
use crate::tracing::{cc, on_host};
use crate::workload::ENVIRONMENT;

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

const PERL: &str = r#"
while (<STDIN>) { s/(ka|ren)+/\U$1/g; $count{$_}++ for split }
print "$_ $count{$_}\n" for sort { $count{$b} <=> $count{$a} or $a cmp $b } keys %count;
"#;

const SQL: &str = "
create table t(id integer primary key, kind, name);
with recursive n(i) as (select 1 union all select i + 1 from n where i < 100000)
    insert into t select i, i * 7919 % 1000, printf('%x', i * 2654435761 % 4294967296) from n;
create index by_name on t(name);
select a.kind, count(*), max(b.name) from t a join t b on b.id = a.id * 31 % 100000 group by 1;
";

const LUA: &str = "
local heap, size, seed, sum = {}, 0, 1, 0
local function push(value)
    size = size + 1
    local i = size
    while i > 1 and heap[math.floor(i / 2)] > value do
        heap[i], i = heap[math.floor(i / 2)], math.floor(i / 2)
    end
    heap[i] = value
end
local function pop()
    local least, value, i = heap[1], heap[size], 1
    size = size - 1
    while 2 * i <= size do
        local child = 2 * i < size and heap[2 * i + 1] < heap[2 * i] and 2 * i + 1 or 2 * i
        if heap[child] >= value then break end
        heap[i], i = heap[child], child
    end
    heap[i] = value
    return least
end
for n = 1, 2000000 do
    seed = seed * 16807 % 2147483647
    push(seed)
    if n % 3 == 0 then sum = sum + #tostring(pop()) end
end
print(sum)
";

const TEMPLATES: &str = "
#include <algorithm>
#include <map>
#include <string>
#include <vector>
std::vector<std::string> keys(const std::map<std::string, int> &counts) {
    std::vector<std::string> all;
    for (auto &[key, count] : counts) all.push_back(key + std::to_string(count));
    std::sort(all.begin(), all.end(), [](auto &a, auto &b) { return a.size() < b.size(); });
    return all;
}
";

pub fn write(cache: &Cache, directory: &Path) -> Result<()> {
    let (words, program) = (words(), program()?);
    for (name, text) in [
        ("words", words.as_str()),
        ("count.py", PYTHON),
        ("count.pl", PERL),
        ("query.sql", SQL),
        ("heap.lua", LUA),
        ("program.c", &program),
        ("templates.cc", TEMPLATES),
    ] {
        fs::write(directory.join(name), text)?;
    }
    on_host(
        Command::new("g++")
            .args(["-E", "templates.cc", "-o", "templates.ii"])
            .current_dir(directory),
    );
    for name in ["numeric", "kernel_work", "rounds", "sprawl"] {
        on_host(cc(&format!("speed/{name}.c"), &directory.join(name)).arg("-lm"));
    }

    let packages = cache.packages(&["luajit", "sqlite3", "xz-utils", "zstd"])?;
    for name in ["luajit", "sqlite3", "xz", "zstd"] {
        fs::copy(packages.path("usr/bin").join(name), directory.join(name))?;
        let mut ldd = Command::new("ldd");
        let libraries =
            on_host(ldd.arg(directory.join(name)).env("LD_LIBRARY_PATH", packages.library_path()));
        for library in
            libraries.split_whitespace().map(Path::new).filter(|it| it.starts_with(packages.root()))
        {
            fs::copy(
                library,
                directory.join(library.file_name().ok_or("a library with no name")?),
            )?;
        }
    }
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
pub fn host_files(directory: &Path) -> Result<BTreeSet<PathBuf>> {
    const FIND: &str = r#"
        programs="/bin/sh /bin/echo $(gcc -print-prog-name=cc1) $(g++ -print-prog-name=cc1plus)"
        for name in gzip sha256sum sort python3 perl gcc g++ as rm mkdir; do
            programs="$programs $(command -v $name)" || { echo "$name is not installed" >&2; exit 1; }
        done
        echo $programs $(LD_LIBRARY_PATH=. ldd $programs luajit sqlite3 xz zstd numeric | grep -o '/[^ ]* (' | tr -d '(')
        python3 -S -c 'import os, sys
for module in list(sys.modules.values()):
    print(*filter(None, (getattr(module, name, None) for name in ("__file__", "__cached__"))))'
    "#;
    let output = Command::new("/bin/sh")
        .args(["-ec", &format!("{ENVIRONMENT}\n{FIND}")])
        .current_dir(directory)
        .output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).trim().into());
    }
    let paths = str::from_utf8(&output.stdout)?.split_whitespace().map(PathBuf::from);
    Ok(paths.filter(|path| path.is_file()).collect())
}

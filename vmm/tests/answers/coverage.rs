//! `--lcov`. The judge is gcov, on zlib's `enough.c`.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::Value;

use super::{list, report_with};
use crate::common::{Vm, tools};
use crate::tracing::{RECORD, on_host};

/// One source file of an lcov tracefile.
#[derive(Debug, Default)]
pub struct Coverage {
    pub lines: BTreeMap<u64, u64>,
    pub functions: BTreeMap<String, u64>,
    /// By the line, and sorted, since the compiler may turn a condition round.
    pub branches: BTreeMap<u64, Vec<u64>>,
}

impl Coverage {
    pub fn of(tracefile: &str, name: &str) -> Self {
        let is_wanted =
            |it: &&str| it.lines().any(|it| it.starts_with("SF:") && it.ends_with(name));
        let (record, mut new) =
            (tracefile.split("end_of_record").find(is_wanted).expect(name), Self::default());
        let number = |text: &str| if text == "-" { 0 } else { text.parse().unwrap() };
        for (kind, fields) in record.lines().filter_map(|it| it.split_once(':')) {
            match (kind, &fields.split(',').collect::<Vec<_>>()[..]) {
                ("DA", [line, count]) => _ = new.lines.insert(number(line), number(count)),
                ("FNDA", [count, name]) => {
                    _ = new.functions.insert(name.to_string(), number(count))
                }
                ("BRDA", [line, _, _, count]) => {
                    new.branches.entry(number(line)).or_default().push(number(count))
                }
                _ => {}
            }
        }
        new.branches.values_mut().for_each(|it| it.sort_unstable());
        new
    }

    fn of_gcov(file: &Value) -> Self {
        let (mut new, count) = (Self::default(), |it: &Value| it["count"].as_u64().unwrap());
        for line in list(&file["lines"]) {
            let (number, mut branches) = (
                line["line_number"].as_u64().unwrap(),
                Vec::from_iter(list(&line["branches"]).iter().map(count)),
            );
            branches.sort_unstable();
            new.lines.insert(number, count(line));
            new.branches.extend((!branches.is_empty()).then_some((number, branches)));
        }
        let function = |it: &Value| {
            (it["name"].as_str().unwrap().into(), it["execution_count"].as_u64().unwrap())
        };
        Self { functions: list(&file["functions"]).iter().map(function).collect(), ..new }
    }
}

/// Leaves our counts in `lcov`, and gives gcov's.
fn cover_enough(vm: &Vm) -> Coverage {
    const BUILD: &str = "cc -O0 -g enough.c -o enough; cc -O0 --coverage enough.c -o counted
        ./counted 20 6 9 >/dev/null; gcov --branch-probabilities --json-format --stdout counted-enough.gcda";
    let original = tools(&["zlib1g-dev"]).path("usr/share/doc/zlib1g-dev/examples/enough.c");
    fs::copy(original, vm.dir().join("enough.c")).unwrap();
    let gcov = on_host(Command::new("sh").args(["-ec", BUILD]).current_dir(vm.dir()));
    vm.shell(&format!("{RECORD} record data -e intel_pt//u ./enough 20 6 9")).success();
    assert_eq!(report_with(vm, &["data", "--lcov=lcov"])["decode_errors"], 0);
    Coverage::of_gcov(&serde_json::from_str::<Value>(&gcov).unwrap()["files"][0])
}

#[test]
fn lines_functions_and_branches_have_gcovs_counts() {
    let vm = Vm::shared("6.12");
    let gcov = cover_enough(&vm);
    let ours = Coverage::of(&vm.read("lcov"), "/enough.c");
    assert!(gcov.lines.len() > 200 && gcov.lines.values().any(|&it| it == 0));
    assert_eq!(ours.functions, gcov.functions);
    // We also have the lines of closing braces, and the branches of the compiler's own code.
    let wrong: Vec<_> = gcov
        .lines
        .iter()
        .map(|(line, count)| (line, count, ours.lines.get(line)))
        .filter(|it| it.2 != Some(it.1))
        .collect();
    let [(&line, _, None)] = wrong[..] else { panic!("{wrong:?}") };
    // It compiles to no instruction.
    let text = |line: u64| vm.read("enough.c").lines().nth(line as usize - 1).unwrap().to_owned();
    assert_eq!(text(line), "    va_end(ap);");
    let wrong: Vec<_> = gcov
        .branches
        .iter()
        .map(|(line, counts)| (line, counts, ours.branches.get(line)))
        .filter(|it| it.2 != Some(it.1))
        .collect();
    // The compiler makes two jumps of this check for overflow.
    assert!(wrong.iter().all(|it| text(*it.0).contains("<= (size_t)-1 / n")), "{wrong:?}");
}

#[test]
#[ignore = "slow: make test-all"]
fn genhtml_reads_it() {
    let (vm, lcov) = (Vm::shared("6.12"), tools(&["lcov"]));
    let gcov = cover_enough(&vm);
    let mut genhtml = Command::new("perl");
    genhtml.arg(lcov.path("usr/bin/genhtml")).args([
        "--branch-coverage",
        "--ignore-errors=source",
        "-o",
        "html",
        "own",
    ]);
    let tracefile = vm.read("lcov");
    vm.write(
        "own",
        tracefile.split_inclusive("end_of_record\n").find(|it| it.contains("/enough.c\n")).unwrap(),
    );
    let summary = on_host(genhtml.current_dir(vm.dir()));
    let functions = format!(
        "({} of {} functions)",
        gcov.functions.values().filter(|&&it| it > 0).count(),
        gcov.functions.len()
    );
    assert!(summary.contains(&functions) && summary.contains(" branches)"), "{summary}");
}

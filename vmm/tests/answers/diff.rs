//! `ptvmm diff`.

use std::process::Command;

use serde_json::{Value, json};

use super::{build, frames_in, marked};
use crate::common::{Output, PTVMM, Vm};
use crate::tracing::RECORD;

const SOURCE: &str = "paths.c";

fn diff(vm: &Vm, arguments: &[&str]) -> Output {
    Command::new(PTVMM).arg("diff").args(arguments).current_dir(vm.dir()).output().unwrap().into()
}

#[test]
fn it_sees_through_addresses_and_scheduling_and_finds_the_first_branch() {
    let vm = Vm::shared("7.3").arg("--cpus=2");
    build(&vm, SOURCE, "paths", &["-pthread", "-O0"]);
    vm.shell(&format!(
        "{RECORD} record same -e intel_pt//u ./paths -1
        record again -e intel_pt//u env PADDING=moves-the-stack taskset 1 ./paths -01
        (export LD_BIND_NOW=1; record bound -e intel_pt//u ./paths -1)
        record other -e intel_pt//u ./paths 12500
        record lossy -m,8K -e intel_pt//u taskset 1 chrt --fifo 1 ./paths -1"
    ))
    .success();
    assert!(diff(&vm, &["same", "again", "--comm=paths"]).success().contains("the same path"));
    assert!(diff(&vm, &["same", "bound"]).success().contains("the same path"));

    let output = diff(&vm, &["same", "other", "--json"]).expect_status(1);
    let result: Value = serde_json::from_str(&output.stdout).unwrap();
    let divergence = &result["divergence"];
    assert_eq!(
        frames_in(&divergence["stack"], SOURCE),
        marked(SOURCE, &[("handle", "branch"), ("work", "handle")])
    );
    assert_eq!(
        frames_in(&divergence["next"], SOURCE),
        marked(SOURCE, &[("handle", "go on"), ("handle", "recover")])
    );
    // A round has two calls of the C library, that of `handle`, its branch and its return, and the
    // loop's branch. Before the first come a jump and the loop's branch.
    assert_eq!(divergence["common_branches"], 2 + 6 * 2500 + 4);
    assert_eq!(
        (&result["functions"][0]["name"], &result["functions"][0]["instructions"][0]),
        (&json!("recover"), &json!(0))
    );
    let text = diff(&vm, &["other", "same"]).expect_status(1).stdout;
    assert!(
        text.contains("branch       handle at ") && text.contains("A goes to    handle at "),
        "{text}"
    );

    let with_env = diff(&vm, &["same", "again"]).expect_status(1).stdout;
    assert!(with_env.contains("A has no such thread"), "{with_env}");
    let lossy = diff(&vm, &["lossy", "lossy"]).expect_status(125).stderr;
    assert!(lossy.contains("is incomplete: it has "), "{lossy}");
    assert!(
        diff(&vm, &["same", "other", "--comm=absent"])
            .expect_status(125)
            .stderr
            .contains("no branch")
    );
}

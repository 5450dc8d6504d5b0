//! gdb's recording and its hardware breakpoints.

use super::guest::Guest;
use crate::common::{on_both_kernels, tools};

const COMMANDS: &str = r#"
break *outer
run calls 1
hbreak *finish
record btrace pt
continue
echo == functions\n
record function-call-history 1,20
echo == instructions\n
record instruction-history 1,3
echo == disassembly\n
x/3i outer
echo == back\n
reverse-stepi
x/i $pc
reverse-stepi
x/i $pc
record goto end
record stop
echo == watch\n
watch *(long *)&watched
continue
"#;

fn gdb_records_and_watches(kernel: &str) {
    let packages = tools(&["gdb"]);
    let guest = Guest::new(kernel);
    guest.0.write("commands", COMMANDS);
    let (root, libraries) = (packages.root().display(), packages.library_path());
    let [output] = guest.run([&format!(
        "LD_LIBRARY_PATH={libraries:?} '{root}/usr/bin/gdb' --data-directory='{root}/usr/share/gdb' \
            -nx -batch -x commands ./workload"
    )]);
    let section = |name: &str| -> Vec<&str> {
        let start = output.lines().skip_while(|line| *line != format!("== {name}")).skip(1);
        start.take_while(|line| !line.starts_with("== ")).collect()
    };
    let functions: Vec<_> =
        section("functions").iter().map(|it| it.split_once('\t').unwrap().1).collect();
    let expected =
        "outer middle leaf middle leaf middle outer calls in_library@plt in_library calls";
    assert_eq!(functions.join(" "), expected);

    let text =
        |name| section(name).iter().map(|it| it.rsplit_once(">:").unwrap().1).collect::<Vec<_>>();
    assert_eq!((text("instructions").len(), text("instructions")), (3, text("disassembly")));

    let back: Vec<_> = section("back").into_iter().filter(|line| line.starts_with("=>")).collect();
    assert!(back[0].contains("call") && back[0].ends_with("<finish>"), "{back:?}");
    assert!(back[1].contains("<in_library+") && back[1].contains("ret"), "{back:?}");

    let watch = section("watch").join("\n");
    assert!(watch.starts_with("Hardware watchpoint"), "{watch}");
    assert!(
        watch.contains("Old value = 0\nNew value = 42") && watch.ends_with("in finish ()"),
        "{watch}"
    );
}

on_both_kernels!(old: gdb_records_and_watches);

//! The modules of `vmm/src` depend on each other only as `docs/architecture.md` says.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|it| sources(it.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")],
    }
}

#[test]
fn each_module_uses_only_those_after_it() {
    let vmm = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(vmm.join("../docs/architecture.md")).unwrap();
    let table = page.split("\n## ").find(|it| it.starts_with("Modules of vmm")).unwrap();
    let modules: Vec<_> =
        table.lines().filter_map(|row| row.strip_prefix("| `")?.split('`').next()).collect();

    let library = fs::read_to_string(vmm.join("src/lib.rs")).unwrap();
    let declared = library.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    let mut listed = modules.clone();
    listed.sort();
    assert_eq!(listed, declared.collect::<Vec<_>>());

    for (index, module) in modules.iter().enumerate() {
        for file in sources(vmm.join("src").join(module)) {
            let text = fs::read_to_string(&file).unwrap();
            for path in text.split("crate::").skip(1) {
                let end =
                    if path.starts_with('{') { path.find('}') } else { path.find([':', ';', ' ']) };
                let names = path[..end.unwrap()].split(['{', ',', ' ', '\n']);
                let mut used = names.filter_map(|it| it.split(':').next());
                assert_eq!(used.find(|it| modules[..index].contains(it)), None, "{file:?}");
            }
        }
    }
}

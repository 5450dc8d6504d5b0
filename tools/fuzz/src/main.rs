//! Under `cargo fuzz`, fuzzes the target in `TARGET`. Otherwise `fuzz DIRECTORY` makes a corpus for each there.

#![cfg_attr(fuzzing, no_main)]

use ptvmm_fuzz::TARGETS;

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static NAME: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| std::env::var("TARGET").unwrap_or_default());
    (TARGETS.iter().find(|it| it.name == *NAME).expect("TARGET names a target").run)(bytes);
});

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let root = std::path::PathBuf::from(std::env::args_os().nth(1).expect("a directory"));
    for target in TARGETS {
        let corpus = root.join(target.name);
        std::fs::create_dir_all(&corpus)?;
        for (index, seed) in (target.seeds)().into_iter().enumerate() {
            std::fs::write(corpus.join(format!("seed-{index}")), seed)?;
        }
    }
    Ok(())
}

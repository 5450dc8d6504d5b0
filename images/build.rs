//! Builds the guest's init and the kernel suite as static programs, for `initramfs.rs` to embed.
//!
//! Stable Cargo cannot depend on a binary, nor link one package statically, so this runs a second
//! Cargo with a target directory of its own.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const PROFILE: &str = "init";
const SOURCES: [&str; 7] =
    ["init", "protocol", "../fuse", "../guest-tests/suite", "../pt/src", "../sync", "../x86/src"];

fn main() {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"));
    let (target, target_directory) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    let status = Command::new(variable("CARGO"))
        .args([
            "build",
            "--package",
            "ptvmm-init",
            "--package",
            "ptvmm-suite",
            "--profile",
            PROFILE,
        ])
        // With an explicit target, the flags below do not reach build scripts.
        .arg("--target")
        .arg(&target)
        .arg("--target-dir")
        .arg(&target_directory)
        .env("CARGO_BUILD_BUILD_DIR", &target_directory)
        // These replace the user's flags, which may name instructions that the guest lacks.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        // Under `cargo clippy` this names clippy, which checks them as workspace members.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run Cargo");
    assert!(status.success(), "cannot build the guest's programs");

    let programs = target_directory.join(target).join(PROFILE);
    println!("cargo::rustc-env=PTVMM_GUEST_PROGRAMS={}", programs.display());
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
}

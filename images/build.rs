//! Builds the guest's init as a static program, for `initramfs.rs` to embed.
//!
//! Stable Cargo cannot depend on a binary, nor link one package statically, so this runs a second
//! Cargo with a target directory of its own.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const PROFILE: &str = "init";

fn main() {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}"));
    let (target, target_directory) = (variable("TARGET"), PathBuf::from(variable("OUT_DIR")));
    let status = Command::new(variable("CARGO"))
        .args(["build", "--manifest-path", "init/Cargo.toml", "--profile", PROFILE])
        // With an explicit target, the flags below do not reach build scripts.
        .arg("--target")
        .arg(&target)
        .arg("--target-dir")
        .arg(&target_directory)
        .env("CARGO_BUILD_BUILD_DIR", &target_directory)
        // These replace the user's flags, which may name instructions that the guest lacks.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        // Under `cargo clippy` this names clippy, which checks the init as a workspace member.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run Cargo");
    assert!(status.success(), "cannot build the guest's init");

    let init = target_directory.join(target).join(PROFILE).join("ptvmm-init");
    println!("cargo::rustc-env=PTVMM_INIT={}", init.display());
    println!("cargo::rerun-if-changed=init");
    println!("cargo::rerun-if-changed=protocol");
}

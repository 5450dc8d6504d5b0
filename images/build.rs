//! Builds the guest's init and the kernel suite, which `src/initramfs` embeds.
//!
//! They are linked statically if the host has a static C library. Otherwise, as on Fedora, the
//! host's shared libraries are embedded with them.
//!
//! Stable Cargo can neither depend on a binary nor link a single package statically, so this runs a
//! second Cargo with its own target directory.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const PROFILE: &str = "init";
/// The sources of those programs. Each must exist, or Cargo reruns this script at every build.
const SOURCES: [&str; 8] = [
    "init",
    "protocol",
    "../flow",
    "../fuse",
    "../guest-tests/suite",
    "../perf_host/src",
    "../pt/src",
    "../x86/src",
];
/// Where the initramfs keeps the shared libraries, separate from any that perf brings.
const LIBRARY_DIRECTORY: &str = "/ptvmm-lib";
/// The first is the dynamic loader.
const LIBRARIES: [&str; 3] = ["ld-linux-x86-64.so.2", "libc.so.6", "libgcc_s.so.1"];

/// Where the linker would find a library.
fn find_library(name: &str) -> Option<PathBuf> {
    let output = Command::new("cc").arg(format!("-print-file-name={name}")).output();
    let path = PathBuf::from(String::from_utf8(output.expect("cannot run cc").stdout).ok()?.trim());
    path.is_absolute().then_some(path)
}

fn main() {
    let is_static = find_library("libc.a").is_some();
    let linking = if is_static {
        "-Ctarget-feature=+crt-static".into()
    } else {
        let loader = format!("--dynamic-linker={LIBRARY_DIRECTORY}/{}", LIBRARIES[0]);
        format!("-Clink-arg=-Wl,{loader},--disable-new-dtags,-rpath={LIBRARY_DIRECTORY}")
    };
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
        .env("CARGO_ENCODED_RUSTFLAGS", linking + "\x1f-Crelocation-model=static")
        // Under `cargo clippy` this names clippy, which checks them as workspace members.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run Cargo");
    assert!(status.success(), "cannot build the guest's programs");

    let programs = target_directory.join(target).join(PROFILE);
    println!("cargo::rustc-env=PTVMM_GUEST_PROGRAMS={}", programs.display());
    let embed = |name: &&str| {
        let path = find_library(name).unwrap_or_else(|| panic!("cc finds no {name}"));
        format!("(\"{LIBRARY_DIRECTORY}/{name}\", include_bytes!({path:?})),")
    };
    let libraries: String = LIBRARIES.iter().filter(|_| !is_static).map(embed).collect();
    fs::write(programs.join("libraries.rs"), format!("&[{libraries}]")).expect("cannot write");
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
}

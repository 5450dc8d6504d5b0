//! The guest's file systems: the host's, with the guest's own over the places where programs write.

use std::ffi::{CStr, CString, OsStr};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use protocol::{BUILD_ID_TAG, CWD_TAG, Mounts, ROOT_TAG};
use rustix::fs::{major, minor};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_move};

use crate::error::{Doing, Result};

pub const NEW_ROOT: &str = "/host";
/// The host's files show through these, and the guest's changes stay in its memory.
const OVERLAID: [&str; 3] = ["/etc", "/var", "/tmp"];
const OVERLAY_STORE: &str = "/run/ptvmm";

/// What it takes to find the port, in the initramfs.
pub fn mount_early() -> Result<()> {
    mount("devtmpfs", "/dev", c"")?;
    mount("sysfs", "/sys", c"")
}

/// Makes the host's files the root, and enters the working directory.
pub fn enter_host_root(mounts: &Mounts) -> Result<()> {
    let directory = Path::new(OsStr::from_bytes(&mounts.directory));
    // Mounted last, a working directory of `/` would hide everything else.
    let works_in_root = directory == Path::new("/");
    if works_in_root {
        mount_share(CWD_TAG, Path::new(NEW_ROOT), MountFlags::empty())?;
    } else {
        mount_share(ROOT_TAG, Path::new(NEW_ROOT), MountFlags::RDONLY)?;
    }
    switch_root().doing("switch to the host's root")?;
    mount_kernel_file_systems()?;
    hasten_write_back();
    for directory in OVERLAID {
        overlay(directory)?;
    }
    if let Some(cache) = &mounts.build_id_cache {
        mount_share(BUILD_ID_TAG, Path::new(OsStr::from_bytes(cache)), MountFlags::empty())?;
    }
    if !works_in_root && mounts.shares_directory() {
        mount_share(CWD_TAG, directory, MountFlags::empty())?;
    }
    for (tag, path) in &mounts.shares {
        mount_share(tag, Path::new(OsStr::from_bytes(path)), MountFlags::empty())?;
    }
    std::env::set_current_dir(directory).doing(format_args!("enter {}", directory.display()))
}

/// Writes what the command has left in the page cache to the host.
pub fn sync() {
    rustix::fs::sync();
}

pub fn switch_root() -> rustix::io::Result<()> {
    rustix::process::chdir(NEW_ROOT)?;
    mount_move("/dev", "dev")?;
    mount_move("/sys", "sys")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")
}

fn mount_kernel_file_systems() -> Result<()> {
    mount("proc", "/proc", c"")?;
    mount("devpts", "/dev/pts", c"ptmxmode=0666")?;
    mount("tmpfs", "/dev/shm", c"")?;
    mount("tmpfs", "/run", c"mode=0755")?;
    // The directories exist only if the kernel has these.
    for (kind, target) in [("tracefs", "/sys/kernel/tracing"), ("debugfs", "/sys/kernel/debug")] {
        if Path::new(target).exists() {
            mount(kind, target, c"")?;
        }
    }
    for (link, target) in
        [("/dev/fd", "/proc/self/fd"), ("/dev/stdin", "fd/0"), ("/dev/stderr", "fd/2")]
    {
        symlink(target, link).doing(format_args!("create {link}"))?;
    }
    Ok(())
}

/// Lets a write to a file that stays open reach the host in two seconds, not thirty-five.
fn hasten_write_back() {
    for setting in ["dirty_expire_centisecs", "dirty_writeback_centisecs"] {
        // A kernel without sysctls is only slower.
        _ = fs::write(format!("/proc/sys/vm/{setting}"), "100");
    }
}

fn overlay(target: &str) -> Result<()> {
    let Ok(lower) = fs::metadata(target) else { return Ok(()) };
    let [upper, work] = ["upper", "work"].map(|part| format!("{OVERLAY_STORE}{target}/{part}"));
    // The overlay's top directory takes its mode from the upper one.
    fs::create_dir_all(&upper)
        .and_then(|()| fs::set_permissions(&upper, lower.permissions()))
        .and_then(|()| fs::create_dir(&work))
        .doing(format_args!("prepare the overlay on {target}"))?;
    let options = format!("lowerdir={target},upperdir={upper},workdir={work}");
    mount("overlay", target, &CString::new(options).expect("the paths are constants"))
}

pub fn mount(kind: &str, target: &str, options: &CStr) -> Result<()> {
    mount_source(kind, kind, Path::new(target), MountFlags::empty(), options)
}

fn mount_share(tag: &str, target: &Path, flags: MountFlags) -> Result<()> {
    mount_source(tag, "virtiofs", target, flags, c"")?;
    if !flags.contains(MountFlags::RDONLY) {
        allow_bursts_of_writes(target);
    }
    Ok(())
}

/// Linux lets a FUSE mount have a hundredth of all dirty pages, and none at first. perf would sleep
/// in the middle of emptying its buffer, and lose trace.
fn allow_bursts_of_writes(share: &Path) {
    let Ok(device) = fs::metadata(share).map(|it| it.dev()) else { return };
    let settings = format!("/sys/class/bdi/{}:{}", major(device), minor(device));
    for (setting, percent) in [("max_ratio", "25"), ("min_ratio", "10")] {
        // A share without them is only slower.
        _ = fs::write(format!("{settings}/{setting}"), percent);
    }
}

fn mount_source(
    source: &str,
    kind: &str,
    target: &Path,
    flags: MountFlags,
    options: &CStr,
) -> Result<()> {
    fs::create_dir_all(target).doing(format_args!("create {}", target.display()))?;
    match rustix::mount::mount(source, target, kind, flags, options) {
        Err(Errno::NODEV) => Err(format!("this kernel lacks {kind}; see `ptvmm image config`")),
        result => result.doing(format_args!("mount {kind} on {}", target.display())),
    }
}

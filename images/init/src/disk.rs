//! Starts the system on a disk, as a distribution's initramfs would.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::error::{Doing, Result};
use crate::mounts::{self, NEW_ROOT};

/// The argument with which this program [watches the power button](watch_power_button).
pub const WATCH: &str = "watch-power-button";

/// A system acts on the button itself if it has one file of each list, for either set.
const BUTTON_HANDLERS: [&[&[&str]]; 2] = [
    &[&["/usr/sbin/acpid"]],
    &[
        &["/lib/systemd/systemd-logind"],
        &["/lib/systemd/systemd-udevd"],
        &["/usr/bin/dbus-daemon", "/usr/bin/dbus-broker"],
    ],
];

pub fn boot() -> Result<()> {
    mounts::mount("proc", "/proc", c"")?;
    let command_line = fs::read_to_string("/proc/cmdline").doing("read the command line")?;
    let last = |key| command_line.split_whitespace().rev().find_map(|word| word.strip_prefix(key));
    let init = last("init=").unwrap_or("/sbin/init");
    let mode = command_line.split_whitespace().rfind(|&word| word == "ro" || word == "rw");
    let flags = if mode == Some("ro") { MountFlags::RDONLY } else { MountFlags::empty() };
    let options = CString::new(last("rootflags=").unwrap_or("")).doing("read rootflags=")?;

    let known = fs::read_to_string("/proc/filesystems").doing("list the file systems")?;
    // ext4 takes what its forerunners do, and they would complain of what it needs.
    let mut kinds: Vec<_> = known.lines().filter_map(|line| line.strip_prefix('\t')).collect();
    kinds.sort_by_key(|&kind| kind != "ext4");
    fs::create_dir(NEW_ROOT).doing("make a mount point")?;
    let has_system = |device: &String| {
        let mounts = |kind: &&str| {
            mount(device, NEW_ROOT, *kind, flags | MountFlags::SILENT, &*options).is_ok()
        };
        kinds.iter().any(mounts)
            && (Path::new(&format!("{NEW_ROOT}{init}")).symlink_metadata().is_ok()
                || unmount(NEW_ROOT, UnmountFlags::empty()).is_err())
    };
    let root = last("root=").unwrap_or("/dev/vda");
    let partitions =
        (1..=128).map(|number| format!("{root}{number}")).filter(|it| Path::new(it).exists());
    if ![root.to_owned()].into_iter().chain(partitions).any(|it| has_system(&it)) {
        let kinds = kinds.join(", ");
        return Err(format!(
            "found no {init} on {root} or its partitions, in {kinds}; \
             give root=/dev/NAME or init= in --cmdline, or the system's own --initramfs"
        ));
    }

    for directory in ["dev", "sys", "proc"] {
        _ = fs::create_dir(Path::new(NEW_ROOT).join(directory));
    }
    rustix::mount::mount_move("/proc", format!("{NEW_ROOT}/proc")).doing("move /proc")?;
    mounts::move_early_mounts().doing("move /dev and /sys")?;
    // It starts here, where any libraries of this program are. The @ keeps systemd from waiting for it.
    _ = Command::new("/init")
        .arg0("@ptvmm-init")
        .arg(WATCH)
        .current_dir(NEW_ROOT)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    mounts::enter_new_root().doing("switch to the disk")?;
    Err(Command::new(init).args(std::env::args_os().skip(1)).exec())
        .doing(format_args!("start {init}"))
}

/// For a system that would ignore the button. It is the machine's only input device.
pub fn watch_power_button() {
    const EVENT_SIZE: usize = 24;
    let has_any = |files: &&[&str]| files.iter().any(|file| Path::new(file).exists());
    let has_handler = || BUTTON_HANDLERS.iter().any(|handler| handler.iter().all(has_any));
    if rustix::process::chroot(".").is_err() || has_handler() {
        return;
    }
    if let Ok(mut button) = File::open("/dev/input/event0") {
        while button.read_exact(&mut [0; EVENT_SIZE]).is_ok()
            && !Command::new("/sbin/poweroff").status().is_ok_and(|status| status.success())
        {
        }
    }
}

//! Mounts the root file system from a disk and execs its init, as a distribution's initramfs would.

use std::ffi::CString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::error::{Context, Result};
use crate::power_button;
use crate::setup::mounts::{self, NEW_ROOT};

pub fn boot() -> Result<()> {
    mounts::mount("proc", "/proc", c"")?;
    let command_line = fs::read_to_string("/proc/cmdline").context("read the command line")?;
    let last = |key| command_line.split_whitespace().rev().find_map(|word| word.strip_prefix(key));
    let init = last("init=").unwrap_or("/sbin/init");
    let mode = command_line.split_whitespace().rfind(|&word| word == "ro" || word == "rw");
    let flags = if mode == Some("ro") { MountFlags::RDONLY } else { MountFlags::empty() };
    let options = CString::new(last("rootflags=").unwrap_or("")).context("read rootflags=")?;

    let known = fs::read_to_string("/proc/filesystems").context("list the file systems")?;
    // Try ext4 first: it mounts ext2 and ext3 too, while their drivers would log errors about its
    // features.
    let mut fs_types: Vec<_> = known.lines().filter_map(|line| line.strip_prefix('\t')).collect();
    fs_types.sort_by_key(|&fs_type| fs_type != "ext4");
    fs::create_dir(NEW_ROOT).context("make a mount point")?;
    let try_root = |device: &String| {
        let mounts = |fs_type: &&str| {
            mount(device, NEW_ROOT, *fs_type, flags | MountFlags::SILENT, &*options).is_ok()
        };
        fs_types.iter().any(mounts)
            && (Path::new(&format!("{NEW_ROOT}{init}")).symlink_metadata().is_ok()
                || unmount(NEW_ROOT, UnmountFlags::empty()).is_err())
    };
    let root = last("root=").unwrap_or("/dev/vda");
    let partitions =
        (1..=128).map(|number| format!("{root}{number}")).filter(|it| Path::new(it).exists());
    if ![root.to_owned()].into_iter().chain(partitions).any(|it| try_root(&it)) {
        let fs_types = fs_types.join(", ");
        return Err(format!(
            "found no {init} on {root} or its partitions, in {fs_types}; \
             give root=/dev/NAME or init= in --cmdline, or the system's own --initramfs"
        ));
    }

    for directory in ["dev", "sys", "proc"] {
        _ = fs::create_dir(Path::new(NEW_ROOT).join(directory));
    }
    rustix::mount::mount_move("/proc", format!("{NEW_ROOT}/proc")).context("move /proc")?;
    mounts::move_early_mounts().context("move /dev and /sys")?;
    // Spawn the watcher before the root changes, while this program's libraries are reachable. The
    // @ tells systemd not to kill it or wait for it at shutdown.
    _ = Command::new("/init")
        .arg0("@ptvmm-init")
        .arg(power_button::ARGUMENT)
        .current_dir(NEW_ROOT)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    mounts::enter_new_root().context("switch to the disk")?;
    Err(Command::new(init).args(std::env::args_os().skip(1)).exec())
        .context(format_args!("start {init}"))
}

//! Builds the guest's root file system from the host's shares and the kernel's pseudo file systems.
//!
//! The shares are mounted in the initramfs, and subtrees of them are bind-mounted into the new
//! root.

use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use protocol::{CACHED_TAG, MountKind, Mounts, ROOT_TAG};
use rustix::fs::{major, minor};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_bind, mount_move, mount_remount};

use super::modules;
use crate::agent;
use crate::error::{Context, Result};

pub const NEW_ROOT: &str = "/host";
const ROOT_SHARE: &str = "/shares/root";
const CACHED_SHARE: &str = "/shares/cached";
/// A tmpfs for the upper and work directories of all overlays.
const OVERLAY_LAYERS: &str = "/layers";

/// The roots of the shares that have an agent.
static SHARES: OnceLock<Vec<File>> = OnceLock::new();

/// Mounts `/dev` and `/sys` in the initramfs, which the search for the console port needs.
pub fn mount_early() -> Result<()> {
    mount("devtmpfs", "/dev", c"")?;
    mount("sysfs", "/sys", c"")
}

/// Mounts the host's files, switches to them as the root, and enters the working directory.
pub fn enter_host_root(mounts: &Mounts) -> Result<()> {
    if mounts.has_overlay() {
        modules::load_overlay()?;
        mount("tmpfs", OVERLAY_LAYERS, c"")?;
    }
    let mut shares = vec![mount_share(ROOT_TAG, ROOT_SHARE.as_ref())?];
    mount_source(CACHED_TAG, "virtiofs", CACHED_SHARE.as_ref(), MountFlags::RDONLY, c"")?;
    let mut mount_one = |index: usize, path: &Path, contents: &MountKind| {
        let target = join_under(NEW_ROOT, path);
        match contents {
            MountKind::ReadOnly => {
                bind(&join_under(ROOT_SHARE, path), &target).and_then(|()| make_read_only(&target))
            }
            MountKind::Writable => bind(&join_under(ROOT_SHARE, path), &target),
            MountKind::Cached => bind(&join_under(CACHED_SHARE, path), &target),
            MountKind::Overlay => overlay(index, &join_under(CACHED_SHARE, path), &target),
            MountKind::Empty => mount_source("tmpfs", "tmpfs", &target, MountFlags::empty(), c""),
            MountKind::Share(tag) => {
                // The agent keeps a mount of its own, so that the command can unmount this one.
                let source = PathBuf::from(format!("/shares/{index}"));
                shares.push(mount_share(tag, &source)?);
                bind(&source, &target)
            }
        }
    };
    mount_one(0, "/".as_ref(), &mounts.root)?;
    mount_pseudo_file_systems()?;
    for (index, (path, contents)) in (1..).zip(&mounts.list) {
        mount_one(index, as_path(path), contents)?;
    }
    enter_new_root().context("switch to the host's root")?;
    shorten_writeback_delay();
    let shares = SHARES.get_or_init(|| shares);
    shares.iter().for_each(raise_dirty_ratio);
    agent::start(shares);
    mounts.modprobe.iter().for_each(|modprobe| modules::load_on_demand(modprobe));
    let directory = as_path(&mounts.directory);
    std::env::set_current_dir(directory).context(format_args!("enter {}", directory.display()))
}

/// Makes the guest's own mounts read-only. Call it once the init has created its files there.
pub fn remount_read_only(mounts: &Mounts) -> Result<()> {
    mounts.read_only.iter().try_for_each(|path| make_read_only(as_path(path)))
}

/// Writes all dirty pages back to the host, and tells the host so.
pub fn sync() {
    rustix::fs::sync();
    SHARES.get().into_iter().flatten().for_each(agent::report_finished);
}

pub fn move_early_mounts() -> rustix::io::Result<()> {
    ["/dev", "/sys"].into_iter().try_for_each(|it| mount_move(it, format!("{NEW_ROOT}{it}")))
}

pub fn enter_new_root() -> rustix::io::Result<()> {
    rustix::process::chdir(NEW_ROOT)?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")
}

fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn join_under(top: &str, path: &Path) -> PathBuf {
    Path::new(top).join(path.strip_prefix("/").unwrap_or(path))
}

fn mount_pseudo_file_systems() -> Result<()> {
    move_early_mounts().context("move /dev and /sys")?;
    let in_root = |path| format!("{NEW_ROOT}{path}");
    mount("proc", &in_root("/proc"), c"")?;
    mount("devpts", &in_root("/dev/pts"), c"ptmxmode=0666")?;
    mount("tmpfs", &in_root("/run"), c"mode=0755")?;
    // The directories exist only if the kernel has these.
    for (kind, target) in [
        ("tracefs", "/sys/kernel/tracing"),
        ("debugfs", "/sys/kernel/debug"),
        ("cgroup2", "/sys/fs/cgroup"),
    ] {
        if Path::new(&in_root(target)).exists() {
            mount(kind, &in_root(target), c"")?;
        }
    }
    for (link, target) in
        [("/dev/fd", "/proc/self/fd"), ("/dev/stdin", "fd/0"), ("/dev/stderr", "fd/2")]
    {
        symlink(target, in_root(link)).context(format_args!("create {link}"))?;
    }
    Ok(())
}

/// Makes a write to a file that stays open reach the host within two seconds instead of 35.
fn shorten_writeback_delay() {
    for setting in ["dirty_expire_centisecs", "dirty_writeback_centisecs"] {
        // A kernel without sysctls is only slower.
        _ = fs::write(format!("/proc/sys/vm/{setting}"), "100");
    }
}

fn overlay(index: usize, lower: &Path, target: &Path) -> Result<()> {
    let [link, upper, work] =
        ["lower", "upper", "work"].map(|it| format!("{OVERLAY_LAYERS}/{index}-{it}"));
    // The link keeps the path's commas and colons out of the options. The overlay's top directory
    // takes its mode from the upper one.
    symlink(lower, &link)
        .and_then(|()| fs::create_dir(&work))
        .and_then(|()| fs::create_dir(&upper))
        .and_then(|()| fs::set_permissions(&upper, fs::metadata(lower)?.permissions()))
        .context(format_args!("prepare the overlay on {}", target.display()))?;
    let options = format!("lowerdir={link},upperdir={upper},workdir={work}");
    let options = CString::new(options).expect("the paths have no null byte");
    mount_source("overlay", "overlay", target, MountFlags::empty(), &options)
}

fn bind(source: &Path, target: &Path) -> Result<()> {
    create_mount_point(target)?;
    mount_bind(source, target).context(format_args!("mount {}", target.display()))
}

fn make_read_only(mount: &Path) -> Result<()> {
    mount_remount(mount, MountFlags::BIND | MountFlags::RDONLY, c"")
        .context(format_args!("make {} read-only", mount.display()))
}

fn create_mount_point(target: &Path) -> Result<()> {
    if target.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(target).context(format_args!("create {}", target.display()))
}

pub fn mount(kind: &str, target: &str, options: &CStr) -> Result<()> {
    mount_source(kind, kind, Path::new(target), MountFlags::empty(), options)
}

fn mount_share(tag: &str, target: &Path) -> Result<File> {
    mount_source(tag, "virtiofs", target, MountFlags::empty(), c"")?;
    File::open(target).context(format_args!("open the share {tag}"))
}

/// Raises the share's quota of dirty pages. Linux gives a FUSE mount 1% and no minimum, so perf
/// would be throttled while it drains its buffer, and lose trace.
fn raise_dirty_ratio(share: &File) {
    let Ok(device) = share.metadata().map(|it| it.dev()) else { return };
    let settings = format!("/sys/class/bdi/{}:{}", major(device), minor(device));
    for (setting, percent) in [("max_ratio", "25"), ("min_ratio", "10")] {
        // If this fails, the share is only slower.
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
    create_mount_point(target)?;
    match rustix::mount::mount(source, target, kind, flags, options) {
        Err(Errno::NODEV) => Err(format!("this kernel lacks {kind}; see `ptvmm image config`")),
        result => result.context(format_args!("mount {kind} on {}", target.display())),
    }
}

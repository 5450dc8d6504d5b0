//! Loads the modules in the initramfs, and sets up on-demand loading of the others.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::error::{Context, Result};

/// Loads every module except overlayfs, which few runs need.
pub fn load_all() -> Result<()> {
    load_matching(|path| !path.as_os_str().as_encoded_bytes().ends_with(b"-overlay.ko"))
}

pub fn load_overlay() -> Result<()> {
    load_matching(|_| true)
}

/// Makes the kernel run `modprobe` for missing modules. This does nothing without `CONFIG_MODULES`.
pub fn load_on_demand(modprobe: &[u8]) {
    _ = fs::write("/proc/sys/kernel/modprobe", modprobe);
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let devices = fs::read_to_string(format!("/lib/modules/{release}/modules.devname"));
    devices.unwrap_or_default().lines().for_each(|line| _ = make_device(line));
}

/// Creates a device node that loads its driver when opened, from a `modules.devname` line such as
/// `loop loop-control c10:237`.
fn make_device(line: &str) -> Option<()> {
    let [_, name, number] = line.split(' ').collect::<Vec<_>>().try_into().ok()?;
    let (major, minor) = number.get(1..)?.split_once(':')?;
    let kind =
        if number.starts_with('b') { FileType::BlockDevice } else { FileType::CharacterDevice };
    let (path, device) =
        (Path::new("/dev").join(name), makedev(major.parse().ok()?, minor.parse().ok()?));
    fs::create_dir_all(path.parent()?).ok()?;
    mknodat(CWD, path, kind, Mode::RUSR | Mode::WUSR, device).ok()
}

fn load_matching(is_wanted: impl Fn(&PathBuf) -> bool) -> Result<()> {
    let mut paths: Vec<_> = fs::read_dir(protocol::MODULE_DIRECTORY)
        .and_then(|files| files.map(|file| Ok(file?.path())).collect())
        .context("list the modules")?;
    paths.retain(is_wanted);
    paths.sort();
    paths.iter().try_for_each(|path| load(path).context(format_args!("load {}", path.display())))
}

fn load(path: &Path) -> io::Result<()> {
    match rustix::system::finit_module(File::open(path)?, c"", 0) {
        // A shared dependency may be in the initramfs twice.
        Ok(()) | Err(rustix::io::Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    // Free the memory, since the initramfs is never unmounted.
    fs::remove_file(path)
}

//! Reports missing virtio drivers from inside the guest, for a kernel whose configuration the host
//! could not check.

use std::path::Path;

use crate::error::Result;

/// Each driver's Kconfig option, and a sysfs path that exists if it is loaded.
const DRIVERS: [(&str, &str); 3] = [
    ("CONFIG_VIRTIO_PCI", "/sys/bus/pci/drivers/virtio-pci"),
    ("CONFIG_VIRTIO_CONSOLE", "/sys/class/virtio-ports"),
    ("CONFIG_VIRTIO_FS", "/sys/bus/virtio/drivers/virtiofs"),
];

/// Checks the drivers that the console port needs.
pub fn require_port() -> Result<()> {
    require(2)
}

pub fn require_all() -> Result<()> {
    require(DRIVERS.len())
}

/// Fails if any of the first `count` drivers is missing. The message lists all missing drivers.
fn require(count: usize) -> Result<()> {
    let is_missing = |driver: &&(&str, &str)| !Path::new(driver.1).exists();
    if !DRIVERS.iter().take(count).any(|it| is_missing(&it)) {
        return Ok(());
    }
    let missing: Vec<_> = DRIVERS.iter().filter(is_missing).map(|it| it.0).collect();
    Err(format!(
        "this kernel lacks {}, built in or as modules where ptvmm finds them; see `ptvmm image config`",
        missing.join(", ")
    ))
}

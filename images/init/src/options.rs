//! Names what the kernel lacks, for one whose configuration the host could not read.

use std::path::Path;

use crate::error::Result;

/// Each option, and a file that shows it.
const DRIVERS: [(&str, &str); 3] = [
    ("CONFIG_VIRTIO_PCI", "/sys/bus/pci/drivers/virtio-pci"),
    ("CONFIG_VIRTIO_CONSOLE", "/sys/class/virtio-ports"),
    ("CONFIG_VIRTIO_FS", "/sys/bus/virtio/drivers/virtiofs"),
];

pub fn require_port() -> Result<()> {
    require(2)
}

pub fn require_all() -> Result<()> {
    require(DRIVERS.len())
}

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

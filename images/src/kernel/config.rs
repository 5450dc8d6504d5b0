//! The Kconfig options that ptvmm needs, and the check of a `.config` against them.

/// The options as a Kconfig fragment, for `make` to merge.
pub const KERNEL_CONFIG: &str = include_str!("ptvmm.config");

/// What a kernel will be used for. The value is how many sections of [`KERNEL_CONFIG`] that
/// requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Booting into an initramfs, with a serial console.
    Boot = 1,
    /// Running a command on the host's files.
    Command = 2,
}

/// The options that `config`, the text of a `.config`, lacks.
pub(crate) fn missing(config: &str, purpose: Purpose) -> Vec<&'static str> {
    let sections = KERNEL_CONFIG.split("\n\n").skip(1).take(purpose as usize);
    let options = sections.flat_map(str::lines).filter_map(|line| line.strip_suffix("=y"));
    let is_set = |option: &str| {
        config.lines().any(|line| matches!(line.strip_prefix(option), Some("=y" | "=m")))
    };
    options.filter(|option| !is_set(option)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_options_required_for_the_purpose_are_reported() {
        let config = KERNEL_CONFIG
            .replace("CONFIG_ACPI=y", "# CONFIG_ACPI is not set")
            .replace("CONFIG_UNIX=y", "")
            .replace("CONFIG_VIRTIO_FS=y", "CONFIG_VIRTIO_FS=m")
            .replace("CONFIG_SMP=y", "");
        assert_eq!(missing(&config, Purpose::Boot), ["CONFIG_ACPI"]);
        assert_eq!(missing(&config, Purpose::Command), ["CONFIG_ACPI", "CONFIG_UNIX"]);
    }
}

//! Hints for error messages: how the host's distribution installs what ptvmm cannot fetch.

use std::fs;

/// Something that a host may lack.
#[derive(Clone, Copy)]
pub(crate) enum Package {
    Kernel,
    Perf,
}

/// The advice for installing `package`, worded to end an error message.
pub(crate) fn install_hint(package: Package) -> String {
    let files = ["/etc/os-release", "/usr/lib/os-release"];
    let release = files.into_iter().find_map(|it| fs::read_to_string(it).ok());
    command_for(&release.unwrap_or_default(), package)
}

fn command_for(os_release: &str, package: Package) -> String {
    let values =
        os_release.lines().filter_map(|it| it.strip_prefix("ID=").or(it.strip_prefix("ID_LIKE=")));
    let mut ids = values.flat_map(|it| it.trim_matches(['"', '\'']).split(' '));
    let known = ids.find_map(|id| match id {
        "debian" => Some(("apt install", "linux-image-cloud-amd64", "linux-perf")),
        "ubuntu" => Some(("apt install", "linux-image-virtual", "linux-tools-generic")),
        "fedora" | "rhel" => Some(("dnf install", "kernel-core kernel-modules", "perf")),
        "arch" => Some(("pacman -S", "linux", "perf")),
        "suse" | "opensuse" => Some(("zypper install", "kernel-default", "perf")),
        _ => None,
    });
    match (known, package) {
        (Some((install, kernel, _)), Package::Kernel) => format!("run `sudo {install} {kernel}`"),
        (Some((install, _, perf)), Package::Perf) => format!("run `sudo {install} {perf}`"),
        (None, Package::Kernel) => "install your distribution's kernel".into(),
        (None, Package::Perf) => "install your distribution's perf".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_derivative_gets_its_parents_command() {
        for (os_release, expected) in [
            ("NAME=Fedora\nVERSION_ID=43\nID=fedora\n", "run `sudo dnf install perf`"),
            ("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"\n", "run `sudo dnf install perf`"),
            ("ID=manjaro\nID_LIKE=arch\n", "run `sudo pacman -S perf`"),
            ("ID=ubuntu\nID_LIKE=debian\n", "run `sudo apt install linux-tools-generic`"),
            ("", "install your distribution's perf"),
        ] {
            assert_eq!(command_for(os_release, Package::Perf), expected);
        }
    }
}

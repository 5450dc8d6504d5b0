//! Kernel releases such as `6.1.0-47-cloud-amd64`, and the versions by which users ask for them.

use std::collections::BTreeSet;

const PACKAGE_PREFIX: &str = "linux-image-";

/// The release in the name of a cloud kernel's package. Metapackages have none.
pub(crate) fn of_package(name: &str) -> Option<&str> {
    let release = name.strip_prefix(PACKAGE_PREFIX)?;
    let version = release.strip_suffix("-cloud-amd64")?;
    (is_version(version) && version.matches('.').count() >= 2).then_some(release)
}

/// Whether `text` starts with `MAJOR.MINOR`, and has only characters that a release can have.
pub(crate) fn is_version(text: &str) -> bool {
    let is_number = |part: &str| part.parse::<u32>().is_ok();
    let mut parts = text.split(['.', '-', '+']);
    text.contains('.')
        && [parts.next(), parts.next()].into_iter().all(|part| part.is_some_and(is_number))
        && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-+".contains(c))
}

/// The newest release that matches `version` in whole components: 6.1 does not match 6.12.
pub(crate) fn newest<'a>(
    releases: impl IntoIterator<Item = &'a str>,
    version: &str,
) -> Option<&'a str> {
    let selected = |release: &&str| {
        let rest = release.strip_prefix(version);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-', '+']))
    };
    releases.into_iter().filter(selected).max_by_key(|release| numbers(release))
}

/// Each `MAJOR.MINOR` among the releases, oldest first.
pub(crate) fn series<'a>(releases: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let pair = |release| numbers(release).first_chunk::<2>().copied();
    let pairs: BTreeSet<_> = releases.into_iter().filter_map(pair).collect();
    pairs.into_iter().map(|[major, minor]| format!("{major}.{minor}")).collect()
}

fn numbers(release: &str) -> Vec<u32> {
    release.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASES: [&str; 4] = [
        "6.1.0-9-cloud-amd64",
        "6.1.0-47-cloud-amd64",
        "6.12.122+deb12-cloud-amd64",
        "6.12.99+deb12-cloud-amd64",
    ];

    #[test]
    fn a_version_selects_the_newest_release_by_whole_components() {
        for (version, expected) in [
            ("6.1", Some(RELEASES[1])),
            ("6.1.0-9", Some(RELEASES[0])),
            ("6.12", Some(RELEASES[2])),
            ("6.12.99", Some(RELEASES[3])),
            (RELEASES[3], Some(RELEASES[3])),
            ("6.1.0-4", None),
            ("6.2", None),
        ] {
            assert_eq!(newest(RELEASES, version), expected, "{version}");
        }
        assert_eq!(series(RELEASES), ["6.1", "6.12"]);
    }

    #[test]
    fn only_signed_cloud_kernels_have_a_release() {
        assert_eq!(of_package("linux-image-6.1.0-47-cloud-amd64"), Some(RELEASES[1]));
        for name in
            ["6.12-cloud-amd64", "cloud-amd64", "6.1.0-47-cloud-amd64-dbg", "6.1.0-47-amd64"]
        {
            assert_eq!(of_package(&format!("linux-image-{name}")), None, "{name}");
        }
    }

    #[test]
    fn file_names_are_not_versions() {
        for name in ["bzImage", "6", "./6.12", "6.12/", "6.img", "vmlinuz-6.12", ""] {
            assert!(!is_version(name), "{name}");
        }
    }
}

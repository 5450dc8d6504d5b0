//! Refuses an output that is also an input or another output, under whatever name.

use std::fs::{self, Metadata};
use std::os::fd::RawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::error::Error;

/// How many symbolic links Linux follows in one path.
const MAX_LINKS: usize = 40;

/// The files and directories that a subcommand is about to use.
#[derive(Default)]
pub struct FileUses(Vec<Use>);

struct Use {
    /// Its name in error messages.
    label: String,
    is_written: bool,
    is_inherited: bool,
    location: Location,
}

impl FileUses {
    /// `role` is the flag, or else a few words such as "the trace".
    pub fn input(&mut self, role: &str, path: &Path) {
        self.add(format!("{role} {path:?}"), path, false, false);
    }

    /// As [`input`](Self::input), for a path that is written, replaced or removed.
    pub fn output(&mut self, role: &str, path: &Path) {
        self.add(format!("{role} {path:?}"), path, true, false);
    }

    /// A recording also takes `PATH.new` and `PATH.old`.
    pub fn recording(&mut self, role: &str, path: &Path) {
        self.output(role, path);
        for extension in ["new", "old"] {
            let other = path.components().as_path().with_added_extension(extension);
            if other.file_name().is_some() {
                self.add(format!("{other:?}, which {role} {path:?} needs,"), &other, true, false);
            }
        }
    }

    /// Stdout and stderr, which may be one file.
    pub fn standard_outputs(&mut self) {
        self.inherited(1, true);
        self.inherited(2, true);
    }

    /// An inherited descriptor. These are not checked against each other.
    pub fn inherited(&mut self, fd: RawFd, is_written: bool) {
        let name = usize::try_from(fd).ok().and_then(|it| ["stdin", "stdout", "stderr"].get(it));
        let label = name.map_or_else(|| format!("descriptor {fd}"), |&name| name.into());
        let path = PathBuf::from(format!("/proc/self/fd/{fd}"));
        if path.metadata().is_ok_and(|it| it.is_file() || it.file_type().is_block_device()) {
            self.add(label, &path, is_written, true);
        }
    }

    /// Call this before anything is written.
    pub fn check(&self) -> Result<(), Error> {
        for (index, later) in self.0.iter().enumerate() {
            for earlier in &self.0[..index] {
                let matters = (earlier.is_written || later.is_written)
                    && !(earlier.is_inherited && later.is_inherited);
                for (outer, inner) in [(earlier, later), (later, earlier)] {
                    if matters && let Some(relation) = inner.location.relation_to(&outer.location) {
                        let (inner, outer) = (&inner.label, outer.label.trim_end_matches(','));
                        return Err(Error::SameFile(format!("{inner} is {relation} {outer}")));
                    }
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, label: String, path: &Path, is_written: bool, is_inherited: bool) {
        self.0.extend(Location::of(path).map(|location| Use {
            label,
            is_written,
            is_inherited,
            location,
        }));
    }
}

/// A resolved path, which need not exist.
struct Location {
    /// The part that exists, without symbolic links.
    existing: PathBuf,
    metadata: Metadata,
    /// The part that does not exist yet.
    missing: PathBuf,
}

impl Location {
    /// `None` for what holds no data, such as `/dev/null`, a terminal or a pipe.
    fn of(path: &Path) -> Option<Self> {
        let target = resolve(path);
        // A descriptor's link leads to its file even if that has no name.
        let (existing, metadata) = match path.metadata() {
            Ok(metadata) => (target.as_path(), metadata),
            Err(_) => target.ancestors().find_map(|it| Some((it, it.metadata().ok()?)))?,
        };
        let kind = metadata.file_type();
        let missing = target.strip_prefix(existing).ok()?.into();
        let location = Self { existing: existing.into(), metadata, missing };
        (!kind.is_char_device() && !kind.is_fifo()).then_some(location)
    }

    fn exists(&self) -> bool {
        self.missing.as_os_str().is_empty()
    }

    fn relation_to(&self, outer: &Self) -> Option<&'static str> {
        let is_outer = |it: &Metadata| is_same(it, &outer.metadata);
        if is_outer(&self.metadata) && self.missing == outer.missing {
            return Some("the same file as");
        }
        let is_inside = if outer.exists() {
            self.existing.ancestors().flat_map(Path::metadata).any(|it| is_outer(&it))
                || self.is_linked_from(&outer.existing)
        } else {
            is_outer(&self.metadata) && self.missing.starts_with(&outer.missing)
        };
        is_inside.then_some("inside")
    }

    /// Whether `directory` has another name for this file.
    fn is_linked_from(&self, directory: &Path) -> bool {
        // The symbolic links that a recording may have are near its top.
        let depth = if self.metadata.nlink() > 1 { usize::MAX } else { 2 };
        self.metadata.is_file() && contains_file(directory, &self.metadata, depth)
    }
}

fn contains_file(directory: &Path, file: &Metadata, depth: usize) -> bool {
    fs::read_dir(directory).into_iter().flatten().flatten().any(|entry| {
        if entry.file_type().is_ok_and(|it| it.is_dir()) {
            depth > 1 && contains_file(&entry.path(), file, depth - 1)
        } else {
            entry.path().metadata().is_ok_and(|it| is_same(&it, file))
        }
    })
}

/// Whether both are the same file. Block devices compare by device number, since one may have
/// several nodes.
pub fn is_same(one: &Metadata, other: &Metadata) -> bool {
    let identity = |it: &Metadata| {
        if it.file_type().is_block_device() {
            (it.rdev(), None)
        } else {
            (it.dev(), Some(it.ino()))
        }
    };
    identity(one) == identity(other)
}

/// The absolute name of what a write to `path` would reach or create, as `realpath -m` returns it.
pub fn resolve(path: &Path) -> PathBuf {
    let (mut done, mut links) = (PathBuf::new(), 0);
    let mut rest = std::path::absolute(path).unwrap_or_else(|_| path.into());
    loop {
        let mut parts = rest.components();
        match parts.next() {
            None => return done,
            Some(std::path::Component::ParentDir) => _ = done.pop(),
            Some(std::path::Component::CurDir) => {}
            Some(part) => done.push(part),
        }
        rest = match fs::read_link(&done) {
            Ok(target) if links < MAX_LINKS => {
                links += 1;
                done.pop();
                target.join(parts.as_path())
            }
            _ => parts.as_path().into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::symlink;

    use super::*;

    fn scratch() -> tempfile::TempDir {
        let scratch = tempfile::tempdir().unwrap();
        let at = |name| scratch.path().join(name);
        fs::create_dir_all(at("dir/a/b/c")).unwrap();
        for name in ["file", "other", "outside", "dir/a/b/c/deep"] {
            fs::write(at(name), name).unwrap();
        }
        fs::hard_link(at("file"), at("hard")).unwrap();
        fs::hard_link(at("dir/a/b/c/deep"), at("hard-deep")).unwrap();
        for (target, link) in [
            ("file", "soft"),
            ("new", "dangling"),
            ("dir/a", "soft-dir"),
            ("../outside", "dir/link"),
            ("loop", "loop"),
        ] {
            symlink(target, at(link)).unwrap();
        }
        scratch
    }

    #[test]
    fn aliases_of_a_file_are_detected() {
        let scratch = scratch();
        for (first, second, relation) in [
            ("file", "./file", Some("the same file")),
            ("file", "hard", Some("the same file")),
            ("file", "soft", Some("the same file")),
            ("file", "soft-dir/../../file", Some("the same file")),
            ("new", "dir/../new/", Some("the same file")),
            ("new", "dangling", Some("the same file")),
            ("dir", "dir/new", Some("inside")),
            ("dir", "soft-dir/b/new", Some("inside")),
            ("dir", "hard-deep", Some("inside")),
            ("dir", "outside", Some("inside")),
            ("new", "dangling/inner", Some("inside")),
            ("file", "other", None),
            ("dir", "hard", None),
            ("new", "newer", None),
            ("new", "dir/new", None),
            ("dir/new", "dir/a", None),
            ("loop", "file", None),
            ("/dev/null", "/dev/null", None),
        ] {
            for (input, output) in [(first, second), (second, first)] {
                let mut uses = FileUses::default();
                uses.input("--in", &scratch.path().join(input));
                uses.output("--out", &scratch.path().join(output));
                let error = uses.check().err().map(|it| it.to_string());
                assert_eq!(error.is_some(), relation.is_some(), "{input}, {output}: {error:?}");
                assert!(error.zip(relation).is_none_or(|(message, words)| message.contains(words)));
            }
        }
    }

    #[test]
    fn descriptors_and_earlier_recordings_count() {
        let scratch = scratch();
        let at = |name| scratch.path().join(name);
        let open = fs::File::open(at("file")).unwrap();
        let mut uses = FileUses::default();
        uses.input("--a", &at("other"));
        uses.input("--b", &at("other"));
        uses.inherited(open.as_raw_fd(), true);
        uses.inherited(open.as_raw_fd(), false);
        uses.check().unwrap();
        fs::remove_file(at("file")).unwrap();
        uses.input("--c", &at("hard"));
        assert!(uses.check().unwrap_err().to_string().contains("descriptor"));

        let mut uses = FileUses::default();
        uses.recording("--record", &at("new/"));
        uses.check().unwrap();
        uses.output("--stats", &at("new.old"));
        assert!(uses.check().unwrap_err().to_string().contains("which --record"));
    }
}

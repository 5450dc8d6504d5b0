//! A home directory, and a shell there that finds ptvmm, perf and other tools by name.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use images::{Cache, Packages};
use tempfile::TempDir;

use crate::common::{PTVMM, tools};

pub struct Home {
    directory: TempDir,
    pub tools: Packages,
}

impl Home {
    pub fn new(parent: impl AsRef<Path>, packages: &[&str]) -> Self {
        let tools = tools(packages);
        let home = Self { directory: TempDir::new_in(parent).unwrap(), tools };
        let limited = format!("#!/bin/sh\nexec timeout --foreground 1800 {PTVMM} \"$@\"\n");
        fs::write(home.path("ptvmm"), limited).unwrap();
        fs::set_permissions(home.path("ptvmm"), fs::Permissions::from_mode(0o755)).unwrap();
        home
    }

    pub fn root(&self) -> &Path {
        self.directory.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Its status is that of the first command to fail in the script's last pipeline.
    pub fn shell(&self, script: &str) -> Command {
        let (cache, mut shell) = (Cache::for_user().unwrap(), Command::new("bash"));
        let own = [
            self.root().into(),
            cache.perf_directory().unwrap(),
            self.tools.root().join("usr/bin"),
        ];
        let path = std::env::join_paths(
            own.into_iter().chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())),
        );
        // A reader such as `head` ends its writer with SIGPIPE, which is no failure.
        let script = format!(
            "{script}\nfor s in ${{PIPESTATUS[@]}}; do [ $s = 0 -o $s = 141 ] || exit $s; done; wait"
        );
        shell.args(["-c", &script]).current_dir(self.root()).stdin(Stdio::null());
        shell.env("HOME", self.root()).env("XDG_CACHE_HOME", cache.root().parent().unwrap());
        shell.env("PATH", path.unwrap()).env("LD_LIBRARY_PATH", self.tools.library_path());
        shell.env_remove("MAKEFLAGS");
        shell
    }
}

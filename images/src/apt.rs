//! The machine's apt, run without root on lists of our own.

use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::cache::Builder;
use crate::error::{Doing, Error, Result};
use crate::progress::Progress;
use crate::sources::Suite;

/// Older lists are fetched again before use.
pub(crate) const LIST_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

const LIBC: &str = "libc6";

/// Which packages come with those that are named.
#[derive(Clone, Copy)]
pub(crate) enum Dependencies {
    None,
    /// All but the C library, for programs that the machine's own loader starts: it works with no other.
    AllButLibc,
    All,
}

pub(crate) struct Apt<'a> {
    builder: &'a Builder<'a>,
    /// What the user is waiting for, in messages.
    goal: String,
    state: PathBuf,
    scratch: PathBuf,
    /// Whether the sources are the machine's own.
    pub is_own: bool,
    /// What apt said when it fetched the lists, if it has done so in this build.
    update_diagnostics: Option<String>,
}

impl<'a> Apt<'a> {
    pub fn new(builder: &'a Builder<'a>, goal: &str) -> Result<Self> {
        Self::in_directory(builder, goal, builder.apt_directory(), true)
    }

    /// With that suite as its only source. The machine's proxies still apply.
    pub fn for_suite(builder: &'a Builder<'a>, goal: &str, suite: &Suite) -> Result<Self> {
        let apt =
            Self::in_directory(builder, goal, builder.apt_directory().join(suite.name), false)?;
        let (Suite { name, mirror, .. }, keyring) = (suite, suite.keyring.display());
        let source = format!(
            "Types: deb\nURIs: {mirror}\nSuites: {name}\nComponents: main\nArchitectures: amd64\n\
             Signed-By: {keyring}\n"
        );
        let [parts, empty] = ["sources", "empty"].map(|it| apt.scratch.join(it));
        [&parts, &empty]
            .into_iter()
            .try_for_each(fs::create_dir)
            .and_then(|()| fs::write(parts.join("debian.sources"), source))
            .doing("write in", &apt.scratch)?;
        Ok(apt)
    }

    fn in_directory(
        builder: &'a Builder<'a>,
        goal: &str,
        state: PathBuf,
        is_own: bool,
    ) -> Result<Self> {
        let scratch = builder.scratch("apt")?;
        for directory in [state.join("lists/partial"), scratch.join("archives/partial")] {
            fs::create_dir_all(&directory).doing("create", &directory)?;
        }
        let config = scratch.join("apt.conf");
        fs::write(&config, include_str!("apt.conf")).doing("write", &config)?;
        Ok(Self { builder, goal: goal.into(), state, scratch, is_own, update_diagnostics: None })
    }

    /// Runs `task` on usable lists. If it fails on lists from an earlier build, which may name files
    /// that the archive has since dropped, it gets a second try on new ones.
    pub fn with_lists<T>(&mut self, task: impl Fn(&Self) -> Result<T>) -> Result<T> {
        Ok(self.find(|apt| task(apt).map(Some))?.expect("the task gives something or fails"))
    }

    /// Likewise, for a task that may find nothing in them.
    pub fn find<T>(&mut self, task: impl Fn(&Self) -> Result<Option<T>>) -> Result<Option<T>> {
        let updated = self.stamp().metadata().and_then(|stamp| stamp.modified());
        let age = updated.ok().and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age < LIST_LIFETIME) {
            match task(self) {
                Err(_) | Ok(None) if self.update_diagnostics.is_none() => {}
                result => return result,
            }
        }
        self.update()?;
        task(self)
    }

    /// Where the sources get Debian's main archive from, if they do.
    pub fn debian_mirror(&self) -> Result<Option<String>> {
        let (mut command, mut mirror) = (self.command("apt-get"), None);
        command.args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]);
        self.run(&mut command, |line| _ = mirror.get_or_insert_with(|| line.to_owned()))?;
        Ok(mirror)
    }

    /// The names of all packages that start with `prefix`.
    pub fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let _progress = Progress::spinner(&format!("Looking for {}", self.goal));
        let mut names = Vec::new();
        let mut command = self.command("apt-cache");
        self.run(command.args(["pkgnames", prefix]), |name| names.push(name.to_owned()))?;
        if names.is_empty() && self.update_diagnostics.as_ref().is_some_and(|it| !it.is_empty()) {
            return Err(self.failure(""));
        }
        Ok(names)
    }

    /// Downloads packages and unpacks their files under `root`. No script of theirs runs.
    pub fn unpack(&self, names: &[&str], dependencies: Dependencies, root: &Path) -> Result<()> {
        let archives = self.scratch.join("archives");
        let mut command = self.command("apt-get");
        command.arg("download").current_dir(&archives);
        match dependencies {
            Dependencies::None => command.args(names),
            _ => command.args(self.plan(names, dependencies)?),
        };
        self.download(&mut command, &format!("Fetching {}", self.goal))?;

        let files = archives.read_dir().doing("read", &archives)?;
        let debs: Vec<_> = files
            .filter_map(|file| Some(file.ok()?.path()))
            .filter(|path| path.extension().is_some_and(|extension| extension == "deb"))
            .collect();
        let progress = Progress::bar(&format!("Unpacking {}", self.goal));
        for (index, deb) in debs.iter().enumerate() {
            self.run(Command::new("dpkg-deb").arg("--extract").arg(deb).arg(root), |_| {})?;
            fs::remove_file(deb).doing("remove", deb)?;
            progress.set_percent(((index + 1) * 100 / debs.len()) as u64);
        }
        Ok(())
    }

    /// What installing `names` would bring in, as `NAME=VERSION`. `install --download-only` would not
    /// do: it leaves the files of a local mirror where they are.
    fn plan(&self, names: &[&str], dependencies: Dependencies) -> Result<Vec<String>> {
        let _progress = Progress::spinner(&format!("Looking for {}", self.goal));
        let mut plan = Vec::new();
        let mut command = self.command("apt-get");
        command.args(["install", "--simulate"]).args(names);
        self.run(&mut command, |line| plan.extend(planned_package(line)))?;
        if matches!(dependencies, Dependencies::AllButLibc) && !names.contains(&LIBC) {
            plan.retain(|it| it.split('=').next() != Some(LIBC));
        }
        // apt takes a name that no package has for a pattern, or for what provides it.
        let is_planned = |name: &str| plan.iter().any(|it| it.split('=').next() == Some(name));
        match names.iter().find(|name| !is_planned(name)) {
            Some(name) => Err(self.failure(&format!("no source offers a package named {name}"))),
            None => Ok(plan),
        }
    }

    fn update(&mut self) -> Result<()> {
        // One unreachable source fails the update, yet the others may have all that we need.
        let result = self.download(self.command("apt-get").arg("update"), "Fetching package lists");
        self.update_diagnostics = Some(match result {
            Ok(diagnostics) | Err(Error::Tool { diagnostics, .. }) => diagnostics,
            Err(error) => return Err(error),
        });
        fs::write(self.stamp(), "\n").doing("write", self.stamp())
    }

    fn stamp(&self) -> PathBuf {
        self.state.join("updated")
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("--config-file").arg(self.scratch.join("apt.conf"));
        let other_sources = [
            ("Dir::Etc::SourceList=", "/dev/null".into()),
            ("Dir::Etc::SourceParts=", self.scratch.join("sources")),
            ("Dir::Etc::Preferences=", "/dev/null".into()),
            ("Dir::Etc::PreferencesParts=", self.scratch.join("empty")),
            ("APT::Default-Release=", PathBuf::new()),
        ];
        let places = [
            ("Dir::State::lists=", self.state.join("lists")),
            ("Dir::State::extended_states=", self.scratch.join("extended_states")),
            ("Dir::Log=", self.scratch.clone()),
            ("Dir::Cache=", self.scratch.clone()),
        ];
        for (option, path) in other_sources.into_iter().filter(|_| !self.is_own).chain(places) {
            let mut setting = OsString::from(option);
            setting.push(path);
            command.arg("--option").arg(setting);
        }
        command
    }

    fn download(&self, command: &mut Command, step: &str) -> Result<String> {
        let progress = Progress::bar(step);
        self.run(command, |line| {
            if let Some(percent) = download_percent(line) {
                progress.set_percent(percent);
            }
        })
    }

    /// Runs a tool, hands each line of its output to `on_line`, and returns its diagnostics.
    fn run(&self, command: &mut Command, mut on_line: impl FnMut(&str)) -> Result<String> {
        let log = self.scratch.join("stderr");
        // With the lock as its stdin, a tool that outlives us still keeps the next build out.
        command.stdin(self.builder.share_lock()?).stdout(Stdio::piped());
        command.stderr(fs::File::create(&log).doing("create", &log)?);
        let mut child = match command.spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Error::NoApt(self.goal.clone()));
            }
            child => child.doing("run", command.get_program())?,
        };
        let output = BufReader::new(child.stdout.take().expect("stdout is piped"));
        for line in output.split(b'\n').map_while(|line| line.ok()) {
            on_line(&String::from_utf8_lossy(&line));
        }
        let status = child.wait().doing("wait for", command.get_program())?;
        let diagnostics = fs::read(&log).doing("read", &log)?;
        let diagnostics = String::from_utf8_lossy(&diagnostics).into_owned();
        match (status.success(), diagnostics.is_empty()) {
            (true, _) => Ok(diagnostics),
            (false, true) => {
                Err(self.failure(&format!("{}: {status}", command.get_program().display())))
            }
            (false, false) => Err(self.failure(&diagnostics)),
        }
    }

    /// The update's complaints come first: they often explain why a package is unknown.
    fn failure(&self, diagnostics: &str) -> Error {
        let earlier = self.update_diagnostics.as_deref().unwrap_or_default();
        let diagnostics = format!("{earlier}{diagnostics}").trim_end().to_owned();
        Error::Tool { action: format!("fetch {}", self.goal), diagnostics }
    }
}

/// Reads a status line of the form `dlstatus:ITEM:PERCENT:TEXT`.
fn download_percent(line: &str) -> Option<u64> {
    let percent = line.strip_prefix("dlstatus:")?.split(':').nth(1)?;
    percent.split(['.', ',']).next()?.parse().ok()
}

/// Reads a line of the form `Inst NAME [OLD VERSION] (VERSION SOURCE...)`.
fn planned_package(line: &str) -> Option<String> {
    let mut words = line.strip_prefix("Inst ")?.split(' ');
    let name = words.next()?;
    let version = words.find_map(|word| word.strip_prefix('('))?;
    Some(format!("{name}={version}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_apt_prints() {
        assert_eq!(download_percent("dlstatus:1:37.5000:Retrieving file 1 of 2"), Some(37));
        assert_eq!(download_percent("pmstatus:dpkg-exec:0.0000:Running dpkg"), None);
        for line in ["Inst a (1:2-3 Debian:12/stable [amd64])", "Inst a [1:1] (1:2-3 x [all]) []"] {
            assert_eq!(planned_package(line).as_deref(), Some("a=1:2-3"));
        }
        assert_eq!(planned_package("Conf a (1:2-3 Debian:12/stable [amd64])"), None);
    }
}

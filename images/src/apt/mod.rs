//! Runs the host's apt without root, on package lists that are kept in ptvmm's cache.

pub(crate) mod sources;

use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use self::sources::Suite;
use crate::cache::CacheWriter;
use crate::error::{Context, Error, Result};
use crate::progress::Progress;

/// Package lists older than this are updated before use.
pub(crate) const LIST_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

const LIBC: &str = "libc6";

/// Which dependencies to unpack along with the named packages.
#[derive(Clone, Copy)]
pub(crate) enum Dependencies {
    None,
    /// All except the C library. A program that the host's dynamic loader starts must use the
    /// host's libc.
    AllButLibc,
    All,
}

pub(crate) struct Apt<'a> {
    writer: &'a CacheWriter<'a>,
    /// What is being fetched, such as "Linux 6.12", for progress and error messages.
    target: String,
    /// Holds the package lists, which persist between builds.
    state_directory: PathBuf,
    scratch: PathBuf,
    /// Whether apt uses the host's `sources.list`, as opposed to one Debian suite.
    pub uses_host_sources: bool,
    /// The stderr of `apt-get update`, if that has run in this build.
    update_diagnostics: Option<String>,
}

impl<'a> Apt<'a> {
    pub fn new(writer: &'a CacheWriter<'a>, target: &str) -> Result<Self> {
        Self::in_directory(writer, target, writer.apt_directory(), true)
    }

    /// An apt whose only source is `suite`. The host's proxy settings still apply.
    pub fn for_suite(writer: &'a CacheWriter<'a>, target: &str, suite: &Suite) -> Result<Self> {
        let apt =
            Self::in_directory(writer, target, writer.apt_directory().join(suite.name), false)?;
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
            .context("write in", &apt.scratch)?;
        Ok(apt)
    }

    fn in_directory(
        writer: &'a CacheWriter<'a>,
        target: &str,
        state_directory: PathBuf,
        uses_host_sources: bool,
    ) -> Result<Self> {
        let scratch = writer.scratch("apt")?;
        for directory in [state_directory.join("lists/partial"), scratch.join("archives/partial")] {
            fs::create_dir_all(&directory).context("create", &directory)?;
        }
        let config = scratch.join("apt.conf");
        fs::write(&config, include_str!("apt.conf")).context("write", &config)?;
        Ok(Self {
            writer,
            target: target.into(),
            state_directory,
            scratch,
            uses_host_sources,
            update_diagnostics: None,
        })
    }

    /// Runs `task` with current package lists. If it fails with lists from an earlier build, which
    /// may name files that the archive has since removed, updates them and runs it again.
    pub fn with_lists<T>(&mut self, task: impl Fn(&Self) -> Result<T>) -> Result<T> {
        Ok(self.find(|apt| task(apt).map(Some))?.expect("the task gives something or fails"))
    }

    /// Like [`Self::with_lists`], but also retries if `task` finds nothing.
    pub fn find<T>(&mut self, task: impl Fn(&Self) -> Result<Option<T>>) -> Result<Option<T>> {
        let updated =
            self.update_stamp().metadata().and_then(|update_stamp| update_stamp.modified());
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

    /// The URI of Debian's main archive, if the sources include it.
    pub fn debian_mirror(&self) -> Result<Option<String>> {
        let (mut command, mut mirror) = (self.command("apt-get"), None);
        command.args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]);
        self.run(&mut command, |line| _ = mirror.get_or_insert_with(|| line.to_owned()))?;
        Ok(mirror)
    }

    /// The names of all packages that start with `prefix`.
    pub fn package_names(&self, prefix: &str) -> Result<Vec<String>> {
        let _progress = Progress::spinner(&format!("Looking for {}", self.target));
        let mut names = Vec::new();
        let mut command = self.command("apt-cache");
        self.run(command.args(["pkgnames", prefix]), |name| names.push(name.to_owned()))?;
        if names.is_empty() && self.update_diagnostics.as_ref().is_some_and(|it| !it.is_empty()) {
            return Err(self.failure(""));
        }
        Ok(names)
    }

    /// Downloads packages and extracts them under `root`, without running maintainer scripts.
    pub fn unpack(&self, names: &[&str], dependencies: Dependencies, root: &Path) -> Result<()> {
        let archives = self.scratch.join("archives");
        let mut command = self.command("apt-get");
        command.arg("download").current_dir(&archives);
        match dependencies {
            Dependencies::None => command.args(names),
            _ => command.args(self.simulate_install(names, dependencies)?),
        };
        self.download(&mut command, &format!("Fetching {}", self.target))?;

        let files = archives.read_dir().context("read", &archives)?;
        let debs: Vec<_> = files
            .filter_map(|file| Some(file.ok()?.path()))
            .filter(|path| path.extension().is_some_and(|extension| extension == "deb"))
            .collect();
        let progress = Progress::bar(&format!("Unpacking {}", self.target));
        for (index, deb) in debs.iter().enumerate() {
            self.run(Command::new("dpkg-deb").arg("--extract").arg(deb).arg(root), |_| {})?;
            fs::remove_file(deb).context("remove", deb)?;
            progress.set_percent(((index + 1) * 100 / debs.len()) as u64);
        }
        Ok(())
    }

    /// The packages that installing `names` would install, as `NAME=VERSION`. `install
    /// --download-only` is no substitute: it does not copy files from a local mirror.
    fn simulate_install(&self, names: &[&str], dependencies: Dependencies) -> Result<Vec<String>> {
        let _progress = Progress::spinner(&format!("Looking for {}", self.target));
        let mut plan = Vec::new();
        let mut command = self.command("apt-get");
        command.args(["install", "--simulate"]).args(names);
        self.run(&mut command, |line| plan.extend(planned_package(line)))?;
        if matches!(dependencies, Dependencies::AllButLibc) && !names.contains(&LIBC) {
            plan.retain(|it| it.split('=').next() != Some(LIBC));
        }
        // apt treats an unknown name as a pattern or a virtual package, so check for exact matches.
        let is_planned = |name: &str| plan.iter().any(|it| it.split('=').next() == Some(name));
        match names.iter().find(|name| !is_planned(name)) {
            Some(name) => Err(self.failure(&format!("no source offers a package named {name}"))),
            None => Ok(plan),
        }
    }

    fn update(&mut self) -> Result<()> {
        // One unreachable source fails the update, but the others may have everything we need.
        let result = self.download(self.command("apt-get").arg("update"), "Fetching package lists");
        self.update_diagnostics = Some(match result {
            Ok(diagnostics) | Err(Error::Tool { diagnostics, .. }) => diagnostics,
            Err(error) => return Err(error),
        });
        fs::write(self.update_stamp(), "\n").context("write", self.update_stamp())
    }

    fn update_stamp(&self) -> PathBuf {
        self.state_directory.join("updated")
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("--config-file").arg(self.scratch.join("apt.conf"));
        let suite_options = [
            ("Dir::Etc::SourceList=", "/dev/null".into()),
            ("Dir::Etc::SourceParts=", self.scratch.join("sources")),
            ("Dir::Etc::Preferences=", "/dev/null".into()),
            ("Dir::Etc::PreferencesParts=", self.scratch.join("empty")),
            ("APT::Default-Release=", PathBuf::new()),
        ];
        let directories = [
            ("Dir::State::lists=", self.state_directory.join("lists")),
            ("Dir::State::extended_states=", self.scratch.join("extended_states")),
            ("Dir::Log=", self.scratch.clone()),
            ("Dir::Cache=", self.scratch.clone()),
        ];
        for (option, path) in
            suite_options.into_iter().filter(|_| !self.uses_host_sources).chain(directories)
        {
            let mut setting = OsString::from(option);
            setting.push(path);
            command.arg("--option").arg(setting);
        }
        command
    }

    fn download(&self, command: &mut Command, label: &str) -> Result<String> {
        let progress = Progress::bar(label);
        self.run(command, |line| {
            if let Some(percent) = download_percent(line) {
                progress.set_percent(percent);
            }
        })
    }

    /// Runs a tool, passes each line of its stdout to `on_line`, and returns its stderr.
    fn run(&self, command: &mut Command, mut on_line: impl FnMut(&str)) -> Result<String> {
        let log = self.scratch.join("stderr");
        // Pass the lock as stdin, so that a tool that outlives ptvmm still blocks the next build.
        command.stdin(self.writer.share_lock()?).stdout(Stdio::piped());
        command.stderr(fs::File::create(&log).context("create", &log)?);
        let mut child = match command.spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Error::NoApt(self.target.clone()));
            }
            child => child.context("run", command.get_program())?,
        };
        let output = BufReader::new(child.stdout.take().expect("stdout is piped"));
        for line in output.split(b'\n').map_while(|line| line.ok()) {
            on_line(&String::from_utf8_lossy(&line));
        }
        let status = child.wait().context("wait for", command.get_program())?;
        let diagnostics = fs::read(&log).context("read", &log)?;
        let diagnostics = String::from_utf8_lossy(&diagnostics).into_owned();
        match (status.success(), diagnostics.is_empty()) {
            (true, _) => Ok(diagnostics),
            (false, true) => {
                Err(self.failure(&format!("{}: {status}", command.get_program().display())))
            }
            (false, false) => Err(self.failure(&diagnostics)),
        }
    }

    /// Builds an error that starts with the update's warnings, which often explain an unknown
    /// package.
    fn failure(&self, diagnostics: &str) -> Error {
        let earlier = self.update_diagnostics.as_deref().unwrap_or_default();
        let diagnostics = format!("{earlier}{diagnostics}").trim_end().to_owned();
        Error::Tool { action: format!("fetch {}", self.target), diagnostics }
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
    fn parses_apt_status_and_simulation_lines() {
        assert_eq!(download_percent("dlstatus:1:37.5000:Retrieving file 1 of 2"), Some(37));
        assert_eq!(download_percent("pmstatus:dpkg-exec:0.0000:Running dpkg"), None);
        for line in ["Inst a (1:2-3 Debian:12/stable [amd64])", "Inst a [1:1] (1:2-3 x [all]) []"] {
            assert_eq!(planned_package(line).as_deref(), Some("a=1:2-3"));
        }
        assert_eq!(planned_package("Conf a (1:2-3 Debian:12/stable [amd64])"), None);
    }
}

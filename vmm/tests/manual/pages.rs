//! Finds the commands in the manual, and says in which environment each is run.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

/// What an example needs in order to run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Environment {
    /// A home directory, with ptvmm on the PATH.
    Cli,
    /// A clone of this repository.
    Checkout,
    /// Linux's source, which `suite::regressions` builds.
    KernelTree,
    /// A root shell on a host with systemd.
    Service,
    /// A program with a race, which `replay::debugger` builds.
    Debugger,
    /// A home directory, with QEMU and virtme-ng on the PATH.
    Qemu,
}

/// How the examples of each environment begin. The first match counts.
const PREFIXES: [(&str, Environment); 19] = [
    ("for seed in ", Environment::Debugger),
    ("$ ptvmm replay race.log --gdb", Environment::Debugger),
    ("qemu-system-x86_64 -kernel ", Environment::Qemu),
    ("vng ", Environment::Qemu),
    ("cd ~/linux", Environment::KernelTree),
    ("git bisect ", Environment::KernelTree),
    ("perf script -i DIR", Environment::KernelTree),
    ("itrace:", Environment::KernelTree),
    ("useradd ", Environment::Service),
    ("make ", Environment::Checkout),
    ("cargo ", Environment::Checkout),
    ("tools/lab/run.sh ", Environment::Checkout),
    ("apt install ", Environment::Checkout),
    ("ptvmm ", Environment::Cli),
    ("$ ptvmm ", Environment::Cli),
    ("perf ", Environment::Cli),
    ("curl ", Environment::Cli),
    ("ssh ", Environment::Cli),
    ("mkdir ", Environment::Cli),
];

/// How the blocks begin that hold no command: diagrams, output, settings and synopses.
const NOT_COMMANDS: [&str; 11] = [
    "#cloud-config",
    "software CPU: ",
    "lea ",
    "rorx ",
    "ptvmm: ",
    "rtit: ",
    "FAILED: ",
    "scrape_configs:",
    "ptvmm run [OPTIONS]",
    "ptvmm report FILE [",
    "ptvmm replay FILE [",
];

/// Code in a sentence that only names a command.
const COMMAND_NAMES: [&str; 22] = [
    "cargo install",
    "git bisect run",
    "make -j",
    "make lab",
    "make modules_install",
    "perf daemon",
    "perf kvm",
    "perf record",
    "perf record --realtime=1 -m ,64M",
    "perf record -e cpu-clock",
    "perf record tests",
    "perf script",
    "perf script -F srcline",
    "perf test",
    "ptvmm ctl",
    "ptvmm ctl SOCKET",
    "ptvmm diff",
    "ptvmm image",
    "ptvmm receive",
    "ptvmm replay",
    "ptvmm report",
    "ptvmm run --record",
];

/// A block of code, or a piece of code in a sentence or a table.
#[derive(Debug)]
pub struct Example {
    pub page: PathBuf,
    pub text: String,
    pub is_block: bool,
}

impl Example {
    fn environment(&self) -> Option<Environment> {
        let is_other = NOT_COMMANDS.iter().any(|it| self.text.starts_with(it));
        if is_other || COMMAND_NAMES.contains(&self.text.as_str()) {
            return None;
        }
        let environment = PREFIXES.iter().find(|it| self.text.starts_with(it.0)).map(|it| it.1);
        assert!(environment.is_some() || !self.is_block, "no test runs {self:?}");
        environment
    }

    /// Without comments. A block with a prompt also shows output, which is left out.
    pub fn commands(&self) -> Vec<String> {
        let text = self.text.replace("\\\n", "");
        let prompt = if text.starts_with("$ ") { "$ " } else { "" };
        let lines = text.lines().filter_map(|line| line.strip_prefix(prompt));
        lines.map(|line| line.split("  # ").next().unwrap().trim().to_owned()).collect()
    }
}

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn code_in(page: &Path) -> Vec<Example> {
    let example = |text: &str, is_block| Example { page: page.into(), text: text.into(), is_block };
    let (mut examples, mut block) = (Vec::new(), String::new());
    for event in Parser::new_ext(&fs::read_to_string(page).unwrap(), Options::ENABLE_TABLES) {
        match event {
            Event::Code(text) => examples.push(example(&text, false)),
            Event::Start(Tag::CodeBlock(_)) => block.clear(),
            Event::Text(text) => block += &text,
            Event::End(TagEnd::CodeBlock) => examples.push(example(&block, true)),
            _ => {}
        }
    }
    examples
}

/// The Markdown files in `directory` and below it.
fn pages_in(directory: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            pages.extend(pages_in(&path));
        } else if path.extension() == Some("md".as_ref()) {
            pages.push(path);
        }
    }
    pages
}

/// The README's come first.
pub fn examples(environment: Environment) -> Vec<Example> {
    let mut pages = pages_in(&root().join("docs"));
    pages.sort();
    pages.insert(0, root().join("README.md"));
    pages
        .iter()
        .flat_map(|page| code_in(page))
        .filter(|it| it.environment() == Some(environment))
        .collect()
}

/// How to build a kernel, decode a failure, bisect, and test in CI. A page that repeats one of these must
/// do so word for word, since only one copy is run.
pub fn kernel_tree_examples() -> [Example; 4] {
    let mut found = examples(Environment::KernelTree);
    let wanted = ["cd ~/linux", "perf script ", "git bisect ", "itrace:"].map(|start| {
        let index = found.iter().position(|it| it.text.starts_with(start)).expect(start);
        found.remove(index)
    });
    found.retain(|other| wanted.iter().all(|it| it.text != other.text));
    assert!(found.is_empty(), "no test runs {found:?}");
    wanted
}

/// The commands of these examples, each once.
pub fn distinct(examples: impl IntoIterator<Item = Example>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    examples.into_iter().flat_map(|it| it.commands()).filter(|it| seen.insert(it.clone())).collect()
}

/// The slow tests run the examples. This one fails at once if they would leave one out.
#[test]
fn every_example_has_an_environment() {
    assert!(examples(Environment::Cli).len() > 30 && examples(Environment::Checkout).len() > 30);
    assert_eq!(examples(Environment::Service).len(), 1);
    kernel_tree_examples();
}

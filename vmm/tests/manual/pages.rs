//! Finds the commands in the manual, and says where each is run.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Desk,
    Checkout,
    /// In `suite::regressions`, which builds one.
    KernelTree,
    Service,
}

/// How the examples of each place begin. The first match counts.
const PLACES: [(&str, Place); 14] = [
    ("cd ~/linux", Place::KernelTree),
    ("git bisect ", Place::KernelTree),
    ("perf script -i DIR", Place::KernelTree),
    ("itrace:", Place::KernelTree),
    ("useradd ", Place::Service),
    ("make ", Place::Checkout),
    ("cargo ", Place::Checkout),
    ("tools/lab/run.sh ", Place::Checkout),
    ("apt install ", Place::Checkout),
    ("ptvmm ", Place::Desk),
    ("$ ptvmm ", Place::Desk),
    ("perf ", Place::Desk),
    ("curl ", Place::Desk),
    ("ssh ", Place::Desk),
];

/// How the blocks begin that hold no command: diagrams, output, settings and synopses.
const ILLUSTRATIONS: [&str; 8] = [
    "software CPU: ",
    "lea ",
    "ptvmm: ",
    "rtit: ",
    "FAILED: ",
    "scrape_configs:",
    "ptvmm run [OPTIONS]",
    "ptvmm report FILE [",
];

/// Code in a sentence that only names a command.
const NAMES: [&str; 18] = [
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
    "perf test",
    "ptvmm ctl",
    "ptvmm ctl SOCKET",
    "ptvmm image",
    "ptvmm receive",
    "ptvmm report",
];

/// A block of code, or a piece of code in a sentence or a table.
#[derive(Debug)]
pub struct Example {
    pub page: PathBuf,
    pub text: String,
    pub is_block: bool,
}

impl Example {
    fn place(&self) -> Option<Place> {
        let is_illustration = ILLUSTRATIONS.iter().any(|it| self.text.starts_with(it));
        if is_illustration || NAMES.contains(&self.text.as_str()) {
            return None;
        }
        let place = PLACES.iter().find(|it| self.text.starts_with(it.0)).map(|it| it.1);
        assert!(place.is_some() || !self.is_block, "no test runs {self:?}");
        place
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
pub fn examples(place: Place) -> Vec<Example> {
    let mut pages = pages_in(&root().join("docs"));
    pages.sort();
    pages.insert(0, root().join("README.md"));
    pages.iter().flat_map(|page| code_in(page)).filter(|it| it.place() == Some(place)).collect()
}

/// The commands of these examples, each once.
pub fn distinct(examples: impl IntoIterator<Item = Example>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    examples.into_iter().flat_map(|it| it.commands()).filter(|it| seen.insert(it.clone())).collect()
}

/// The slow tests run the examples. This one objects at once to an example that they would not run.
#[test]
fn every_example_has_a_place() {
    assert!(examples(Place::Desk).len() > 30 && examples(Place::Checkout).len() > 30);
    assert_eq!([Place::KernelTree, Place::Service].map(|it| examples(it).len()), [4, 1]);
}

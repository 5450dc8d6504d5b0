//! Draws a call tree as a flame graph.

use std::io::{self, Write};

use super::call_tree::CallTree;
use crate::decode::functions::Functions;

/// The width of the graph, and of the narrowest box that is drawn, in pixels.
const WIDTH: usize = 1200;
const MIN_WIDTH: f64 = 0.1;

pub fn draw(
    mut tree: CallTree,
    title: &str,
    functions: &Functions,
    out: &mut dyn Write,
) -> io::Result<()> {
    tree.prune(MIN_WIDTH / WIDTH as f64);
    let mut folded = Vec::new();
    tree.write_folded(functions, &mut folded)?;
    if folded.is_empty() {
        return Err(io::Error::other("no instruction was decoded and selected"));
    }
    let mut options = inferno::flamegraph::Options::default();
    (options.title, options.count_name) = (xml_text(title), "instructions".into());
    (options.deterministic, options.min_width, options.image_width) =
        (true, MIN_WIDTH, Some(WIDTH));
    inferno::flamegraph::from_lines(
        &mut options,
        xml_text(&String::from_utf8_lossy(&folded)).lines(),
        out,
    )
}

/// Replaces the two characters that XML forbids and a sanitized name may still contain.
fn xml_text(name: &str) -> String {
    name.replace(['\u{FFFE}', '\u{FFFF}'], "\u{FFFD}")
}

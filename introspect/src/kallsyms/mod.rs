//! The kernel's symbols: the text format of /proc/kallsyms, and the tables in a kernel image.

pub(crate) mod scan;
pub(crate) mod table;

/// One line of /proc/kallsyms.
pub struct Symbol<'a> {
    /// Its address.
    pub address: u64,
    /// Its type, as `nm` prints it.
    pub kind: &'a str,
    /// Its name.
    pub name: &'a str,
    /// Its module's name, in brackets.
    pub module: Option<&'a str>,
}

/// Parses text in the format of /proc/kallsyms, and skips malformed lines.
pub fn parse(listing: &str) -> impl Iterator<Item = Symbol<'_>> {
    listing.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        let address = u64::from_str_radix(words.next()?, 16).ok()?;
        Some(Symbol { address, kind: words.next()?, name: words.next()?, module: words.next() })
    })
}

//! Lists of symbols in the form of /proc/kallsyms.

/// One line of such a list.
pub struct Listed<'a> {
    /// Where it is.
    pub address: u64,
    /// The letter that `nm` would give it.
    pub kind: &'a str,
    /// What it is called.
    pub name: &'a str,
    /// In brackets.
    pub module: Option<&'a str>,
}

/// The lines that can be read.
pub fn parse(listing: &str) -> impl Iterator<Item = Listed<'_>> {
    listing.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        let address = u64::from_str_radix(words.next()?, 16).ok()?;
        Some(Listed { address, kind: words.next()?, name: words.next()?, module: words.next() })
    })
}

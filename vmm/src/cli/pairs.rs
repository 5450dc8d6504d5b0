//! Arguments with options after commas, as in `trace,size=4M,user`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::values::size;
use crate::layout::{GIB, KIB};

/// An option's key and its value.
pub type Pair<'a> = (&'a str, &'a str);

/// The options at the end of `text`, and what comes before them. A file's name may have commas,
/// unless what follows the last looks like an option.
pub fn split_file(text: &OsStr) -> Result<(PathBuf, Vec<Pair<'_>>), String> {
    let (mut file, mut options) = (text.as_bytes(), Vec::new());
    while let Some(comma) = file.iter().rposition(|&byte| byte == b',')
        && let Ok(word) = str::from_utf8(&file[comma + 1..])
        && !word.contains('/')
        && (word.contains('=') || word.bytes().all(|it| it.is_ascii_lowercase()))
    {
        options.insert(0, key_and_value(word));
        file = &file[..comma];
    }
    if file.is_empty() {
        Err("give a file's name first".into())
    } else {
        Ok((OsStr::from_bytes(file).into(), options))
    }
}

pub fn key_and_value(word: &str) -> Pair<'_> {
    word.split_once('=').unwrap_or((word, "on"))
}

pub fn choice<T: Copy, const N: usize>(text: &str, names: [(&str, T); N]) -> Result<T, String> {
    let found = names.iter().find(|name| name.0 == text).map(|name| name.1);
    found.ok_or_else(|| format!("give one of {}", names.map(|name| name.0).join(", ")))
}

pub fn address(text: &str) -> Result<u64, String> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
        .map_err(|_| "give an address in hexadecimal".into())
}

pub fn size_from(least: u64, most: u64, text: &str) -> Result<u64, String> {
    let shown = |size: u64| {
        if size >= GIB { format!("{}G", size / GIB) } else { format!("{}K", size / KIB) }
    };
    let refusal = || format!("give a size from {} to {}", shown(least), shown(most));
    Some(size(text)?).filter(|size| (least..=most).contains(size)).ok_or_else(refusal)
}

pub fn switch(text: &str) -> Result<bool, String> {
    choice(text, [("on", true), ("off", false)])
}

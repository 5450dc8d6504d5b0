//! Numbers for the functions that ran, which all decoding threads share.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;

use super::symbols::Function;

/// What a function does to stacks, besides what its branches show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Plain,
    /// As `setjmp`: it may return again later.
    SavesContext,
    /// `_Unwind_Resume`: an exception is done with its caller.
    ResumesUnwinding,
    /// Linux's `__schedule`, in which every task sleeps.
    Schedules,
    /// Linux's `__switch_to`.
    SwitchesTasks,
}

/// A place in code, as far as stacks depend on it.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// For [`Functions::names`]. The nameless functions of a file share one.
    pub label: u32,
    pub object: u32,
    /// Tells its function from all others, if the bounds of that are known. A cold part has its owner's.
    pub function: Option<u32>,
    pub is_named: bool,
    /// It is the function's first instruction.
    pub is_start: bool,
    pub role: Role,
}

/// Of a function, and of its file.
pub type Names = (Arc<str>, Arc<str>);

#[derive(Default)]
struct Tables {
    /// By the object, the function's offset, and whether the site is its start.
    numbers: HashMap<(u32, Option<u64>, bool), u32>,
    sites: Vec<Site>,
    /// By the object, and the function's name or else its offset.
    functions: HashMap<(u32, Result<String, u64>), u32>,
    labels: HashMap<Names, u32>,
    names: Vec<Names>,
}

#[derive(Default)]
pub struct Functions(Mutex<Tables>);

fn intern<K: Eq + Hash>(numbers: &mut HashMap<K, u32>, key: K) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(key).or_insert(next)
}

impl Functions {
    /// The number of the site at `offset` in an object.
    pub fn number(&self, object: u32, file: &str, function: Option<&Function>, offset: u64) -> u32 {
        let tables = &mut *self.0.lock();
        let start = function.map(|it| it.offset);
        let number = intern(&mut tables.numbers, (object, start, start == Some(offset)));
        if number as usize == tables.sites.len() {
            let name = function.and_then(|it| it.name.as_deref());
            let bracketed =
                || format!("[{}]", file.trim_start_matches('[').trim_end_matches(']')).into();
            let names = (name.map_or_else(bracketed, Arc::from), Arc::from(file));
            let label = intern(&mut tables.labels, names.clone());
            if label as usize == tables.names.len() {
                tables.names.push(names);
            }
            let owner = name.and_then(|it| it.split(".cold").next());
            let key = |start| (object, owner.map(String::from).ok_or(start));
            tables.sites.push(Site {
                label,
                object,
                function: start.map(|start| intern(&mut tables.functions, key(start))),
                is_named: name.is_some(),
                is_start: start == Some(offset) && owner == name,
                role: name.map(role).unwrap_or_default(),
            });
        }
        number
    }

    /// Adds to `known` the sites that have been numbered since.
    pub fn update(&self, known: &mut Vec<Site>) {
        known.extend(&self.0.lock().sites[known.len()..]);
    }

    pub fn names(&self, label: u32) -> Names {
        self.0.lock().names[label as usize].clone()
    }
}

fn role(name: &str) -> Role {
    match name.trim_start_matches('_') {
        "setjmp" | "sigsetjmp" | "getcontext" => Role::SavesContext,
        "Unwind_Resume" => Role::ResumesUnwinding,
        _ if name == "__schedule" => Role::Schedules,
        _ if name == "__switch_to" => Role::SwitchesTasks,
        _ => Role::Plain,
    }
}

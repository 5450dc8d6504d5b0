//! Assigns numbers to the functions that ran. All decoding threads share the table.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::machine::symbols::Function;

/// How a function affects the call stack, beyond what its branches show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StackRole {
    #[default]
    Plain,
    /// As `setjmp`: it may return again later.
    SavesContext,
    /// `_Unwind_Resume`: an exception is leaving its caller.
    ResumesUnwinding,
    /// Linux's `__schedule`, in which every task sleeps.
    Schedules,
    /// Linux's `__switch_to`.
    SwitchesTasks,
}

/// What stack reconstruction needs to know about a code address.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// For [`Functions::names`]. The nameless functions of a file share one.
    pub label: u32,
    pub dso: u32,
    /// Identifies its function, if that has known bounds. A `.cold` part shares its function's.
    pub function: Option<u32>,
    pub is_named: bool,
    /// It is the function's first instruction.
    pub is_start: bool,
    pub role: StackRole,
}

/// The name of a function, and that of its file.
pub type Names = (Arc<str>, Arc<str>);

#[derive(Default)]
struct Tables {
    /// By the DSO, the function's offset, and whether the site is its start.
    numbers: HashMap<(u32, Option<u64>, bool), u32>,
    sites: Vec<Site>,
    /// By the DSO, and the function's name or else its offset.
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
    /// The number of the site at `offset` in a DSO.
    pub fn number(&self, dso: u32, file: &str, function: Option<&Function>, offset: u64) -> u32 {
        let tables = &mut *self.0.lock();
        let start = function.map(|it| it.offset);
        let number = intern(&mut tables.numbers, (dso, start, start == Some(offset)));
        if number as usize == tables.sites.len() {
            let name = function.and_then(|it| it.name.as_deref());
            let bracketed =
                || format!("[{}]", file.trim_start_matches('[').trim_end_matches(']')).into();
            let names = (name.map_or_else(bracketed, Arc::from), Arc::from(file));
            let label = intern(&mut tables.labels, names.clone());
            if label as usize == tables.names.len() {
                tables.names.push(names);
            }
            let hot_name = name.and_then(|it| it.split(".cold").next());
            let key = |start| (dso, hot_name.map(String::from).ok_or(start));
            tables.sites.push(Site {
                label,
                dso,
                function: start.map(|start| intern(&mut tables.functions, key(start))),
                is_named: name.is_some(),
                is_start: start == Some(offset) && hot_name == name,
                role: name.map(role).unwrap_or_default(),
            });
        }
        number
    }

    /// Appends to `known` the sites that it does not have yet.
    pub fn sync_sites(&self, known: &mut Vec<Site>) {
        known.extend(&self.0.lock().sites[known.len()..]);
    }

    pub fn names(&self, label: u32) -> Names {
        self.0.lock().names[label as usize].clone()
    }
}

fn role(name: &str) -> StackRole {
    match name.trim_start_matches('_') {
        "setjmp" | "sigsetjmp" | "getcontext" => StackRole::SavesContext,
        "Unwind_Resume" => StackRole::ResumesUnwinding,
        _ if name == "__schedule" => StackRole::Schedules,
        _ if name == "__switch_to" => StackRole::SwitchesTasks,
        _ => StackRole::Plain,
    }
}

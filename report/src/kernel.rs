//! The kernel's code: its image, its modules, what it generated, and its patches to them all.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use introspect::listing;
use object::{Object as _, ObjectSymbol, ReadCache};
use recording::format::TAIL;
use x86::PAGE_SIZE;

use super::objects::Object;
use super::search::{self, Bytes, Search};
use super::space::{Mapping, Space};
use super::symbols::{self, Segment};

/// The kernel generates no longer stretch of code by pokes.
const MAX_POKED: u64 = 4 * PAGE_SIZE;

struct Patch {
    time: u64,
    address: u64,
    bytes: Box<[u8]>,
}

pub struct Symbol {
    pub time: u64,
    pub address: u64,
    pub len: u64,
    pub name: String,
    pub is_poked: bool,
}

/// The image or a module.
pub struct Map {
    pub address: u64,
    pub len: u64,
    /// For the image: the address of the symbol whose name ends the path.
    pub offset: u64,
    pub path: PathBuf,
}

#[derive(Default)]
pub struct Kernel {
    pub maps: Vec<Map>,
    pub symbols: Vec<Symbol>,
    /// When each eBPF program was loaded, and the addresses and the code of its functions.
    pub bpf_loads: Vec<(u64, u32)>,
    pub bpf_functions: HashMap<u32, Vec<(u64, Vec<u8>)>>,
    pub space: Space,
    /// By page.
    patches: HashMap<u64, Vec<Patch>>,
    pub patch_times: Vec<u64>,
}

impl Kernel {
    pub fn add_patch(&mut self, time: u64, address: u64, bytes: &[u8]) {
        self.patch_times.push(time);
        // A page is read with the start of the next.
        let (first, last) =
            (address.saturating_sub(TAIL as u64), address.saturating_add(bytes.len() as u64));
        for page in first / PAGE_SIZE..=last / PAGE_SIZE {
            self.patches.entry(page).or_default().push(Patch {
                time,
                address,
                bytes: bytes.into(),
            });
        }
    }

    /// Must follow the last record.
    pub fn complete(&mut self, search: &Search, objects: &mut Vec<Object>) {
        self.patch_times.sort_unstable();
        self.patches.values_mut().for_each(|patches| patches.sort_by_key(|it| it.time));
        let (maps, mut generated) =
            (std::mem::take(&mut self.maps), std::mem::take(&mut self.symbols));
        let mut add = |time, object, segments: &[Segment]| {
            objects.push(object);
            let number = objects.len() as u32 - 1;
            let mappings = segments
                .iter()
                .filter_map(|it| Mapping::of_object(it.address, it.size, number, it.offset));
            mappings.for_each(|mapping| self.space.add(time, mapping));
        };
        // Each of these is mapped over those before, which are the worse sources.
        let anchor = maps
            .iter()
            .find_map(|it| Some((it.path.to_str()?.strip_prefix(search::KERNEL)?, it.offset)));
        add(
            0,
            Object::kernel(None, None),
            &[Segment { address: 1 << 63, size: 1 << 63, offset: 0 }],
        );
        let kcore = search.kcores().into_iter().find(|[kcore, kallsyms]| {
            search.directory.as_ref().is_some_and(|own| kcore.starts_with(own))
                || anchor.is_some_and(|anchor| lists(kallsyms, anchor))
        });
        for Map { address, len, path, .. } in
            maps.iter().filter(|it| kcore.is_none() && it.path.is_absolute())
        {
            let module = Object::new(path.clone(), search.build_ids.get(path).copied());
            let text = match module.found(search).map(|found| &found.bytes) {
                Ok(Bytes::File(file)) => segments(file, None).first().copied(),
                _ => Some(Segment { address: 0, size: *len, offset: 0 }),
            };
            add(0, module, text.map(|text| Segment { address: *address, ..text }).as_slice());
        }
        let loaded_before = generated.iter().filter(|it| it.time == 0 && !it.is_poked);
        loaded_before
            .for_each(|it| add(0, Object::generated(it.name.clone(), 0, None), &[it.segment()]));
        if let Some([kcore, kallsyms]) = kcore {
            add(0, Object::kernel(Some(kcore.clone()), Some(kallsyms)), &segments(&kcore, None));
        } else if let Some(vmlinux) = search.vmlinux() {
            add(0, Object::kernel(Some(vmlinux.clone()), None), &segments(&vmlinux, anchor));
        }

        for symbol in generated.iter().filter(|it| it.time > 0) {
            let code = symbol.is_poked.then(|| vec![0; symbol.len.min(MAX_POKED) as usize]);
            add(
                symbol.time,
                Object::generated(symbol.name.clone(), symbol.time, code),
                &[symbol.segment()],
            );
        }
        generated.sort_by_key(|it| (it.address, it.time));
        // A program that is loaded while perf starts is announced twice.
        self.bpf_loads.sort_by_key(|&load| std::cmp::Reverse(load));
        for (time, id) in std::mem::take(&mut self.bpf_loads) {
            for (address, code) in self.bpf_functions.remove(&id).unwrap_or_default() {
                let named = generated
                    [..generated.partition_point(|it| (it.address, it.time) <= (address, time))]
                    .last();
                let name = named
                    .filter(|it| it.address == address)
                    .map_or_else(|| format!("bpf_prog_{id}"), |it| it.name.clone());
                let segment = Segment { address, size: code.len() as u64, offset: 0 };
                add(time, Object::generated(name, time, Some(code)), &[segment]);
            }
        }
        self.space.complete();
    }

    /// How many patches the page at `address` has had by `time`.
    pub fn patches(&self, address: u64, time: u64) -> usize {
        self.patches
            .get(&(address / PAGE_SIZE))
            .map_or(0, |it| it.partition_point(|it| it.time <= time))
    }

    /// Applies the first `count` of them, from time `since` on, to the `bytes` at `start`.
    pub fn patch(&self, start: u64, bytes: &mut [u8], count: usize, since: u64) {
        let patches = self.patches.get(&(start / PAGE_SIZE)).into_iter().flatten().take(count);
        for patch in patches.filter(|it| it.time >= since) {
            for (at, &new) in (0..).zip(&patch.bytes) {
                let place = patch.address.wrapping_add(at).wrapping_sub(start) as usize;
                bytes.get_mut(place).into_iter().for_each(|byte| *byte = new);
            }
        }
    }
}

impl Symbol {
    fn segment(&self) -> Segment {
        Segment { address: self.address, size: self.len, offset: 0 }
    }
}

/// Whether a list of symbols has this one at this address, as that of another boot would not.
fn lists(kallsyms: &Path, (name, address): (&str, u64)) -> bool {
    let lines = File::open(kallsyms).into_iter().flat_map(|it| BufReader::new(it).lines());
    let mut lines = lines.map_while(Result::ok);
    lines.any(|line| listing::parse(&line).any(|it| (it.name, it.address) == (name, address)))
}

/// The segments of a file, moved so that the symbol `anchor` has its address.
fn segments(path: &Path, anchor: Option<(&str, u64)>) -> Vec<Segment> {
    let cache = search::open(path).map(ReadCache::new);
    let Some(file) = cache.as_ref().and_then(|it| object::File::parse(it).ok()) else {
        return Vec::new();
    };
    let shift = anchor.and_then(|(name, address)| {
        Some(address.wrapping_sub(file.symbol_by_name(name)?.address()))
    });
    let moved =
        |it: Segment| Segment { address: it.address.wrapping_add(shift.unwrap_or(0)), ..it };
    symbols::segments(&file).into_iter().map(moved).collect()
}

//! The kernel's code: its image, its modules, generated code such as eBPF, and text pokes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use introspect::kallsyms;
use object::{Object as _, ObjectSymbol, ReadCache};
use recording::format::PAGE_TAIL;
use x86::PAGE_SIZE;

use super::dso::Dso;
use super::dso_finder::{self, Bytes, DsoFinder};
use super::maps::{Mapping, Maps};
use super::symbols::{self, Segment};

/// The largest out-of-line code, such as a trampoline, that text pokes may define.
const MAX_OUT_OF_LINE_SIZE: u64 = 4 * PAGE_SIZE;

struct Patch {
    time: u64,
    address: u64,
    bytes: Box<[u8]>,
}

/// Generated code, from a KSYMBOL record.
pub struct Ksymbol {
    pub time: u64,
    pub address: u64,
    pub len: u64,
    pub name: String,
    pub is_out_of_line: bool,
}

/// The mapping of the image or of a module.
pub struct KernelMmap {
    pub address: u64,
    pub len: u64,
    /// For the image: the address of the symbol whose name ends the path.
    pub offset: u64,
    pub path: PathBuf,
}

#[derive(Default)]
pub struct Kernel {
    pub mmaps: Vec<KernelMmap>,
    pub symbols: Vec<Ksymbol>,
    /// When each eBPF program was loaded, and the addresses and the code of its functions.
    pub bpf_loads: Vec<(u64, u32)>,
    pub bpf_functions: HashMap<u32, Vec<(u64, Vec<u8>)>>,
    pub maps: Maps,
    /// By page.
    patches: HashMap<u64, Vec<Patch>>,
    pub patch_times: Vec<u64>,
}

impl Kernel {
    pub fn add_patch(&mut self, time: u64, address: u64, bytes: &[u8]) {
        self.patch_times.push(time);
        // A page is read with the start of the next.
        let (first, last) =
            (address.saturating_sub(PAGE_TAIL as u64), address.saturating_add(bytes.len() as u64));
        for page in first / PAGE_SIZE..=last / PAGE_SIZE {
            self.patches.entry(page).or_default().push(Patch {
                time,
                address,
                bytes: bytes.into(),
            });
        }
    }

    /// Builds the kernel's maps. Call it after the last record.
    pub fn complete(&mut self, finder: &DsoFinder, dsos: &mut Vec<Dso>) {
        self.patch_times.sort_unstable();
        self.patches.values_mut().for_each(|patches| patches.sort_by_key(|it| it.time));
        let (mmaps, mut generated) =
            (std::mem::take(&mut self.mmaps), std::mem::take(&mut self.symbols));
        let mut add = |time, dso, segments: &[Segment]| {
            dsos.push(dso);
            let number = dsos.len() as u32 - 1;
            let mappings = segments
                .iter()
                .filter_map(|it| Mapping::of_dso(it.address, it.size, number, it.offset));
            mappings.for_each(|mapping| self.maps.add(time, mapping));
        };
        // Each source is mapped over the worse ones before it.
        let anchor = mmaps
            .iter()
            .find_map(|it| Some((it.path.to_str()?.strip_prefix(dso_finder::KERNEL)?, it.offset)));
        add(0, Dso::kernel(None, None), &[Segment { address: 1 << 63, size: 1 << 63, offset: 0 }]);
        let kcore = finder.kcores().into_iter().find(|[kcore, kallsyms]| {
            finder.directory.as_ref().is_some_and(|directory| kcore.starts_with(directory))
                || anchor.is_some_and(|anchor| has_symbol_at(kallsyms, anchor))
        });
        for KernelMmap { address, len, path, .. } in
            mmaps.iter().filter(|it| kcore.is_none() && it.path.is_absolute())
        {
            let module = Dso::new(path.clone(), finder.build_ids.get(path).copied());
            let text = match module.found(finder).map(|found| &found.bytes) {
                Ok(Bytes::File(file)) => segments(file, None).first().copied(),
                _ => Some(Segment { address: 0, size: *len, offset: 0 }),
            };
            add(0, module, text.map(|text| Segment { address: *address, ..text }).as_slice());
        }
        let loaded_before = generated.iter().filter(|it| it.time == 0 && !it.is_out_of_line);
        loaded_before
            .for_each(|it| add(0, Dso::generated(it.name.clone(), 0, None), &[it.segment()]));
        if let Some([kcore, kallsyms]) = kcore {
            add(0, Dso::kernel(Some(kcore.clone()), Some(kallsyms)), &segments(&kcore, None));
        } else if let Some(vmlinux) = finder.vmlinux() {
            add(0, Dso::kernel(Some(vmlinux.clone()), None), &segments(&vmlinux, anchor));
        }

        for symbol in generated.iter().filter(|it| it.time > 0) {
            let code = symbol
                .is_out_of_line
                .then(|| vec![0; symbol.len.min(MAX_OUT_OF_LINE_SIZE) as usize]);
            add(
                symbol.time,
                Dso::generated(symbol.name.clone(), symbol.time, code),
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
                add(time, Dso::generated(name, time, Some(code)), &[segment]);
            }
        }
        self.maps.complete();
    }

    /// How many patches the page at `address` has had by `time`.
    pub fn patch_count(&self, address: u64, time: u64) -> usize {
        self.patches
            .get(&(address / PAGE_SIZE))
            .map_or(0, |it| it.partition_point(|it| it.time <= time))
    }

    /// Applies the page's first `count` patches, except those before `since`, to the `bytes` at
    /// `start`.
    pub fn apply_patches(&self, start: u64, bytes: &mut [u8], count: usize, since: u64) {
        let patches = self.patches.get(&(start / PAGE_SIZE)).into_iter().flatten().take(count);
        for patch in patches.filter(|it| it.time >= since) {
            for (at, &new) in (0..).zip(&patch.bytes) {
                let index = patch.address.wrapping_add(at).wrapping_sub(start) as usize;
                bytes.get_mut(index).into_iter().for_each(|byte| *byte = new);
            }
        }
    }
}

impl Ksymbol {
    fn segment(&self) -> Segment {
        Segment { address: self.address, size: self.len, offset: 0 }
    }
}

/// Whether a kallsyms file has this symbol at this address, which with KASLR identifies the boot.
fn has_symbol_at(kallsyms: &Path, (name, address): (&str, u64)) -> bool {
    let lines = File::open(kallsyms).into_iter().flat_map(|it| BufReader::new(it).lines());
    let mut lines = lines.map_while(Result::ok);
    lines.any(|line| kallsyms::parse(&line).any(|it| (it.name, it.address) == (name, address)))
}

/// A file's segments, relocated so that the symbol `anchor` is at its given address.
fn segments(path: &Path, anchor: Option<(&str, u64)>) -> Vec<Segment> {
    let cache = dso_finder::open(path).map(ReadCache::new);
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

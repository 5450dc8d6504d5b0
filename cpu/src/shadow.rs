//! Shadow page tables: copies of the guest's, for the few address spaces in which it spends its time.
//!
//! They are a TLB that prefetches, and that a change of CR3 refreshes instead of emptying. So the
//! windows, which hold only what they do, outlast context switches.
//!
//! A guest can tell what a TLB holds. So all here depends only on what the guest does and on where
//! interrupts come, never on the host or on the translator, and a replay goes the same way anywhere.
//! Its numbers are therefore a part of the replay log's format.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use memory::Ram;
use x86::PAGE_SIZE;
use x86::paging::{AccessType, Mapping, UserRegion, user_mapping};
use zerocopy::IntoBytes;

use crate::WindowUse;
use crate::jit::{REGION_PAGES, REGION_SIZE, WINDOWS, WindowPage};
use crate::vcpu::Core;

/// An address space gets shadow tables when it has two of so many successive samples.
const RECENT_SAMPLES: usize = 16;

/// Each sample pays for refreshing so many regions, which takes a tenth of a timer's tick.
const SAMPLE_BUDGET: usize = 3000;
const MAX_BUDGET: usize = 16 * SAMPLE_BUDGET;

/// 8 GiB, if they are full. Each takes 4 KiB.
const MAX_REGIONS: usize = 4096;

/// The source of a region whose entries were read at different times. No walk finds it.
const MIXED: UserRegion = UserRegion::Table(u64::MAX);

/// A fill reads so many entries of a table that it has read before, since each page fault causes one.
const FILL_PAGES: usize = 32;

type Entries = [u64; REGION_PAGES];

fn read_entries(ram: &Ram, source: UserRegion) -> Entries {
    let mut entries = [0; _];
    match source {
        UserRegion::Table(table) => ram.read_page(table, entries.as_mut_bytes()),
        UserRegion::Large(first) => entries = std::array::from_fn(|it| part_of_large(first, it)),
        UserRegion::Other => {}
    }
    entries
}

fn part_of_large(first: u64, index: usize) -> u64 {
    first + index as u64 * PAGE_SIZE
}

#[derive(Clone)]
pub struct Region {
    /// A large page is read again only if this has changed.
    source: UserRegion,
    entries: Box<Entries>,
}

impl Region {
    #[inline]
    fn mapping(&self, index: usize) -> Option<Mapping> {
        user_mapping(match self.source {
            // That spares a miss in the host's cache.
            UserRegion::Large(first) => part_of_large(first, index),
            _ => self.entries[index],
        })
    }

    /// Of the `new` entries from `first` on, takes the one at `own`, and all that are not in use.
    fn fill(&mut self, first: usize, new: &[u64], own: usize) {
        for (page, (entry, &new)) in (first..).zip(self.entries[first..].iter_mut().zip(new)) {
            if *entry != new && (page == own || user_mapping(*entry).is_none()) {
                *entry = new;
            } else if *entry != new {
                self.source = MIXED;
            }
        }
    }

    /// Likewise, with the entries of `source`.
    fn fill_from(&mut self, ram: &Ram, source: UserRegion, own: usize) {
        match (std::mem::replace(&mut self.source, source), source) {
            (old, UserRegion::Table(table)) if old == source => {
                let (first, mut new) = (own - own % FILL_PAGES, [0u64; FILL_PAGES]);
                ram.read_page(table + (first * size_of::<u64>()) as u64, new.as_mut_bytes());
                self.fill(first, &new, own);
            }
            _ => self.fill(0, &read_entries(ram, source), own),
        }
    }

    /// The most that a window may have at the page with this `index`.
    pub fn allows(&self, index: usize) -> WindowPage {
        let page = |it: Mapping| WindowPage::of(it.frame, it.writable && it.dirty);
        self.mapping(index).map_or(WindowPage::new(), page)
    }
}

#[derive(Clone)]
struct AddressSpace {
    cr3: u64,
    /// By linear address.
    regions: HashMap<u64, Region>,
    budget: usize,
    last_sample: u64,
}

/// One vCPU's. An address space has the window with its own index.
#[derive(Clone, Default)]
pub struct ShadowTables {
    spaces: [Option<AddressSpace>; WINDOWS],
    /// The one that CR3 names, unless it has had no budget for a refresh.
    current: Option<usize>,
    /// CR3 at the last interrupts of user code, and how many there have been.
    recent: [Option<u64>; RECENT_SAMPLES],
    samples: u64,
}

impl ShadowTables {
    #[inline]
    pub fn current(&self) -> Option<usize> {
        self.current
    }

    /// The current address space's region with `address`.
    #[inline]
    pub fn region(&self, address: u64) -> Option<&Region> {
        self.spaces[self.current?].as_ref()?.regions.get(&region_start(address))
    }

    /// The mapping of `address`, unless a walk is needed to set its dirty bit.
    #[inline]
    pub fn look_up(&self, address: u64, intent: AccessType) -> Option<Mapping> {
        let mapping = self.region(address)?.mapping(page_index(address))?;
        (mapping.dirty || intent != AccessType::Write).then_some(mapping)
    }

    /// Roughly the memory that they take.
    pub fn bytes(&self) -> usize {
        self.spaces.iter().flatten().map(|it| it.regions.len() * size_of::<Entries>()).sum()
    }

    fn index_of(&self, cr3: u64) -> Option<usize> {
        self.spaces.iter().position(|space| space.as_ref().is_some_and(|it| it.cr3 == cr3))
    }

    /// A place that is free, or else the one whose last sample is the oldest.
    fn oldest(&self) -> usize {
        let last_sample = |&index: &usize| self.spaces[index].as_ref().map(|it| it.last_sample);
        (0..WINDOWS).min_by_key(last_sample).expect("there are some")
    }

    fn is_in_use(&self, index: usize) -> bool {
        let is_recent = |it: &AddressSpace| self.samples - it.last_sample <= RECENT_SAMPLES as u64;
        self.spaces[index].as_ref().is_some_and(is_recent)
    }
}

pub fn region_start(address: u64) -> u64 {
    address - address % REGION_SIZE
}

pub fn page_index(address: u64) -> usize {
    (address % REGION_SIZE / PAGE_SIZE) as usize
}

impl Core<'_> {
    fn can_shadow(&self) -> bool {
        let is_wanted = self.windows.usage != WindowUse::Never || self.is_deterministic();
        let efer = self.state.efer;
        is_wanted && efer.long_mode_active() && efer.no_execute() && !self.vmx.is_nested()
    }

    /// Must be called when an interrupt comes. Those of user code are a profile that costs nothing.
    pub fn sample_address_space(&mut self) {
        if self.state.cpl() != 3 || !self.can_shadow() {
            return;
        }
        self.jit.count_sample(self.state.rip);
        let (shadow, cr3) = (&mut *self.shadow, self.state.cr3);
        let is_frequent = shadow.recent.contains(&Some(cr3));
        shadow.samples += 1;
        shadow.recent[shadow.samples as usize % RECENT_SAMPLES] = Some(cr3);
        let oldest = Some(shadow.oldest()).filter(|&it| is_frequent && !shadow.is_in_use(it));
        if let Some(index) = shadow.index_of(cr3).or(oldest) {
            self.count_sample(index);
        }
    }

    /// Gives the current address space shadow tables at once, if it can have any.
    #[cold]
    pub fn force_shadow_tables(&mut self) {
        if self.can_shadow() {
            self.shadow.samples += 1;
            self.count_sample(self.shadow.index_of(self.state.cr3).unwrap_or(self.shadow.oldest()));
        }
    }

    /// Counts one for the current address space, which has or takes the place with this `index`.
    fn count_sample(&mut self, index: usize) {
        let (shadow, cr3) = (&mut *self.shadow, self.state.cr3);
        let replaces = shadow.spaces[index].take_if(|it| it.cr3 != cr3).is_some();
        let new = || AddressSpace { cr3, regions: HashMap::default(), budget: 0, last_sample: 0 };
        let space = shadow.spaces[index].get_or_insert_with(new);
        (space.budget, space.last_sample) =
            ((space.budget + SAMPLE_BUDGET).min(MAX_BUDGET), shadow.samples);
        if replaces {
            self.reset_window(index);
        }
        if self.shadow.current.is_none() {
            self.flush_tlb_local();
        }
    }

    /// Must follow each flush of the guest's that goes beyond one page.
    pub fn refresh_shadow_tables(&mut self) {
        self.shadow.current = None;
        let index = self.shadow.index_of(self.state.cr3).filter(|_| self.can_shadow());
        let Some((index, space)) =
            index.and_then(|it| Some((it, self.shadow.spaces[it].as_mut()?)))
        else {
            return;
        };
        let Some(rest) = space.budget.checked_sub(space.regions.len() + 1) else { return };
        (space.budget, self.shadow.current) = (rest, Some(index));
        let mut regions = std::mem::take(&mut space.regions);
        let had_regions = !regions.is_empty();
        regions.retain(|&start, region| {
            self.refresh_region(index, start, region);
            region.source != UserRegion::Other
        });
        if had_regions && regions.is_empty() {
            // Its process has gone, and another has the same top table.
            (self.shadow.spaces[index], self.shadow.current) = (None, None);
            self.reset_window(index);
        } else if let Some(space) = &mut self.shadow.spaces[index] {
            space.regions = regions;
        }
    }

    /// Must follow the guest's flush of the page at `address`.
    pub fn refresh_shadow_page(&mut self, address: u64) {
        let (Some(index), start) = (self.shadow.current, region_start(address)) else { return };
        if let Some(mut region) = self.regions(index).remove(&start) {
            self.refresh_region(index, start, &mut region);
            self.regions(index).insert(start, region);
        }
    }

    /// Must follow a walk for `address` that has succeeded. It replaces no entry for another page that
    /// is in use, since the running block may have checked that page already.
    pub fn fill_shadow_tables(&mut self, address: u64) {
        let Some(index) = self.shadow.current.filter(|_| address >> 47 == 0) else { return };
        let (start, own) = (region_start(address), page_index(address));
        let source = UserRegion::at(self.ram, self.state.cr3, start);
        let regions = &mut self.shadow.spaces[index].as_mut().expect("it is current").regions;
        let is_full = regions.len() == MAX_REGIONS;
        let region = match regions.entry(start) {
            Entry::Vacant(_) if is_full => return,
            entry => entry.or_insert_with(|| Region { source: MIXED, entries: Box::new([0; _]) }),
        };
        let was_in_use = user_mapping(region.entries[own]).is_some();
        region.fill_from(self.ram, source, own);
        if was_in_use {
            let region = self.regions(index).remove(&start).expect("it has just been filled");
            self.jit.flush_tlb_slot(address);
            self.restrict_window(index, start, &region);
            self.regions(index).insert(start, region);
        }
    }

    fn regions(&mut self, index: usize) -> &mut HashMap<u64, Region> {
        &mut self.shadow.spaces[index].as_mut().expect("the current address space").regions
    }

    fn refresh_region(&mut self, index: usize, start: u64, region: &mut Region) {
        let source = UserRegion::at(self.ram, self.state.cr3, start);
        if matches!(source, UserRegion::Large(_)) && source == region.source {
            return;
        }
        let new = read_entries(self.ram, source);
        region.source = source;
        if new == *region.entries {
            return;
        }
        for (page, (old, new)) in (0..).zip(region.entries.iter().zip(&new)) {
            if old != new {
                self.jit.flush_tlb_slot(start + page * PAGE_SIZE);
            }
        }
        *region.entries = new;
        self.restrict_window(index, start, region);
    }
}

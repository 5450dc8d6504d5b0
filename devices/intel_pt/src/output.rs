//! Where the bytes go: ToPA and single-range output (SDM vol. 3, "Trace Output").

use pt::packet;

use crate::backpressure::Ring;
use crate::spec::{MaskPointers, TopaEntry};
use crate::{LogEntry, OutputMemory};

/// How far ahead the tables are searched for INT and STOP. No batch makes this many bytes.
const LOOKAHEAD: u64 = 64 << 10;

/// The smallest ring that a late PMI cannot fill. The host source's come 16 KiB late, and Linux may put
/// the STOP only a quarter of the ring after its INT.
const MIN_RING_FOR_LATE_PMIS: u64 = 128 << 10;

/// A unit with one entry to a table stops at the end of each region, so it sends its PMI this far
/// ahead. Linux skips a rest of at most this size.
const PMI_MARGIN: u64 = 512;

/// How many entries one walk along a ring reads.
const WALK_LIMIT: usize = 256;

/// Smaller regions would lose too much to [`Output::pad_first_page`].
const MIN_PADDED_REGION: u64 = 32 << 10;

const MISALIGNED: &str = "a region is not aligned to its size";
const NOT_IN_RAM: &str = "a region is not in RAM";

/// Why output has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutputStop {
    /// A region with STOP is full.
    Stopped,
    /// The registers or the tables are malformed, or name something other than RAM.
    Error(&'static str),
    /// The same, on request.
    Injected,
}

/// IA32_RTIT_OUTPUT_BASE and IA32_RTIT_OUTPUT_MASK_PTRS.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pointers {
    pub base: u64,
    pub mask: MaskPointers,
}

impl Pointers {
    /// Reads the entry pointed at. An END is followed at once, so the guest never sees its index.
    fn topa_entry(&mut self, memory: &impl OutputMemory) -> Result<TopaEntry, OutputStop> {
        // This runs at most twice, as an END leads to entry 0, which must not be another.
        loop {
            let index = self.mask.mask_or_index();
            require(
                self.base.is_multiple_of(x86::PAGE_SIZE),
                "the table is not aligned to a page",
            )?;
            let address = self.base + u64::from(index) * size_of::<u64>() as u64;
            let entry =
                memory.read_u64(address).ok_or(OutputStop::Error("the table is not in RAM"));
            let entry = TopaEntry::from_bits(entry?);
            require(!entry.has_reserved_bits(), "an entry has reserved bits")?;
            if !entry.end() {
                require(entry.address().is_multiple_of(entry.size()), MISALIGNED)?;
                return Ok(entry);
            }
            require(index != 0, "a table begins with END")?;
            require(!entry.interrupt() && !entry.stop(), "an END has INT or STOP")?;
            self.base = entry.address();
            self.mask.set_mask_or_index(0);
        }
    }

    /// The bytes in the regions after this one, up to the end of the first with INT or STOP.
    fn room_after(mut self, memory: &impl OutputMemory) -> u64 {
        let mut room = 0;
        while room < LOOKAHEAD {
            self.mask = self.mask.next_entry();
            let Ok(entry) = self.topa_entry(memory) else { break };
            room += entry.size();
            if entry.interrupt() || entry.stop() {
                break;
            }
        }
        room
    }
}

fn require(condition: bool, otherwise: &'static str) -> Result<(), OutputStop> {
    condition.then_some(()).ok_or(OutputStop::Error(otherwise))
}

/// The stretch of RAM that is being filled.
#[derive(Clone, Copy, Debug, Default)]
struct Region {
    address: u64,
    size: u64,
    interrupt: bool,
    stop: bool,
    room_after: u64,
    /// The offset at which the PMI is due, if that is before the end.
    early_pmi: Option<u64>,
}

/// The output registers, and the region that they point into while the unit traces.
#[derive(Clone, Debug)]
pub(crate) struct Output<M> {
    pub pointers: Pointers,
    /// A region with INT has filled.
    pub pmi_due: bool,
    /// The number of bytes since the unit was made.
    pub written: u64,
    /// The entries that have not been taken, if the log is on.
    pub log: Option<Vec<LogEntry>>,
    memory: M,
    multiple_entries: bool,
    topa: bool,
    region: Region,
}

impl<M: OutputMemory> Output<M> {
    pub fn new(memory: M, multiple_entries: bool) -> Self {
        let (pointers, region) = Default::default();
        let (pmi_due, written, log, topa) = Default::default();
        Self { pointers, pmi_due, written, log, memory, multiple_entries, topa, region }
    }

    pub fn log(&mut self, entry: LogEntry) {
        self.log.iter_mut().for_each(|log| log.push(entry));
    }

    /// Finds the region anew: drivers edit the tables whenever tracing is off.
    pub fn open(&mut self, topa: bool) -> Result<(), OutputStop> {
        self.topa = topa;
        let region = if topa { self.topa_region() } else { self.single_range() };
        if self.pointers.base < x86::PAGE_SIZE || region.is_ok_and(|it| it.address < x86::PAGE_SIZE)
        {
            self.log(LogEntry::PageZero);
        }
        self.region = region?;
        let Region { address, size, interrupt, stop, early_pmi, .. } = self.region;
        let entry = topa.then_some((self.pointers.base, self.pointers.mask.mask_or_index()));
        let (offset, interrupt) = (self.offset(), interrupt || early_pmi.is_some());
        self.log(LogEntry::Region { entry, address, size, offset, interrupt, stop });
        require(offset < size, "the offset lies beyond its region")?;
        require(self.memory.is_ram(address, size), NOT_IN_RAM)
    }

    fn topa_region(&mut self) -> Result<Region, OutputStop> {
        let entry = self.pointers.topa_entry(&self.memory)?;
        let (interrupt, stop) = (entry.interrupt(), entry.stop());
        let room_after = if interrupt || stop { 0 } else { self.pointers.room_after(&self.memory) };
        let (address, size) = (entry.address(), entry.size());
        let mut region = Region { address, size, interrupt, stop, room_after, early_pmi: None };
        if !self.multiple_entries {
            self.require_single_entry()?;
            if interrupt && self.offset() < size - PMI_MARGIN {
                (region.interrupt, region.early_pmi) = (false, Some(size - PMI_MARGIN));
            }
        }
        Ok(region)
    }

    /// The entry must be the table's first, and the second an END that leads back to it.
    fn require_single_entry(&self) -> Result<(), OutputStop> {
        let second = self.memory.read_u64(self.pointers.base + 8);
        let leads_back = |entry: TopaEntry| entry.end() && entry.address() == self.pointers.base;
        let is_single = self.pointers.mask.mask_or_index() == 0
            && second.map(TopaEntry::from_bits).is_some_and(leads_back);
        require(is_single, "this processor takes one entry to a table, and an END back to it")
    }

    fn single_range(&self) -> Result<Region, OutputStop> {
        let (address, size) =
            (self.pointers.base, self.pointers.mask.with_offset(0).into_bits() + 1);
        require(size.is_power_of_two(), "the mask of the single range has holes")?;
        require(address.is_multiple_of(size), MISALIGNED)?;
        Ok(Region { address, size, room_after: LOOKAHEAD, ..Region::default() })
    }

    /// The size of the open region, unless that is one of a ToPA.
    pub fn single_range_size(&self) -> Option<u64> {
        (!self.topa).then_some(self.region.size)
    }

    /// Points the registers at a new table, whose one region is the page after it.
    pub fn write_one_page_table(&mut self, table: u64) {
        let own = TopaEntry::new().with_page(table / x86::PAGE_SIZE);
        let entries = [own.with_page(own.page() + 1), own.with_end(true)].map(TopaEntry::into_bits);
        // If this is not RAM, enabling says so.
        _ = self.memory.write_bytes(table, entries.map(u64::to_le_bytes).as_flattened());
        self.pointers = Pointers { base: table, ..Pointers::default() };
    }

    /// Whether the tables are too short to take trace that comes in bursts before they stop.
    pub fn needs_prompt_pmis(&self) -> bool {
        let (mut pointers, mut size, mut stops, mut first) = (self.pointers, 0, false, None);
        while size < MIN_RING_FOR_LATE_PMIS {
            let Ok(entry) = pointers.topa_entry(&self.memory) else { break };
            if first == Some(entry.address()) {
                break;
            }
            first.get_or_insert(entry.address());
            (size, stops) = (size + entry.size(), stops || entry.stop());
            pointers.mask = pointers.mask.next_entry();
        }
        !self.multiple_entries || stops && size < MIN_RING_FOR_LATE_PMIS
    }

    /// Walks the tables from the open region on. A unit with one entry to a table shows no ring.
    pub fn ring(&self) -> Ring {
        let (mut pointers, mut ring, mut stop) = (self.pointers, Ring::default(), None);
        let entry_of = |it: Pointers| (it.base, it.mask.mask_or_index());
        for index in 0..WALK_LIMIT {
            let entry = pointers.topa_entry(&self.memory);
            let (Ok(entry), true) = (entry, self.topa && self.multiple_entries) else {
                return Ring::default();
            };
            ring.has_more = index == 0 || entry_of(pointers) != entry_of(self.pointers);
            if !ring.has_more {
                break;
            }
            ring.size += entry.size();
            stop = stop.or(entry.stop().then_some((ring.size, entry.interrupt())));
            pointers.mask = pointers.mask.next_entry();
        }
        let room = stop.filter(|it| it.1).map(|it| it.0.saturating_sub(self.offset()));
        Ring { room, has_more: ring.has_more && stop.is_none(), ..ring }
    }

    /// Pads a trace that would end within a region's first page to the end of that page.
    ///
    /// A reader's tail is a place where a trace ended. Linux counts whole pages from the head to the
    /// tail, so with a tail in a first page it can put the STOP behind the head, and overwrite unread trace.
    pub fn pad_first_page(&mut self) -> Result<(), OutputStop> {
        const PADDING: [u8; x86::PAGE_SIZE as usize] = [packet::PAD; _];
        match PADDING.get(self.offset() as usize..) {
            Some(rest) if self.offset() != 0 && self.region.size >= MIN_PADDED_REGION => {
                self.copy(rest)
            }
            _ => Ok(()),
        }
    }

    fn offset(&self) -> u64 {
        self.pointers.mask.offset().into()
    }

    /// At least this many bytes fit before a PMI is due or output stops.
    #[inline]
    pub fn room(&self) -> u64 {
        self.region.early_pmi.unwrap_or(self.region.size + self.region.room_after) - self.offset()
    }

    /// Appends the bytes of one call to the encoder.
    pub fn write(&mut self, packets: &[u8]) -> Result<(), OutputStop> {
        let mut done = 0;
        while done < packets.len() {
            let space = (self.region.size - self.offset()) as usize;
            if packets.len() - done < space {
                return self.copy(&packets[done..]);
            }
            // Padding takes the place of a cut packet, so that all before a stop decodes.
            let end = done + space;
            let whole = if self.region.stop {
                packet::decodable_prefix(&packets[..end]).max(done)
            } else {
                end
            };
            self.copy(&packets[done..whole])?;
            (whole..end).try_for_each(|_| self.copy(&[packet::PAD]))?;
            self.leave_region()?;
            done = end;
        }
        Ok(())
    }

    fn copy(&mut self, bytes: &[u8]) -> Result<(), OutputStop> {
        let offset = self.offset();
        require(self.memory.write_bytes(self.region.address + offset, bytes), NOT_IN_RAM)?;
        let end = offset + bytes.len() as u64;
        self.pointers.mask.set_offset(end as u32);
        self.written += bytes.len() as u64;
        self.pmi_due |= self.region.early_pmi.take_if(|due| end >= *due).is_some();
        Ok(())
    }

    fn leave_region(&mut self) -> Result<(), OutputStop> {
        self.pmi_due |= self.region.interrupt;
        if self.region.stop {
            // The offset stays at the region's size, by which drivers know that trace was lost.
            return Err(OutputStop::Stopped);
        }
        if self.topa {
            self.pointers.mask = self.pointers.mask.next_entry();
        } else {
            self.pointers.mask.set_offset(0);
        }
        self.open(self.topa)
    }
}

//! Turns the trace of a host thread that runs a guest into the guest's [flow](flow).
//!
//! The stream mixes the host's code with the guest's. Nothing of it is copied: packets are parsed,
//! those of the host are dropped, and the guest's flow is joined across its exits. The host must
//! trace both privilege levels, without return compression and without address filters.

mod demux;
mod time;

use flow::ledger::Cause;
use flow::{Batch, Detail, TraceContext};

use self::demux::Demux;
use crate::encoder::Config;
use crate::packet::{Rates, ReadError, Reader};

/// How many bytes are parsed at a time.
const CHUNK_SIZE: usize = 16 << 10;

/// How the host's processor writes its packets.
#[derive(Clone, Copy, Debug)]
pub struct HostFormat {
    /// Its clocks.
    pub rates: Rates,
    /// Addresses include the base of the code segment.
    pub linear_addresses: bool,
}

/// Whether such a stream has all that an encoder with `config` needs. It shows no direct branch, no
/// PTWRITE's address, no time finer than an MTC, and not every change of CR3.
pub fn can_serve(config: &Config) -> bool {
    let is_plain = config.detail() == Detail::Branches && config.cr3.is_none();
    is_plain && !config.ptwrite && config.cyc_threshold.is_none()
}

/// Where the host's processor writes a TIP, among the TNT bits of the branches around it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TipOrder {
    /// After the earlier branches and before the later ones.
    #[default]
    InOrder,
    /// Perhaps after some later ones: the SDM's "Deferred TIPs". Flow then keeps the order of the
    /// packets, which the encoder passes on, and its batches may cross privilege levels.
    Deferred,
}

impl TipOrder {
    /// Whether a stream in this order can be encoded with `config`, given that [`can_serve`] holds.
    /// With deferred TIPs, only the code could tell the kernel's TNT bits from user code's.
    pub fn can_serve(self, config: &Config) -> bool {
        self == Self::InOrder || config.kernel && config.user
    }
}

/// The clocks as they were read after the bytes in hand had been written.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClockSample {
    /// The guest's TSC.
    pub tsc: u64,
    /// The guest's TSC less the host's.
    pub offset: u64,
}

/// One vCPU's stream. It takes any bytes, in pieces of any size, in bounded memory.
#[derive(Debug)]
pub struct Rewriter {
    /// The bytes that have not been parsed, and the reader's state before them.
    unread: Vec<u8>,
    reader: Reader<'static>,
    needs_psb: bool,
    demux: Demux,
}

impl Rewriter {
    /// For a stream that begins while the vCPU is out of the guest, at `context`.
    pub fn new(format: HostFormat, context: TraceContext, now: ClockSample) -> Self {
        let demux = Demux::new(format, context);
        let mut new = Self { unread: Vec::new(), reader: Reader::new(&[]), needs_psb: true, demux };
        new.resume_at(context, now);
        new
    }

    /// For a processor that writes its TIPs in this `order`. No bytes must have been fed.
    #[must_use]
    pub fn with_tip_order(mut self, order: TipOrder) -> Self {
        self.demux.set_tip_order(order);
        self
    }

    /// Parses the next bytes, and gives `sink` all flow up to the last known address.
    pub fn feed(&mut self, bytes: &[u8], now: ClockSample, sink: &mut impl FnMut(Batch<'_>)) {
        self.demux.time.sample = now;
        for piece in bytes.chunks(CHUNK_SIZE) {
            self.unread.extend_from_slice(piece);
            let mut reader = self.reader.continued(&self.unread);
            while !self.needs_psb || reader.sync() {
                self.needs_psb = self.demux.parse(&mut reader, sink) == ReadError::Malformed;
                if !self.needs_psb {
                    break;
                }
                self.demux.lose(Cause::HardwareOverflow);
            }
            let parsed = self.unread.len() - reader.rest().len();
            self.reader = reader.continued(&[]);
            self.unread.drain(..parsed);
            self.demux.deliver_to_last_jump(sink);
        }
    }

    /// Says that bytes are missing before the next.
    pub fn lose(&mut self, cause: Cause) {
        self.unread.clear();
        self.needs_psb = true;
        self.demux.lose(cause);
    }

    /// Delivers all flow. The stream must have been fed to its end, with the vCPU out of the guest at `context`.
    pub fn flush(
        &mut self,
        context: TraceContext,
        now: ClockSample,
        sink: &mut impl FnMut(Batch<'_>),
    ) {
        self.demux.flush(context, now, sink);
    }

    /// Says that the vCPU will enter the guest at `context`, and that the sinks know how it got there.
    pub fn resume_at(&mut self, context: TraceContext, now: ClockSample) {
        self.demux.resume_at(context, now);
    }

    /// How often the stream has entered and left the guest.
    pub fn transitions(&self) -> Transitions {
        self.demux.transitions
    }
}

/// Counts of VM entries and exits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transitions {
    /// Into the guest.
    pub entries: u64,
    /// Out of it.
    pub exits: u64,
}

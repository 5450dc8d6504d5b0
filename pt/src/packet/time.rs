//! Tracks the TSC through TSC, TMA and MTC packets.

/// The width of a TSC packet.
const TSC_BITS: u32 = 56;

/// What a reader must know of a processor's clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    /// So many ticks of the TSC last as long as so many of the crystal: CPUID leaf 0x15.
    pub tsc_ratio: (u32, u32),
    /// The MTC period is two to this power, at most 15, in crystal ticks.
    pub mtc_frequency: u8,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TscTracker {
    /// The last TSC packet, less the ticks since the crystal's last.
    stamp: Option<u64>,
    /// The low bits of the crystal's count, once a TMA has given them, and how many are known.
    crystal: Option<(u64, u8)>,
    /// The ticks of each clock since that TSC packet.
    crystal_ticks: u64,
    elapsed: u64,
}

impl TscTracker {
    pub fn tsc(&mut self, stamp: u64) {
        *self = Self { stamp: Some(stamp), ..Self::default() };
    }

    pub fn tma(&mut self, crystal: u16, fast_counter: u16) {
        self.stamp = self.stamp.map(|stamp| stamp.wrapping_sub(fast_counter.into()));
        (self.crystal, self.crystal_ticks) = (Some((crystal.into(), u16::BITS as u8)), 0);
        self.elapsed = fast_counter.into();
    }

    pub fn mtc(&mut self, count: u8, rates: &Rates) {
        let Some((crystal, known_bits)) = self.crystal else { return };
        let shift = rates.mtc_frequency.min(15);
        let (new, new_bits) = (u64::from(count) << shift, shift + u8::BITS as u8);
        self.crystal_ticks += new.wrapping_sub(crystal) % (1 << known_bits.min(new_bits));
        self.crystal = Some((new, new_bits));
        let (ticks, crystal_ticks) = rates.tsc_ratio;
        self.elapsed =
            self.crystal_ticks.wrapping_mul(ticks.into()) / u64::from(crystal_ticks.max(1));
    }

    /// The time plus `offset`, with the upper bits that bring it closest to `reference`.
    pub fn read(&self, offset: u64, reference: u64) -> Option<u64> {
        let low_bits = self.stamp?.wrapping_add(self.elapsed).wrapping_add(offset);
        let unused = u64::BITS - TSC_BITS;
        Some(
            reference.saturating_add_signed(
                (low_bits.wrapping_sub(reference) << unused) as i64 >> unused,
            ),
        )
    }
}

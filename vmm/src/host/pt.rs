//! Whether this user can trace a vCPU's thread with the host's own PT unit.

use perf_host::{Mode, Pmu, Target, TraceOptions, Tracer};
use pt::host::{HostFormat, TipOrder};
use pt::packet::Rates;

use crate::error::Unavailable;

/// The host's AUX ring. The guest's PMI is late by about the watermark.
const RING: TraceOptions =
    TraceOptions { mode: Mode::Stream { watermark: 16 << 10 }, size: 4 << 20, min_size: 256 << 10 };

/// The variable that gives the ring another size, in KiB, in order to test loss.
const RING_KIB: &str = "PTVMM_HOST_RING_KIB";

/// The usable MTC periods, best first.
const MTC_FREQUENCIES: [u8; 3] = [3, 0, 6];

/// The Xeons with erratum SKZ84: under a TSC offset, each TMA packet in a guest is corrupt and a byte
/// too long. Without MTC there is no TMA.
const MODELS_WITH_BAD_TMA: [u32; 7] = [0x55, 0x6A, 0x6C, 0x8F, 0xAD, 0xAE, 0xCF];

/// The host's PT unit, and the configuration to trace with.
#[derive(Clone, Copy, Debug)]
pub struct HostPt {
    target: Target,
    pub format: HostFormat,
    /// Whether it defers TIPs, which only tracing a guest reveals.
    pub tip_order: TipOrder,
}

impl HostPt {
    /// Finds the unit and checks that it opens. Only running a guest shows whether it traces under
    /// VMX.
    pub fn find() -> Result<Self, Unavailable> {
        let pmu = Pmu::find("intel_pt")?;
        let tsc_ratio = pmu.attribute("tsc_art_ratio").and_then(|ratio| {
            let (ticks, crystal_ticks) = ratio.split_once(':')?;
            Some((ticks.parse().ok()?, crystal_ticks.parse().ok().filter(|&it| it != 0)?))
        });
        let signature = std::arch::x86_64::__cpuid(1).eax;
        let mtc = tsc_ratio.and(mtc_frequency(pmu.capability("mtc_periods"), signature));
        // No return compression, which the host's own calls would corrupt. The PSB period stays at
        // its shortest.
        let config = pmu.config(&[
            ("tsc", 1),
            ("noretcomp", 1),
            ("mtc", mtc.is_some().into()),
            ("mtc_period", mtc.unwrap_or(0).into()),
        ])?;
        let format = HostFormat {
            rates: Rates {
                tsc_ratio: tsc_ratio.unwrap_or((1, 1)),
                mtc_frequency: mtc.unwrap_or(0),
            },
            linear_addresses: pmu.capability("payloads_lip") != 0,
        };
        let host = Self {
            target: Target::this_thread(pmu.kind(), config),
            format,
            tip_order: TipOrder::InOrder,
        };
        host.open().map(|_| host)
    }

    /// A tracer of the calling thread.
    pub fn open(&self) -> Result<Tracer, Unavailable> {
        let parse = |text: std::ffi::OsString| {
            let kib = text.to_str().and_then(|it| it.parse::<u16>().ok());
            kib.ok_or(Unavailable {
                reason: format!("{RING_KIB} is {text:?}"),
                cure: "give a number up to 65535, or unset it",
            })
        };
        let size =
            std::env::var_os(RING_KIB).map(parse).transpose()?.map(|kib| usize::from(kib) << 10);
        Ok(Tracer::open(
            self.target,
            size.map_or(RING, |size| TraceOptions { size, min_size: size, ..RING }),
        )?)
    }
}

/// The best of the `offered` MTC periods, for the processor with this CPUID `signature`.
fn mtc_frequency(offered: u64, signature: u32) -> Option<u8> {
    let (family, model) = (signature >> 8 & 0xF, signature >> 12 & 0xF0 | signature >> 4 & 0xF);
    let has_erratum = family == 6 && MODELS_WITH_BAD_TMA.contains(&model);
    MTC_FREQUENCIES.into_iter().find(|n| offered >> n & 1 != 0).filter(|_| !has_erratum)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_xeon_that_corrupts_tma_gets_no_mtc() {
        let [skylake, skylake_server, sapphire_rapids] =
            [0x506E3, 0x50654, 0x806F8].map(|signature| super::mtc_frequency(0x249, signature));
        assert_eq!([skylake, skylake_server, sapphire_rapids], [Some(3), None, None]);
    }
}

//! Writes the stream that a host's processor would for a known run of a guest program, by the SDM's
//! rules and without the encoder; and takes such a stream to a guest's buffer.

use std::ops::Range;
use std::path::Path;

use flow::TraceContext;
use flow::ledger::LossRecorder;
use iced_x86::{Decoder, FlowControl, Instruction, Mnemonic};
use intel_pt::{Clock, Features, IntelPt};
use object::{Object, ObjectSegment};
use pt::host::{ClockSample, HostFormat, Rewriter};
use pt::packet::Rates;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

pub const GUEST_CR3: u64 = 0x0123_4000;
pub const GUEST_KERNEL: Range<u64> = 0xFFFF_FFFF_8100_0000..0xFFFF_FFFF_8200_0000;
/// The host's kernel, and ptvmm.
const HOST_CODE: [u64; 2] = [0xFFFF_FFFF_C000_0000, 0x5555_0000_0000];
const HOST_CR3: u64 = 0x0007_7777_7000;
const TSC_OFFSET: u64 = 0u64.wrapping_sub(1 << 40);
const PSB_PERIOD: usize = 2048;
const FORMAT: HostFormat =
    HostFormat { rates: Rates { tsc_ratio: (100, 1), mtc_frequency: 3 }, linear_addresses: false };

const TIP: u8 = 0x0D;
const TIP_PGE: u8 = 0x11;
const FUP: u8 = 0x1D;

/// The instructions at `addresses`, one in hexadecimal on each line, in a static `program`.
pub fn instructions(program: &Path, addresses: &str) -> Vec<Instruction> {
    let bytes = std::fs::read(program).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let decode = |line| {
        let ip = u64::from_str_radix(line, 16).unwrap();
        let segment = file
            .segments()
            .find(|it| (it.address()..it.address() + it.size()).contains(&ip))
            .unwrap();
        Decoder::with_ip(64, &segment.data().unwrap()[(ip - segment.address()) as usize..], ip, 0)
            .decode()
    };
    addresses.lines().map(decode).collect()
}

/// A stretch that an overflow took.
#[derive(Debug)]
pub struct Gap {
    /// The index of the first instruction that left no packet.
    pub from: usize,
    /// That of the first after a PIP has shown whose code runs.
    pub to: usize,
}

pub struct HostStream {
    pub bytes: Vec<u8>,
    pub gaps: Vec<Gap>,
    rng: fastrand::Rng,
    /// One in so many instructions is followed by an exit, and one in so many exits by an overflow.
    exit_odds: u32,
    overflow_odds: u32,
    tnt: u64,
    last_ip: u64,
    last_psb: usize,
    crystal: u64,
    in_guest: bool,
}

impl HostStream {
    pub fn new(seed: u64, exit_odds: u32, overflow_odds: u32) -> Self {
        let (bytes, gaps, rng) = (Vec::new(), Vec::new(), fastrand::Rng::with_seed(seed));
        let mut stream = Self {
            bytes,
            gaps,
            rng,
            exit_odds,
            overflow_odds,
            tnt: 1,
            last_ip: 0,
            last_psb: 0,
            crystal: 1 << 36,
            in_guest: false,
        };
        stream.psb(HOST_CODE[0]);
        stream
    }

    /// Adds a run of `program`, from the kernel at `GUEST_KERNEL.start` back to there.
    pub fn run(&mut self, program: &[Instruction]) {
        self.enter(GUEST_KERNEL.start);
        self.ip(TIP, program[0].ip());
        let (mut index, mut overflow) = (0, None);
        while let Some(instruction) = program.get(index) {
            let near_end = index + 300 > program.len();
            if self.rng.u32(..self.exit_odds) == 0 || near_end && overflow.is_some() {
                let interrupted = self.rng.bool();
                self.exit(instruction.ip());
                self.enter(if interrupted { GUEST_KERNEL.start } else { instruction.ip() });
                self.gaps.extend(overflow.take().map(|from| Gap { from, to: index }));
                if interrupted {
                    self.guest_kernel(instruction.ip());
                }
                if !near_end && self.rng.u32(..self.overflow_odds) == 0 {
                    overflow = Some(index);
                    index += self.rng.usize(..200);
                    self.raw(&[0x02, 0xF3]);
                    self.last_ip = 0;
                    self.ip(FUP, program[index].ip());
                }
                continue;
            }
            if self.pass_time(instruction.ip()) {
                self.gaps.extend(overflow.take().map(|from| Gap { from, to: index }));
            }
            index += 1;
            let next = program.get(index).map_or(GUEST_KERNEL.start, Instruction::ip);
            match instruction.flow_control() {
                _ if instruction.mnemonic() == Mnemonic::Syscall => {
                    self.ip(TIP, GUEST_KERNEL.start);
                    if index < program.len() && self.guest_kernel(next) {
                        self.gaps.extend(overflow.take().map(|from| Gap { from, to: index }));
                    }
                }
                FlowControl::ConditionalBranch => self.bit(next != instruction.next_ip()),
                FlowControl::IndirectBranch | FlowControl::IndirectCall | FlowControl::Return => {
                    self.ip(TIP, next);
                }
                _ => {}
            }
        }
        self.exit(GUEST_KERNEL.start);
    }

    /// The guest's time after all that has been written.
    pub fn now(&self) -> ClockSample {
        ClockSample { tsc: (self.crystal * 100 + 100).wrapping_add(TSC_OFFSET), offset: TSC_OFFSET }
    }

    /// Says whether it wrote a PIP.
    fn guest_kernel(&mut self, back: u64) -> bool {
        let (last_psb, switches) = (self.last_psb, self.rng.bool());
        self.wander(GUEST_KERNEL.start, 20);
        if switches {
            self.pip();
        }
        self.ip(TIP, back);
        switches || self.last_psb != last_psb
    }

    fn exit(&mut self, ip: u64) {
        self.ip(FUP, ip);
        self.in_guest = false;
        self.pip();
        self.ip(TIP, HOST_CODE[0]);
        self.wander(HOST_CODE[0], 60);
        if self.rng.u8(..4) == 0 {
            // The thread goes to ptvmm and off its CPU, and comes back with its VMCS.
            self.wander(HOST_CODE[1], 400);
            self.pip();
            self.raw(&[0x01]);
            self.ip(TIP_PGE, HOST_CODE[0]);
            self.raw(&[0x02, 0xC8, 0x66, 0x66, 0x66, 0, 0]);
        }
    }

    fn enter(&mut self, ip: u64) {
        self.in_guest = true;
        self.pip();
        self.raw(&[0x99, 0x01]);
        self.ip(TIP, ip);
    }

    /// Branches in code that nobody decodes.
    fn wander(&mut self, code: u64, most: usize) {
        for _ in 0..self.rng.usize(1..most) {
            let ip = code + (self.rng.u64(..1 << 20) >> self.rng.u8(..12));
            for _ in 0..self.rng.u8(..12) {
                let taken = self.rng.bool();
                self.bit(taken);
            }
            self.ip(TIP, ip);
            self.pass_time(ip);
        }
    }

    /// Says whether it wrote a PSB+.
    fn pass_time(&mut self, ip: u64) -> bool {
        if self.rng.u16(..800) == 0 {
            self.crystal = (self.crystal | 7) + 1;
            self.raw(&[0x59, (self.crystal >> 3) as u8]);
        }
        let is_due = self.bytes.len() - self.last_psb >= PSB_PERIOD;
        if is_due {
            self.psb(ip);
        }
        is_due
    }

    fn psb(&mut self, ip: u64) {
        self.raw(&[0x02, 0x82].repeat(8));
        (self.last_psb, self.last_ip) = (self.bytes.len(), 0);
        let tsc = (self.crystal * 100).wrapping_add(if self.in_guest { TSC_OFFSET } else { 0 });
        self.raw(&(tsc << 8 | 0x19).to_le_bytes());
        self.raw(&[0x02, 0x73, self.crystal as u8, (self.crystal >> 8) as u8, 0, 0, 0]);
        self.raw(&[0x99, 0x20, 0x99, 0x01]);
        self.ip(FUP, ip);
        self.pip();
        self.raw(&[0x02, 0xC8, 0x66, 0x66, 0x66, 0, 0, 0x02, 0x03, 0x28, 0, 0x02, 0x23]);
    }

    fn pip(&mut self) {
        let payload = if self.in_guest { GUEST_CR3 >> 4 | 1 } else { HOST_CR3 >> 4 };
        self.raw(&(payload << 16 | 0x4302).to_le_bytes());
    }

    fn bit(&mut self, taken: bool) {
        self.tnt = self.tnt << 1 | u64::from(taken);
        // Now and then the bits gather for a long packet.
        if self.tnt >> 47 != 0 || self.tnt >> 6 == 1 && self.rng.u8(..64) != 0 {
            self.raw(&[]);
        }
    }

    fn ip(&mut self, opcode: u8, ip: u64) {
        let (form, len) = match ip ^ std::mem::replace(&mut self.last_ip, ip) {
            ..0x1_0000 => (1, 2),
            0x1_0000..0x1_0000_0000 => (2, 4),
            0x1_0000_0000..0x1_0000_0000_0000 => (4, 6),
            _ => [(3, 6), (6, 8)][self.rng.usize(..2)],
        };
        self.raw(&[form << 5 | opcode]);
        self.bytes.extend(&ip.to_le_bytes()[..len]);
    }

    fn raw(&mut self, packet: &[u8]) {
        match std::mem::replace(&mut self.tnt, 1) {
            1 => {}
            short @ 2..128 => self.bytes.push((short as u8) << 1),
            long => self.bytes.extend((long << 16 | 0xA302).to_le_bytes()),
        }
        if self.rng.u8(..16) == 0 {
            self.bytes.extend([0; 3]);
        }
        self.bytes.extend(packet);
    }
}

/// A guest's unit that traces into 4 MiB, fed from a host's stream.
pub struct Pipeline {
    pub account: LossRecorder,
    memory: GuestMemoryMmap,
    unit: IntelPt<GuestMemoryMmap>,
    rewriter: Rewriter,
}

impl Pipeline {
    const REGION: u64 = 4 << 20;
    const START: TraceContext = TraceContext::flat(GUEST_KERNEL.start, GUEST_CR3);

    /// With perf's default settings.
    pub fn new(traces_kernel: bool) -> Self {
        let memory =
            GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 2 * Self::REGION as usize)]).unwrap();
        memory.write_obj([Self::REGION | 10 << 6, 1], GuestAddress(0)).unwrap();
        let (account, clock) =
            (LossRecorder::default(), Clock { tsc_per_crystal_tick: 100, core_bus_ratio: 25 });
        let mut unit = IntelPt::new(memory.clone(), Features::ALL, clock, account.clone());
        unit.write_msr(0x570, 0x0300_E709 | u64::from(traces_kernel) << 2, Self::START, 0).unwrap();
        Self {
            account,
            memory,
            unit,
            rewriter: Rewriter::new(FORMAT, Self::START, ClockSample::default()),
        }
    }

    pub fn feed(&mut self, bytes: &[u8], now: ClockSample) {
        self.rewriter.feed(bytes, now, &mut |batch| self.unit.flow(batch));
    }

    /// What the guest finds in its buffer.
    pub fn finish(&mut self, now: ClockSample) -> Vec<u8> {
        self.rewriter.flush(Self::START, now, &mut |batch| self.unit.flow(batch));
        self.unit.write_msr(0x570, 0, Self::START, now.tsc).unwrap();
        let mut trace = vec![0; (self.unit.read_msr(0x561).unwrap() >> 32) as usize];
        self.memory.read_slice(&mut trace, GuestAddress(Self::REGION)).unwrap();
        trace
    }
}

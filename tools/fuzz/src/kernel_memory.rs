//! A guest's memory, from which the host reads symbols, tasks, modules, files and stacks.

use std::path::Path;
use std::sync::Arc;

use flow::{Batch, Branch, Event, Kind, MappedCode, Outcomes, TraceContext};
use introspect::Symbolizer;
use recording::{
    LocalDestination, RecordOptions, SampleOptions, TraceSession, TraceSettings, VcpuTracer, VmInfo,
};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use x86::{Gpr, Segment, VcpuState};
use zerocopy::IntoBytes;

use crate::instructions::machine::{KERNEL, kernel_state};
use crate::{CLOCK, put, scratch};

/// All of it is one large page, both at `KERNEL` and at 0. An input lies at its start.
const RAM_SIZE: usize = 2 << 20;
const FUNCTION: u64 = KERNEL + 0x100;
/// Where the seed has its BTF, and the objects that it describes.
const BTF: usize = 0x400;
const OBJECTS: usize = 0x200;

fn machine(image: &[u8]) -> (Arc<GuestMemoryMmap>, VcpuState) {
    let (ram, mut state) =
        (GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM_SIZE)]).unwrap(), kernel_state());
    ram.write_slice(&image[..image.len().min(state.cr3 as usize)], GuestAddress(0)).unwrap();
    for (level, entry) in [state.cr3 + 0x1007, state.cr3 + 0x2007, 0x87].into_iter().enumerate() {
        let table = GuestAddress(state.cr3 + 0x1000 * level as u64);
        ram.write_slice([entry; 512].as_bytes(), table).unwrap();
    }
    // The kernel's map has nothing after the image.
    ram.write_slice(&[0; 4088], GuestAddress(state.cr3 + 0x2008)).unwrap();
    (state.rip, state[Gpr::Rsp], state[Gpr::Rbp]) =
        (FUNCTION, KERNEL + OBJECTS as u64, KERNEL + OBJECTS as u64);
    (Arc::new(ram), state)
}

pub fn run(image: &[u8]) -> bool {
    observe(image, scratch().path());
    let (ram, state) = machine(image);
    Symbolizer::new(ram, Path::new("")).describe(&state, 8).contains('+')
}

/// Records and samples one branch in user code and one in the kernel, into `directory`.
pub fn observe(image: &[u8], directory: &Path) {
    let (ram, kernel) = machine(image);
    let user = VcpuState {
        rip: 0x100,
        cs: Segment::flat_code(3, 3, true),
        ss: Segment::flat_data(3, 3),
        ..kernel.clone()
    };
    let sampler = SampleOptions {
        name: "sampler".into(),
        function: None,
        period: 1,
        size: SampleOptions::MIN_SIZE,
        settings: TraceSettings::default(),
        from_boot: true,
    };
    let (shares, disks, ledger, known) = Default::default();
    let confine = Arc::new(|_: Option<&Path>| Ok(()));
    let vm = VmInfo {
        encoder_threads: None,
        ram,
        cpus: 1,
        clock: CLOCK,
        tsc_hz: 1 << 31,
        has_instruction_clock: false,
        shares,
        disks,
        ledger,
        kernel: known,
        confine,
        notify: Arc::new(|| {}),
        warn: |_| {},
    };
    let to = |name| Arc::new(LocalDestination::new(&directory.join(name)));
    let record =
        TraceSession::record(to("trace"), RecordOptions::new(directory.join("trace")), vm.clone());
    for session in [record, TraceSession::sample(to("samples"), vec![sampler], vm)] {
        let session = Arc::new(session.unwrap());
        let mut tracer = VcpuTracer::new(session.clone(), 0);
        tracer.refresh(&kernel, 1000).unwrap();
        let page = |address| MappedCode { address, frame: 0, version: 0 };
        tracer.on_code_page(&kernel, page(KERNEL), 1000);
        for (tsc, state) in [(2000, &user), (3000, &kernel)] {
            let branches = [Branch::new(Outcomes::NONE.then(true), Kind::Jump, FUNCTION)];
            let end = Event::FarJump(TraceContext::of(state));
            tracer.flow(Batch { branches: &branches, end, tsc });
            tracer.on_code_page(state, page(state.rip & !0xFFF), tsc);
            tracer.sample(0, 1, state, tsc);
        }
        // Code beyond the image is taken for a module's.
        tracer.on_code_page(&kernel, page(KERNEL + (1 << 30)), 4000);
        tracer.finish();
        session.finish().unwrap();
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut image = vec![0; BTF];
    // jz .+2; jmp *%rax
    put(&mut image, 0x100, b"\x74\x00\xFF\xE0");
    // Each word of these objects points to another, so every walk goes some way.
    let pointers = (1..=64).map(|index| KERNEL + OBJECTS as u64 + index * 24 % 0x180);
    put(&mut image, OBJECTS, &pointers.flat_map(u64::to_le_bytes).collect::<Vec<_>>());
    image.extend(btf());
    let named = [
        ("current_task", 0),
        ("__start_orc_unwind_ip", 0x40),
        ("__start_orc_unwind", 0x48),
        ("__stop_orc_unwind", 0x54),
        ("schedule", 0x100),
        ("__per_cpu_offset", OBJECTS),
        ("modules", OBJECTS + 8),
        ("vmemmap_base", OBJECTS + 16),
        ("vdso_image_64", OBJECTS + 24),
        ("__start_BTF", BTF),
        ("__stop_BTF", image.len()),
    ];
    put(&mut image, 0x48, &[8, 0, 0, 0, 5, 0, 8, 0, 0, 0, 5, 0]);
    image.resize(image.len().next_multiple_of(8), 0);
    image.extend(kallsyms(&named));
    vec![image]
}

fn btf() -> Vec<u8> {
    const STRUCTURES: &str = "task_struct pid tgid comm;page compound_head;folio mapping index;address_space host;\
        inode i_dentry;dentry d_alias d_parent d_name;qstr name;module list name kallsyms;mod_kallsyms symtab num_symtab strtab";
    let (mut types, mut strings) = (Vec::<u32>::new(), vec![0]);
    for structure in STRUCTURES.split(';') {
        let members = structure.split(' ').count() as u32 - 1;
        for (index, name) in (0..).zip(structure.split(' ')) {
            let name_at = strings.len() as u32;
            types.extend(if index == 0 {
                [name_at, 4 << 24 | members, 64]
            } else {
                [name_at, 0, 64 * (index - 1)]
            });
            strings.extend(name.bytes().chain([0]));
        }
    }
    let size = 4 * types.len() as u32;
    let header = [0x1_EB9F, 24, 0, size, size, strings.len() as u32];
    [header.as_bytes(), types.as_bytes(), &strings].concat()
}

/// The count, the names, their markers, the tokens, their index, and the addresses. Each token is one character.
fn kallsyms(named: &[(&str, usize)]) -> Vec<u8> {
    const COUNT: usize = 512;
    let symbols: Vec<_> =
        named.iter().copied().chain(std::iter::repeat(("f", 0x8000))).take(COUNT).collect();
    let names = |count| {
        symbols[..count]
            .iter()
            .flat_map(|it| [it.0.len() as u8 + 1, b'T'].into_iter().chain(it.0.bytes()))
    };
    let parts: [Vec<u8>; 7] = [
        (COUNT as u64).to_le_bytes().into(),
        names(COUNT).collect(),
        ((names(256).count() as u64) << 32).to_le_bytes().into(),
        (0..=255).flat_map(|token: u8| [token.max(1), 0]).collect(),
        (0..256).flat_map(|token: u16| (2 * token).to_le_bytes()).collect(),
        symbols.iter().flat_map(|it| (it.1 as u32).to_le_bytes()).collect(),
        KERNEL.to_le_bytes().into(),
    ];
    let padded = |mut part: Vec<u8>| {
        part.resize(part.len().next_multiple_of(8), 0);
        part
    };
    parts.into_iter().flat_map(padded).collect()
}

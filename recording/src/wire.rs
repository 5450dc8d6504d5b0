//! A recording on its way to a client, which makes the directory.
//!
//! After [`MAGIC`] come frames: a 32-bit little-endian length, and then a [`Header`] or a [`Message`] in Borsh.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Component, Path};
use std::sync::Arc;
use std::time::{Duration, Instant};

use borsh::{BorshDeserialize, BorshSerialize};
use flow::ledger::Cause;
use introspect::Task;
use parking_lot::Mutex;
use pt::encoder::Clock;

use crate::code::CodeFile;
use crate::destination::{Directory, Ending, LocalDestination};
use crate::format::TAIL;
use crate::note::{Fact, Note, PAGE, Page, Patch};
use crate::options::{Settings, Timing};
use crate::output::{self, CutOff, Item, Sink};
use crate::perf_data::{Description, PerfDirectory};
use crate::{Error, VmInfo};

const MAGIC: &[u8] = b"ptvmm-stream 1\n";
const TIMINGS: [Timing; 4] = [Timing::None, Timing::Tsc, Timing::Mtc, Timing::Cyc];

/// A client that takes longer than this over one frame is given up.
const PATIENCE: Duration = Duration::from_secs(30);
/// How often a blocked write looks at the time.
const POLL: Duration = Duration::from_millis(10);

#[derive(BorshSerialize, BorshDeserialize)]
struct Header {
    cpus: u8,
    tsc_hz: u64,
    tsc_per_crystal_tick: u16,
    core_bus_ratio: u8,
    kernel: bool,
    user: bool,
    compress_returns: bool,
    timing: u8,
}

/// Streams get stored, so variants are only ever added.
#[derive(BorshSerialize, BorshDeserialize)]
enum Message<'a> {
    End,
    Trace { cpu: u8, tsc: u64, bytes: Cow<'a, [u8]> },
    Gap { cpu: u8, tsc: u64, cause: Cow<'a, str>, bytes: u64 },
    Kernel { image: Range<u64>, kallsyms: Cow<'a, str>, vdso: Option<Cow<'a, [u8]>> },
    ModuleSymbols(Cow<'a, str>),
    Code { tsc: u64, pid: Option<u32>, address: u64, id: u64, bytes: Cow<'a, [u8]> },
    Runs { tsc: u64, cpu: u8, pid: u32, tid: u32, name: Cow<'a, str> },
    CodeInFile { tsc: u64, pid: u32, address: u64, id: u64, bytes: Cow<'a, [u8]>, file: InFile<'a> },
    Patch { tsc: u64, pid: Option<u32>, address: u64, range: Range<u16>, bytes: Cow<'a, [u8]> },
    Comm { tsc: u64, pid: u32, tid: u32, name: Cow<'a, str>, is_exec: bool },
    Unknown(Cow<'a, str>),
}

#[derive(BorshSerialize, BorshDeserialize)]
struct InFile<'a> {
    key: u64,
    path: Cow<'a, [u8]>,
    offset: u64,
}

impl<'a> Message<'a> {
    fn of(item: &'a Item) -> Option<Self> {
        Some(match *item {
            Item::Trace { cpu, tsc, ref bytes, .. } => {
                Self::Trace { cpu, tsc, bytes: bytes.into() }
            }
            Item::Gap { cpu, tsc, cause, bytes } => {
                Self::Gap { cpu, tsc, cause: cause.name().into(), bytes }
            }
            Item::Note(Note { tsc, ref fact }) => match *fact {
                Fact::Kernel { ref image, ref kallsyms, ref vdso } => Self::Kernel {
                    image: image.clone(),
                    kallsyms: Cow::Borrowed(kallsyms),
                    vdso: vdso.as_deref().map(Cow::Borrowed),
                },
                Fact::ModuleSymbols(ref listing) => Self::ModuleSymbols(Cow::Borrowed(listing)),
                Fact::Unknown(ref lines) => Self::Unknown(Cow::Borrowed(lines)),
                Fact::Code { pid, address, ref page } => {
                    let (id, bytes) = (page.id, Cow::Borrowed(&*page.bytes));
                    match pid.zip(page.file.as_ref()) {
                        Some((pid, &(ref file, offset))) => {
                            let path = file.path.as_os_str().as_bytes().into();
                            let file = InFile { key: file.key, path, offset };
                            Self::CodeInFile { tsc, pid, address, id, bytes, file }
                        }
                        None => Self::Code { tsc, pid, address, id, bytes },
                    }
                }
                Fact::Patch { pid, address, patch: Patch { ref range, ref bytes } } => {
                    let range = range.start as u16..range.end as u16;
                    Self::Patch { tsc, pid, address, range, bytes: Cow::Borrowed(bytes) }
                }
                Fact::Forget { .. } => return None,
                Fact::Comm { task: Task { pid, tid, ref name }, is_exec } => {
                    Self::Comm { tsc, pid, tid, name: Cow::Borrowed(name), is_exec }
                }
                Fact::Runs { cpu, task: Task { pid, tid, ref name } } => {
                    Self::Runs { tsc, cpu, pid, tid, name: Cow::Borrowed(name) }
                }
            },
            Item::Sample(_) | Item::LostSamples { .. } => return None,
        })
    }

    /// Unless it is something that no vm with so many `cpus` sends.
    fn into_item(self, cpus: u8) -> Option<Item> {
        const MAX_IMAGE: u64 = 1 << 30;
        let note = |tsc, fact| Item::Note(Note { tsc, fact });
        let is_page = |address: u64| address.is_multiple_of(PAGE as u64);
        Some(match self {
            Self::Trace { cpu, tsc, bytes } if cpu < cpus => {
                Item::Trace { cpu, tsc, bytes: bytes.into(), account: None }
            }
            Self::Gap { cpu, tsc, cause, bytes } if cpu < cpus => Item::Gap {
                cpu,
                tsc,
                cause: Cause::ALL.into_iter().find(|it| it.name() == cause)?,
                bytes,
            },
            Self::Kernel { image, kallsyms, vdso }
                if image.end.checked_sub(image.start)? < MAX_IMAGE =>
            {
                note(
                    0,
                    Fact::Kernel { image, kallsyms: kallsyms.into(), vdso: vdso.map(Arc::from) },
                )
            }
            Self::ModuleSymbols(listing) => note(0, Fact::ModuleSymbols(listing.into())),
            Self::Unknown(lines) => note(0, Fact::Unknown(lines.into())),
            Self::Code { tsc, pid, address, id, bytes }
                if bytes.len() == PAGE + TAIL && is_page(address) =>
            {
                let page = Page { id, bytes: bytes.into(), file: None }.into();
                note(tsc, Fact::Code { pid, address, page })
            }
            Self::Runs { tsc, cpu, pid, tid, name } if cpu < cpus && name.len() < 256 => {
                note(tsc, Fact::Runs { cpu, task: Task { pid, tid, name: name.into() } })
            }
            Self::CodeInFile {
                tsc,
                pid,
                address,
                id,
                bytes,
                file: InFile { key, path, offset },
            } if bytes.len() == PAGE + TAIL && is_page(address) => {
                let path = Path::new(OsStr::from_bytes(&path));
                path.components().all(|it| matches!(it, Component::Normal(_))).then_some(())?;
                let file = CodeFile { key, path: path.into(), ..CodeFile::default() };
                let page = Page { id, bytes: bytes.into(), file: Some((file.into(), offset)) };
                note(tsc, Fact::Code { pid: Some(pid), address, page: page.into() })
            }
            Self::Patch { tsc, pid, address, range, bytes }
                if is_page(address) && usize::from(range.end) <= PAGE && !range.is_empty() =>
            {
                (bytes.len() == range.len() + pid.map_or(0, |_| TAIL)).then_some(())?;
                let patch =
                    Patch { range: range.start.into()..range.end.into(), bytes: bytes.into() };
                note(tsc, Fact::Patch { pid, address, patch })
            }
            Self::Comm { tsc, pid, tid, name, is_exec } if name.len() < 256 => {
                note(tsc, Fact::Comm { task: Task { pid, tid, name: name.into() }, is_exec })
            }
            _ => return None,
        })
    }
}

/// The sending end.
pub struct Client {
    socket: UnixStream,
    unsent: Vec<u8>,
    given_up_at: Arc<Mutex<Option<Instant>>>,
}

impl Client {
    /// `preamble` goes first.
    pub fn new(
        socket: UnixStream,
        preamble: &[u8],
        vm: &VmInfo,
        settings: &Settings,
    ) -> io::Result<Self> {
        socket.set_write_timeout(Some(POLL))?;
        let mut client =
            Self { socket, unsent: [preamble, MAGIC].concat(), given_up_at: Arc::default() };
        let &Settings { kernel, user, compress_returns, timing, .. } = settings;
        let &VmInfo { cpus, tsc_hz, clock: Clock { tsc_per_crystal_tick, core_bus_ratio }, .. } =
            vm;
        let timing = timing as u8;
        client.send(&Header {
            cpus,
            tsc_hz,
            tsc_per_crystal_tick,
            core_bus_ratio,
            kernel,
            user,
            compress_returns,
            timing,
        })?;
        Ok(client)
    }

    fn send(&mut self, frame: &impl BorshSerialize) -> io::Result<()> {
        (borsh::object_length(frame)? as u32, frame).serialize(&mut self.unsent)?;
        let (mut rest, began) = (&self.unsent[..], Instant::now());
        while !rest.is_empty() {
            if began.elapsed() > PATIENCE
                || self.given_up_at.lock().is_some_and(|it| it <= Instant::now())
            {
                return Err(io::Error::new(ErrorKind::TimedOut, "it does not read"));
            }
            match self.socket.write(rest) {
                Ok(count) => rest = &rest[count..],
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(error) => return Err(error),
            }
        }
        self.unsent.clear();
        Ok(())
    }
}

impl Sink for Client {
    fn write(&mut self, item: &Item) -> io::Result<()> {
        Message::of(item).map_or(Ok(()), |message| self.send(&message))
    }

    fn finish(&mut self) -> io::Result<()> {
        self.send(&Message::End)
    }

    fn cut_off(&self) -> Option<CutOff> {
        let given_up_at = self.given_up_at.clone();
        Some(Box::new(move |delay| {
            let mut time = given_up_at.lock();
            *time = time.into_iter().chain([Instant::now() + delay]).min();
        }))
    }
}

/// Makes the recording `path` of a stream. If that breaks off, the recording has all that came before.
pub fn receive(stream: impl Read, path: &Path) -> Result<(), Error> {
    let (mut stream, mut magic) = (BufReader::new(stream), [0; MAGIC.len()]);
    let is_ours = stream.read_exact(&mut magic).is_ok() && magic == MAGIC;
    let description = is_ours.then(|| describe(&read_frame(&mut stream)?)).flatten();
    let description = description.ok_or(Error::NoStream)?;
    let directory = Directory::begin(Arc::new(LocalDestination::new(path)))?;
    let (path, cpus) = (directory.path.clone(), description.cpus);
    let mut sink =
        PerfDirectory::create(directory, description).map_err(Error::file("write in", &path))?;
    let (mut written, mut is_whole) = (Ok(()), false);
    while written.is_ok()
        && let Some(message) = read_frame::<Message>(&mut stream)
    {
        is_whole = matches!(message, Message::End);
        let Some(item) = message.into_item(cpus) else { break };
        written = sink.write(&item);
    }
    let written = written.and_then(|()| sink.finish());
    let ending =
        if is_whole { Ending::Complete } else { Ending::Partial("its stream broke off".into()) };
    output::close(&mut sink, &path, written, ending)?;
    is_whole.then_some(()).ok_or(Error::StreamBrokeOff(path))
}

fn read_frame<T: BorshDeserialize>(stream: &mut impl Read) -> Option<T> {
    let (length, mut frame) = (u32::deserialize_reader(stream).ok()?, Vec::new());
    stream.take(length.into()).read_to_end(&mut frame).ok()?;
    borsh::from_slice(&frame).ok()
}

fn describe(header: &Header) -> Option<Description> {
    let &Header {
        cpus,
        tsc_hz,
        tsc_per_crystal_tick,
        core_bus_ratio,
        kernel,
        user,
        compress_returns,
        timing,
    } = header;
    let timing = *TIMINGS.get(usize::from(timing))?;
    let settings = Settings { kernel, user, compress_returns, timing, ..Settings::default() };
    let config = settings.config(Clock { tsc_per_crystal_tick, core_bus_ratio }, PAGE);
    Some(Description::of_trace(cpus, tsc_hz, Some(config)))
}

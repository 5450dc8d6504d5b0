//! What tests ask of the kernel besides perf events.

#![allow(unsafe_code, reason = "these calls have no safe wrapper")]

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use perf_event_open_sys::bindings::perf_event_attr;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::result::{Context, TestError, TestResult, needs, require};

pub const PAGE: usize = perf_host::PAGE_SIZE;
pub const TRACEFS: &str = "/sys/kernel/tracing";

pub fn read(path: &str) -> TestResult<String> {
    fs::read_to_string(path).map(|text| text.trim().into()).context(format_args!("read {path}"))
}

pub fn write(path: &str, text: &str) -> TestResult {
    fs::write(path, text).context(format_args!("write {text} to {path}"))
}

/// Skips the test unless the file, which `option` provides, exists.
pub fn needs_file(path: &str, option: &str) -> TestResult {
    needs(Path::new(path).exists(), option)
}

pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned()
}

pub fn needs_two_cpus() -> TestResult {
    needs(sched_getaffinity(None).is_ok_and(|cpus| cpus.count() >= 2), "CONFIG_SMP")
}

/// Moves this thread to a CPU.
pub fn pin(cpu: usize) -> TestResult {
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    sched_setaffinity(None, &cpus).context(format_args!("move to CPU {cpu}"))
}

/// Keeps other tasks from taking this one's CPU.
pub fn become_realtime() -> TestResult {
    // SAFETY: the call only reads the parameter.
    let status = unsafe {
        libc::sched_setscheduler(0, libc::SCHED_FIFO, &libc::sched_param { sched_priority: 1 })
    };
    checked(status.into()).context("become a real-time task")
}

/// Sleeps until another task has had the CPU. One sleep is not enough: if the host stalls the
/// vCPU, the timer can expire before the thread has left it.
pub fn switch_away() {
    let before = usage().ru_nvcsw;
    while usage().ru_nvcsw == before {
        thread::sleep(Duration::from_millis(2));
    }
}

/// Runs `work` beside a thread to which each `sched_yield` switches, and which yields straight back.
/// Gives the number of switches too. Only on one CPU, and after [`become_realtime`].
pub fn with_yielding_thread<T>(work: impl FnOnce() -> T) -> (T, i64) {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                thread::yield_now();
            }
        });
        let before = usage().ru_nivcsw;
        let result = work();
        is_done.store(true, Relaxed);
        (result, usage().ru_nivcsw - before)
    })
}

fn usage() -> libc::rusage {
    // SAFETY: zero is valid for every field, and the call writes one `rusage`.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage
    }
}

/// Asks the kernel itself, and not the vDSO, so that a trace shows when.
pub fn raw_nanoseconds() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::syscall(libc::SYS_clock_gettime, libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn tracepoint(name: &str) -> TestResult<u64> {
    let path = format!("{TRACEFS}/events/{name}/id");
    needs_file(&path, "CONFIG_FTRACE and CONFIG_EVENT_TRACING")?;
    read(&path)?.parse().context("read a tracepoint's number")
}

/// The addresses of the first of the kernel's functions with this name.
pub fn kernel_function(name: &str) -> TestResult<Option<Range<u64>>> {
    needs_file("/proc/kallsyms", "CONFIG_KALLSYMS")?;
    let lines =
        BufReader::new(File::open("/proc/kallsyms").context("open /proc/kallsyms")?).lines();
    let mut start = None;
    for line in lines.map_while(Result::ok) {
        let address = u64::from_str_radix(&line[..16], 16).context("read /proc/kallsyms")?;
        match start {
            Some(start) if address > start => return Ok(Some(start..address)),
            None if &line[19..] == name => start = Some(address),
            _ => {}
        }
    }
    Ok(None)
}

/// Where the code at `address` lies in this program's file.
pub fn offset_in_program(address: u64) -> TestResult<u64> {
    let offset = |line: &str| {
        let numbers: Vec<_> =
            line.split([' ', '-']).filter_map(|it| u64::from_str_radix(it, 16).ok()).collect();
        let &[start, end, offset, ..] = &numbers[..] else { return None };
        (start..end).contains(&address).then(|| address - start + offset)
    };
    read("/proc/self/maps")?
        .lines()
        .find_map(offset)
        .ok_or(TestError::Fail("the code is not mapped".into()))
}

/// Maps a page of a file as code, for good.
pub fn map_code(path: &str) -> TestResult<u64> {
    let (file, access) =
        (File::open(path).context("open the library")?, ProtFlags::READ | ProtFlags::EXEC);
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let start = unsafe { mmap(std::ptr::null_mut(), PAGE, access, MapFlags::PRIVATE, file, 0) };
    start.map(|start| start as u64).context("map the library")
}

/// A byte in a page that nothing has touched.
pub fn untouched_byte() -> TestResult<&'static mut u8> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, and the page is never unmapped.
    unsafe {
        let page = mmap_anonymous(std::ptr::null_mut(), PAGE, access, MapFlags::PRIVATE);
        Ok(&mut *page.context("map a page")?.cast())
    }
}

pub type Handler = extern "C" fn(i32, *mut libc::siginfo_t, *mut libc::ucontext_t);

/// `handler` must only compute.
pub fn on_signal(signal: i32, handler: Handler) -> TestResult {
    // SAFETY: zero is valid for every field, and the handler takes what SA_SIGINFO gives.
    let status = unsafe {
        let action = libc::sigaction {
            sa_sigaction: handler as usize,
            sa_flags: libc::SA_SIGINFO,
            ..std::mem::zeroed()
        };
        libc::sigaction(signal, &action, std::ptr::null_mut())
    };
    checked(status.into()).context("catch a signal")
}

/// Runs `work` in a child, waits for that, and gives its number. Only for a process with one thread.
pub fn in_child(work: impl FnOnce()) -> TestResult<u32> {
    // SAFETY: no other thread can hold a lock, and the child ends without unwinding.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            work();
            libc::_exit(0);
        }
        checked(child.into()).context("fork")?;
        libc::waitpid(child, &raw mut status, 0);
        require!(status == 0, "a child ended with status {status:#x}");
        Ok(child.cast_unsigned())
    }
}

pub fn load_next_kernel(
    kernel: &File,
    initramfs: &File,
    command_line: &str,
    flags: i32,
) -> io::Result<()> {
    let (text, files) = (format!("{command_line}\0"), [kernel, initramfs].map(File::as_raw_fd));
    // SAFETY: the call reads as many bytes of the text as it is told.
    checked(unsafe {
        libc::syscall(
            libc::SYS_kexec_file_load,
            files[0],
            files[1],
            text.len(),
            text.as_ptr(),
            i64::from(flags),
        )
    })
}

pub fn bytes_of(attr: &perf_event_attr) -> &[u8] {
    // SAFETY: the structure is all integers, without padding.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(attr).cast(), size_of_val(attr)) }
}

fn checked(status: i64) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

//! What tests ask of the kernel besides perf events.

#![allow(unsafe_code, reason = "these calls have no safe wrapper")]

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use perf_event_open_sys::bindings::perf_event_attr;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use rustix::process::{
    DumpableBehavior, Pid, Resource, Rlimit, Signal, WaitOptions, kill_process,
    set_dumpable_behavior, setrlimit, waitpid,
};
use rustix::thread::{CpuSet, Uid, sched_getaffinity, sched_setaffinity, set_thread_uid};

use crate::result::{Context, TestError, TestResult, needs, require_eq};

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

/// A setting of the kernel's, which gets its old value back when this is dropped.
pub struct Setting(&'static str, String);

impl Setting {
    pub fn new(path: &'static str, value: &str) -> TestResult<Self> {
        needs_file(path, "CONFIG_PROC_SYSCTL")?;
        let old = read(path)?;
        write(path, value).map(|()| Self(path, old))
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        _ = write(self.0, &self.1);
    }
}

/// The sum of the numbers that follow `key` at the start of a file's lines.
pub fn figure(path: &str, key: &str) -> TestResult<u64> {
    let number = |line: &str| {
        line.trim_start().strip_prefix(key)?.split_whitespace().next()?.parse::<u64>().ok()
    };
    Ok(read(path)?.lines().filter_map(number).sum())
}

/// The first three numbers of the kernel's release.
pub fn version() -> [u32; 3] {
    crate::known_bugs::version(&rustix::system::uname().release().to_string_lossy())
}

/// A generator that gives the same numbers for the same `--seed`.
pub fn random() -> fastrand::Rng {
    fastrand::Rng::with_seed(
        std::env::var(crate::SEED).ok().and_then(|it| it.parse().ok()).unwrap_or(0),
    )
}

/// Loads the modules that the host has put into the initramfs, each with the `parameters` for its file.
pub fn load_modules(parameters: impl Fn(&str) -> &'static CStr) {
    let modules = fs::read_dir(protocol::MODULE_DIRECTORY).into_iter().flatten().flatten();
    let mut modules: Vec<_> = modules.map(|module| module.path()).collect();
    modules.sort();
    for module in modules {
        let parameters = parameters(&module.to_string_lossy());
        _ = File::open(module).map(|file| rustix::system::finit_module(file, parameters, 0));
    }
}

/// Becomes a user who may trace their own code, and lock no memory beyond what any user may for rings.
pub fn become_user(uid: u32) -> TestResult {
    const PARANOID: &str = "/proc/sys/kernel/perf_event_paranoid";
    needs_file(PARANOID, "CONFIG_PROC_SYSCTL")?;
    write(PARANOID, "2")?;
    limit_locked_pages(0)?;
    needs(set_thread_uid(Uid::from_raw(uid)).is_ok(), "CONFIG_MULTIUSER")?;
    set_dumpable_behavior(DumpableBehavior::Dumpable).context("read our own memory")
}

pub fn limit_locked_pages(pages: usize) -> TestResult {
    let limit = Rlimit { current: Some((pages * PAGE) as u64), maximum: Some(1 << 20) };
    setrlimit(Resource::Memlock, limit).context("limit locked memory")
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
    set_scheduler(libc::SCHED_FIFO, 1).context("become a real-time task")
}

/// Lets any other task take this one's CPU at once.
pub fn become_idle() -> TestResult {
    set_scheduler(libc::SCHED_IDLE, 0).context("become an idle task")
}

fn set_scheduler(policy: i32, sched_priority: i32) -> io::Result<()> {
    // SAFETY: the call only reads the parameter.
    checked(
        unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) }
            .into(),
    )
}

/// How often this thread has left its CPU.
pub fn switches() -> i64 {
    let usage = usage();
    usage.ru_nvcsw + usage.ru_nivcsw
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

/// Repeats `work` until it fails, or until a real-time thread has preempted this one `count` times, at
/// whatever instruction the kernel allows that. Only on one CPU.
pub fn under_preemption(count: u32, mut work: impl FnMut() -> TestResult) -> TestResult {
    thread::scope(|scope| {
        let other = scope.spawn(|| {
            let mut random = random();
            let sleep = |_| thread::sleep(Duration::from_nanos(random.u64(50_000..250_000)));
            become_realtime().map(|()| (0..count).for_each(sleep))
        });
        while !other.is_finished() {
            work()?;
        }
        other.join().expect("it cannot panic")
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

/// A forked process, which is killed unless it is waited for.
pub struct Child(Option<Pid>);

/// Runs `work` in a child. Only for a process with one thread.
pub fn fork(work: impl FnOnce() -> TestResult) -> TestResult<Child> {
    // SAFETY: no other thread can hold a lock.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let result = work().inspect_err(|error| println!("in a child, {error}"));
        // SAFETY: it ends the process.
        unsafe { libc::_exit(result.is_err().into()) };
    }
    checked(child.into()).context("fork").map(|()| Child(Pid::from_raw(child)))
}

impl Child {
    pub fn pid(&self) -> Pid {
        self.0.expect("it has not been waited for")
    }

    /// Gives its number.
    pub fn wait(mut self) -> TestResult<u32> {
        let (pid, ended) = (self.pid(), waitpid(self.0.take(), WaitOptions::empty()));
        let status = ended.context("wait for a child")?.map(|it| it.1.as_raw());
        require_eq!(status.unwrap_or(-1), 0, "a child's status");
        Ok(pid.as_raw_pid().cast_unsigned())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            _ = kill_process(pid, Signal::KILL)
                .and_then(|()| waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}

/// Runs `work` in a child, waits for that, and gives its number.
pub fn in_child(work: impl FnOnce()) -> TestResult<u32> {
    let child = fork(|| {
        work();
        Ok(())
    });
    child?.wait()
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

pub fn create_vm(kvm: &File) -> io::Result<OwnedFd> {
    const KVM_CREATE_VM: libc::Ioctl = 0xAE01;
    // SAFETY: the call takes a number, and nothing else owns the descriptor that it gives.
    unsafe {
        let fd = libc::ioctl(kvm.as_raw_fd(), KVM_CREATE_VM, 0);
        checked(fd.into()).map(|()| OwnedFd::from_raw_fd(fd))
    }
}

pub fn bytes_of(attr: &perf_event_attr) -> &[u8] {
    // SAFETY: the structure is all integers, without padding.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(attr).cast(), size_of_val(attr)) }
}

fn checked(status: i64) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

//! Serves the init's messages, most of which are the command's output.

use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;

use protocol::{Job, Stream, ToGuest, ToHost};
use recording::Phase;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio;

use super::input::Window;
use super::link::Link;
use super::{Error, host, job, terminal};

pub fn serve(link: &Link, job: Job, window: &Window, on_phase: impl Fn(Phase)) {
    if let Err(error) = try_serve(link, job, window, on_phase) {
        link.abort(Err(error));
    }
}

fn try_serve(
    link: &Link,
    job: Job,
    window: &Window,
    on_phase: impl Fn(Phase),
) -> Result<(), Error> {
    let mut job = Some(job);
    let mut closed = Vec::new();
    loop {
        let message = match link.receive() {
            Ok(message) => message,
            Err(error) if error.kind() == ErrorKind::InvalidData => return Err(Error::Protocol),
            Err(_) => return Ok(()),
        };
        match message {
            ToHost::Ready => {
                link.send(&ToGuest::Run(job::refresh(job.take().ok_or(Error::Protocol)?)));
            }
            ToHost::Starting if job.is_none() && !link.has_started() => {
                on_phase(Phase::During);
                link.send(&ToGuest::Start);
                link.set_started();
                window.open();
            }
            ToHost::Starting => return Err(Error::Protocol),
            ToHost::Ended => on_phase(Phase::After),
            ToHost::Output(stream, _) if closed.contains(&stream) => {}
            ToHost::Output(stream, bytes) => match write_all(destination(stream), &bytes) {
                Ok(()) => {}
                // The reader has gone, or the terminal has hung up.
                Err(error) if error == Errno::PIPE || stream == Stream::Terminal => {
                    closed.push(stream);
                    link.send(&ToGuest::OutputClosed(stream));
                }
                // The command's own write has succeeded, so only we can report this.
                Err(error) => {
                    return Err(host("write the command's output")(io::Error::from(error)));
                }
            },
            ToHost::InputTaken => window.release(),
            ToHost::Exited(status) => {
                link.conclude(Ok(status));
                link.send(&ToGuest::PowerOff);
                return Ok(());
            }
            ToHost::Failed(reason) => return Err(Error::Guest(reason)),
        }
    }
}

fn destination(stream: Stream) -> BorrowedFd<'static> {
    match stream {
        Stream::Stdout => stdio::stdout(),
        Stream::Stderr => stdio::stderr(),
        Stream::Terminal => terminal::descriptor().unwrap_or(stdio::stderr()),
    }
}

/// Waits even if whoever shares the descriptor has made it non-blocking.
fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

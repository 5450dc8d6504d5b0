//! `ptvmm ctl`.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde_json::{Value, json};

use crate::api::http::MAX_HEADERS;
use crate::cli::{CtlOptions, CtlRequest, FileAction, SampleAction};
use crate::error::Error;
use crate::trace::TraceKind;
use crate::{status, text};

/// How long a busy ptvmm is asked again, and how often. By then it has given up on idle clients.
const BUSY_LIMIT: Duration = Duration::from_secs(5);
const BUSY_PERIOD: Duration = Duration::from_millis(100);

/// Makes the request, copies the answer to stdout, and gives the status to exit with.
pub fn run(options: &CtlOptions) -> Result<u8, Error> {
    if let CtlRequest::MakeFiles { recording } = &options.request {
        recording::serve_destination(io::stdin(), recording);
        return Ok(0);
    }
    let (line, body) = request(&options.request)?;
    let file = body.as_ref().and_then(|it| it["file"].as_str());
    let body = body.as_ref().map_or(String::new(), Value::to_string);
    let request =
        format!("{line} HTTP/1.1\r\nHost: ptvmm\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let (began, mut file_maker) = (Instant::now(), None);
    let mut answer = loop {
        let (code, answer) = ask(&options.socket, &request, file_maker.as_ref())
            .map_err(Error::file("reach a guest through", &options.socket))?;
        if code == 200 {
            break answer;
        }
        let refusal: Value = serde_json::from_reader(answer).unwrap_or_default();
        if code == 503 && began.elapsed() < BUSY_LIMIT {
            std::thread::sleep(BUSY_PERIOD);
        } else if let Some(file) =
            file.filter(|_| refusal["client_may_write"] == true && file_maker.is_none())
        {
            let started = start_file_maker(&options.socket, file);
            file_maker = Some(started.map_err(Error::host("start a process to make the files"))?);
        } else {
            text::report(refusal["error"].as_str().unwrap_or("the request was refused"));
            return Ok(if code == 400 { status::USAGE } else { status::FAILURE });
        }
    };
    match io::copy(&mut answer, &mut io::stdout().lock()).and_then(|_| io::stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::host("pass the answer on")(error))
        }
        _ => Ok(0),
    }
}

fn ask(
    path: &Path,
    request: &str,
    descriptor: Option<&OwnedFd>,
) -> io::Result<(u16, BufReader<UnixStream>)> {
    let (mut socket, request) = (UnixStream::connect(path)?, request.as_bytes());
    // A refusal may come before the request has been read, so only the answer counts.
    _ = recording::send_with_descriptor(&socket, request, descriptor.map(AsFd::as_fd))
        .and_then(|sent| socket.write_all(&request[sent..]));
    let mut answer = BufReader::new(socket);
    Ok((read_status(&mut answer)?, answer))
}

/// Leaves a process behind that makes the files of the recording `file` for whoever has the socket that
/// this gives. It ends when that is closed.
fn start_file_maker(api_socket: &Path, file: &str) -> io::Result<OwnedFd> {
    let (ours, its) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("ctl").arg(std::path::absolute(api_socket)?).args(["make-files", file]);
    command.stdin(its).stdout(Stdio::null()).stderr(Stdio::null());
    // Neither Ctrl-C nor a hang-up of the terminal reaches it.
    command.current_dir("/").process_group(0).spawn().map(|_| ours)
}

/// The method and the path, and the body.
fn request(request: &CtlRequest) -> Result<(String, Option<Value>), Error> {
    let plain = |line: &str| (line.into(), None);
    let post = |kind: TraceKind, action, body| (format!("POST /{}/{action}", kind.name()), body);
    let on_file = |kind, action: &FileAction| match action {
        FileAction::Stop => Ok(post(kind, "stop", None)),
        FileAction::Start { argument: (file, options) }
            if kind == TraceKind::Record && file == Path::new("-") =>
        {
            match io::IsTerminal::is_terminal(&io::stdout()) {
                true => Err(Error::Usage(
                    "a stream is not for a terminal; pipe it to `ptvmm receive FILE`",
                )),
                false => Ok(post(kind, "stream", Some(json!({ "options": options })))),
            }
        }
        FileAction::Start { argument: (file, options) } => {
            Ok(post(kind, "start", Some(json!({ "file": absolute(file)?, "options": options }))))
        }
    };
    Ok(match request {
        CtlRequest::Status => plain("GET /status"),
        CtlRequest::Stats => plain("GET /stats"),
        CtlRequest::Metrics => plain("GET /metrics"),
        CtlRequest::Pause => plain("POST /pause"),
        CtlRequest::Resume => plain("POST /resume"),
        CtlRequest::Shutdown => plain("POST /shutdown"),
        CtlRequest::MakeFiles { .. } => unreachable!("it is no request"),
        CtlRequest::Dump => plain("POST /dump"),
        CtlRequest::Record(action) => on_file(TraceKind::Record, action)?,
        CtlRequest::FlightRecorder(action) => on_file(TraceKind::FlightRecorder, action)?,
        CtlRequest::Sample(SampleAction::Stop) => post(TraceKind::Sample, "stop", None),
        CtlRequest::Sample(SampleAction::Start { samplers, sample_file }) => post(
            TraceKind::Sample,
            "start",
            Some(json!({ "file": absolute(sample_file)?, "samplers": samplers })),
        ),
    })
}

fn absolute(file: &Path) -> Result<String, Error> {
    let path = std::path::absolute(file).map_err(Error::file("find", file))?;
    path.into_os_string()
        .into_string()
        .map_err(|_| Error::Usage("the API takes only paths in UTF-8"))
}

/// Reads the head of an answer.
fn read_status(answer: &mut impl BufRead) -> io::Result<u16> {
    let mut head = Vec::new();
    while answer.read_until(b'\n', &mut head)? > 0 && !head.ends_with(b"\r\n\r\n") {}
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    response
        .parse(&head)
        .ok()
        .and(response.code)
        .ok_or_else(|| io::Error::other("it ended without an answer"))
}

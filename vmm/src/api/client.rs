//! `ptvmm ctl`.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};

use super::http::MAX_HEADERS;
use crate::cli::{CtlOptions, CtlRequest, FileAction, SampleAction};
use crate::error::Error;
use crate::machine::Kind;
use crate::{status, text};

/// Makes the request, copies the answer to stdout, and gives the status to exit with.
pub fn run(options: &CtlOptions) -> Result<u8, Error> {
    let (line, body) = request(&options.request)?;
    let body = body.map_or(String::new(), |it| it.to_string());
    let ask = || {
        let mut socket = UnixStream::connect(&options.socket)?;
        write!(
            socket,
            "{line} HTTP/1.1\r\nHost: ptvmm\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )?;
        let mut answer = BufReader::new(socket);
        Ok((read_status(&mut answer)?, answer))
    };
    let (code, mut answer) =
        ask().map_err(Error::file("reach a guest through", &options.socket))?;
    if code != 200 {
        let refusal: Value = serde_json::from_reader(answer).unwrap_or_default();
        text::report(refusal["error"].as_str().unwrap_or("the request was refused"));
        return Ok(if code == 400 { status::USAGE } else { status::FAILURE });
    }
    match io::copy(&mut answer, &mut io::stdout().lock()).and_then(|_| io::stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::host("pass the answer on")(error))
        }
        _ => Ok(0),
    }
}

/// The method and the path, and the body.
fn request(request: &CtlRequest) -> Result<(String, Option<Value>), Error> {
    let plain = |line: &str| (line.into(), None);
    let post = |kind: Kind, action, body| (format!("POST /{}/{action}", kind.name()), body);
    let on_file = |kind, action: &FileAction| match action {
        FileAction::Stop => Ok(post(kind, "stop", None)),
        FileAction::Start { argument: (file, options) }
            if kind == Kind::Record && file == Path::new("-") =>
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
        CtlRequest::Dump => plain("POST /dump"),
        CtlRequest::Record(action) => on_file(Kind::Record, action)?,
        CtlRequest::FlightRecorder(action) => on_file(Kind::FlightRecorder, action)?,
        CtlRequest::Sample(SampleAction::Stop) => post(Kind::Sample, "stop", None),
        CtlRequest::Sample(SampleAction::Start { samplers, sample_file }) => post(
            Kind::Sample,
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

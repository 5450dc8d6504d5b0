//! As much of HTTP/1.1 as the API needs: one bounded request on each connection.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde_json::json;

const MAX_HEAD: usize = 8 << 10;
const MAX_BODY: usize = 64 << 10;
pub const MAX_HEADERS: usize = 64;
/// The limit for reading a request, and again for writing the response.
const TIME_LIMIT: Duration = Duration::from_secs(2);

pub const JSON: &str = "application/json";

pub struct Request {
    pub method: String,
    pub path: String,
    pub body: Vec<u8>,
}

#[derive(Debug)]
pub struct HttpError {
    status: u16,
    message: String,
    /// The client may retry, passing a socket through which it creates the files itself.
    pub client_may_write: bool,
}

impl HttpError {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), client_may_write: false }
    }
}

pub struct Connection {
    /// A TCP socket is kept here too, since it takes the same system calls.
    pub socket: UnixStream,
    /// A descriptor that the client passed with SCM_RIGHTS.
    pub descriptor: Option<OwnedFd>,
    deadline: Instant,
}

impl Connection {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket: socket.into(), descriptor: None, deadline: Instant::now() + TIME_LIMIT }
    }

    pub fn read_request(&mut self) -> Result<Request, HttpError> {
        let (mut bytes, large_head) = (Vec::new(), || {
            HttpError::new(431, "the head of a request has at most 8 KiB and 64 lines")
        });
        loop {
            self.read_more(&mut bytes)?;
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut head = httparse::Request::new(&mut headers);
            let size = match head.parse(&bytes[..bytes.len().min(MAX_HEAD)]) {
                Ok(httparse::Status::Complete(size)) => size,
                Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD => continue,
                Ok(_) | Err(httparse::Error::TooManyHeaders) => return Err(large_head()),
                Err(error) => {
                    return Err(HttpError::new(400, format!("this is not HTTP/1: {error}")));
                }
            };
            let (method, target) =
                (head.method.unwrap_or_default().into(), head.path.unwrap_or_default());
            let (path, length) =
                (target.split('?').next().unwrap_or_default().into(), body_length(head.headers)?);
            if head.headers.iter().any(|it| it.name.eq_ignore_ascii_case("expect")) {
                _ = self.write(b"HTTP/1.1 100 Continue\r\n\r\n");
            }
            while bytes.len() < size + length {
                self.read_more(&mut bytes)?;
            }
            return Ok(Request { method, path, body: bytes[size..size + length].into() });
        }
    }

    pub fn has_time_left(&self) -> bool {
        self.time_left().is_ok()
    }

    fn time_left(&self) -> io::Result<Option<Duration>> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::WouldBlock.into()) } else { Ok(Some(left)) }
    }

    fn read_more(&mut self, bytes: &mut Vec<u8>) -> Result<(), HttpError> {
        let mut chunk = [0; 4096];
        let timed = self.time_left().and_then(|left| self.socket.set_read_timeout(left));
        match timed.and_then(|()| recording::receive_with_descriptor(&self.socket, &mut chunk)) {
            Ok((count @ 1.., descriptor)) => {
                bytes.extend(&chunk[..count]);
                self.descriptor = self.descriptor.take().or(descriptor);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Err(HttpError::new(408, "a request must arrive whole within 2 seconds"));
            }
            _ => return Err(HttpError::new(400, "the request broke off")),
        }
        Ok(())
    }

    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            self.socket.set_write_timeout(self.time_left()?)?;
            bytes = &bytes[self.socket.write(bytes)?..];
        }
        Ok(())
    }

    pub fn respond(&mut self, status: u16, content_type: &str, body: &str) {
        let reason = match status {
            200 => "OK",
            400 => "Bad Request",
            404 => "Not Found",
            405 => "Method Not Allowed",
            408 => "Request Timeout",
            409 => "Conflict",
            411 => "Length Required",
            413 => "Content Too Large",
            422 => "Unprocessable Content",
            431 => "Request Header Fields Too Large",
            _ => "Service Unavailable",
        };
        let head = format!(
            "HTTP/1.1 {status} {reason}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n",
            body.len()
        );
        self.deadline = Instant::now() + TIME_LIMIT;
        _ = self.write([&head, "Connection: close\r\n\r\n", body].concat().as_bytes());
        _ = self.socket.shutdown(Shutdown::Write);
    }

    pub fn respond_error(&mut self, rejection: &HttpError) {
        let mut body = json!({ "error": rejection.message });
        if rejection.client_may_write {
            body["client_may_write"] = true.into();
        }
        self.respond(rejection.status, JSON, &format!("{body}\n"));
    }

    /// Reads until the client closes. Closing with unread bytes would reset the connection, and the
    /// client could lose the response.
    pub fn linger(mut self) {
        while self.read_more(&mut Vec::new()).is_ok() {}
    }
}

fn body_length(headers: &[httparse::Header<'_>]) -> Result<usize, HttpError> {
    let named =
        |name: &'static str| headers.iter().filter(move |it| it.name.eq_ignore_ascii_case(name));
    if named("transfer-encoding").next().is_some() {
        return Err(HttpError::new(411, "give a Content-Length instead of a Transfer-Encoding"));
    }
    let lengths: Vec<_> = named("content-length")
        .map(|it| str::from_utf8(it.value).ok()?.trim().parse::<u128>().ok())
        .collect();
    match lengths[..] {
        [] => Ok(0),
        [Some(length)] if length <= MAX_BODY as u128 => Ok(length as usize),
        [Some(_)] => Err(HttpError::new(413, "the body of a request has at most 64 KiB")),
        _ => Err(HttpError::new(400, "give one Content-Length, as a number")),
    }
}

//! A request to the API, up to the point at which it would be carried out.

use std::io::Write;
use std::os::unix::net::UnixStream;

/// Less than a socket holds, so that nobody has to read yet.
const MAX_REQUEST: usize = 96 << 10;

pub fn run(bytes: &[u8]) -> bool {
    let (mut client, server) = UnixStream::pair().unwrap();
    client.write_all(&bytes[..bytes.len().min(MAX_REQUEST)]).unwrap();
    drop(client);
    ptvmm::dry_run::accepts_request(server.into())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let post = |(path, body): (&str, &str)| {
        format!(
            "POST {path} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .into()
    };
    let requests = [
        ("/pause", ""),
        (
            "/record/start",
            r#"{"file":"/a","options":"user,duration=2s,max-size=1G,range=10-ff,rate=1M,watermark=4K"}"#,
        ),
        (
            "/record/stream",
            r#"{"options":"timing=cyc,cr3=1000,buffer=1M,on-full=drop,format=perf"}"#,
        ),
        ("/flight-recorder/start", r#"{"file":"/a","options":"size=4M,noretcomp,kernel"}"#),
        (
            "/sample/start",
            r#"{"file":"/a","samplers":["event=cpu-clock,freq=99","event=guest:f,period=3,size=8K"]}"#,
        ),
    ];
    requests.map(post).into()
}

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
};

use super::PATIENCE;

pub const CALLER_SPAN: &str = "00f067aa0ba902b7";

pub fn new_trace_id() -> String {
    format!("{:032x}", fastrand::u128(1..))
}

#[derive(Debug, Default)]
pub struct Reply {
    pub status: u16,
    /// Names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: String,
    pub trace_id: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }
}

/// One connection, which never retries and hides nothing.
pub struct Client {
    pub stream: BufReader<TcpStream>,
    trace_id: String,
}

impl Client {
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_nodelay(true)?;
        Ok(Self { stream: BufReader::new(stream), trace_id: String::new() })
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.stream.get_mut().write_all(bytes.as_ref())
    }

    /// Sends a head, in a new sampled trace unless `headers` has a `traceparent`. Returns that new trace's id.
    pub fn send(&mut self, method: &str, path: &str, headers: &[(&str, &str)]) -> io::Result<String> {
        self.trace_id = new_trace_id();
        let mut head = format!("{method} {path} HTTP/1.1\r\nhost: test\r\n");
        head.extend(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        if !headers.iter().any(|(name, _)| *name == "traceparent") {
            head += &format!("traceparent: 00-{}-{CALLER_SPAN}-01\r\n", self.trace_id);
        }
        self.write(head + "\r\n").map(|()| self.trace_id.clone())
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.stream.read_line(&mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end().to_owned()),
        }
    }

    pub fn read_head(&mut self) -> io::Result<Reply> {
        let first = self.line()?;
        let status =
            first.split(' ').nth(1).and_then(|code| code.parse().ok()).ok_or(io::Error::other(first))?;
        let mut reply = Reply { status, trace_id: self.trace_id.clone(), ..Reply::default() };
        while let Some((name, value)) = self.line()?.split_once(": ") {
            reply.headers.push((name.to_lowercase(), value.to_owned()));
        }
        Ok(reply)
    }

    fn text(&mut self, len: usize) -> io::Result<String> {
        let mut bytes = vec![0; len];
        self.stream.read_exact(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The next chunk of a chunked body; empty at its end.
    pub fn read_chunk(&mut self) -> io::Result<String> {
        let len = usize::from_str_radix(&self.line()?, 16).map_err(io::Error::other)?;
        let chunk = self.text(len)?;
        self.line().map(|_| chunk)
    }

    pub fn read(&mut self) -> io::Result<Reply> {
        let mut reply = self.read_head()?;
        if reply.header("transfer-encoding").is_some() {
            while let Some(chunk) = Some(self.read_chunk()?).filter(|chunk| !chunk.is_empty()) {
                reply.body += &chunk;
            }
        } else {
            reply.body = self.text(reply.header("content-length").map_or(0, |len| len.parse().unwrap()))?;
        }
        Ok(reply)
    }

    /// Everything until the server closes the connection.
    pub fn read_rest(&mut self) -> String {
        let mut rest = Vec::new();
        let ended = self.stream.read_to_end(&mut rest);
        assert!(
            !ended.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock),
            "the connection stayed open"
        );
        String::from_utf8_lossy(&rest).into_owned()
    }

    pub fn get(&mut self, path: &str) -> io::Result<Reply> {
        self.send("GET", path, &[])?;
        self.read()
    }
}

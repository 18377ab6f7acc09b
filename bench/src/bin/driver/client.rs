//! Single requests, and crowds of requests that stay in flight.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};

use crate::process::{PATIENCE, until};

/// The body of a 200, on a connection of its own.
pub fn get(address: SocketAddr, path: &str) -> Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nhost: {address}\r\n\r\n").as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let (head, body) = reply.split_once("\r\n\r\n").context("the answer has no head")?;
    ensure!(head.split(' ').nth(1) == Some("200"), "GET {path} was answered {head:?}");
    Ok(body.to_owned())
}

/// Opens `count` connections, and only then sends `GET {route}/{number}` on each.
pub fn crowd(address: SocketAddr, route: &str, count: usize) -> Result<Vec<TcpStream>> {
    let mut streams = (0..count).map(|_| TcpStream::connect(address)).collect::<Result<Vec<_>, _>>()?;
    // Connections are accepted in order, so after this one's answer all of them are.
    get(address, "/hello")?;
    for (number, stream) in streams.iter_mut().enumerate() {
        stream.write_all(format!("GET {route}/{number} HTTP/1.1\r\nhost: {address}\r\n\r\n").as_bytes())?;
    }
    Ok(streams)
}

/// Waits until a crowd of `count` has reached its handlers, and says when each request did.
pub fn starts(address: SocketAddr, count: usize) -> Result<Vec<SystemTime>> {
    let mut starts = BTreeMap::<usize, SystemTime>::new();
    until("every request has reached its handler", || {
        starts.append(&mut serde_json::from_str(&get(address, "/starts")?)?);
        Ok(starts.len() == count)
    })?;
    Ok(starts.into_values().collect())
}

//! Addresses to listen on, as settings write them.

use std::path::Path;

/// Something to listen on.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Address<'a> {
    Tcp(&'a str),
    Unix(&'a Path),
}

pub(crate) fn address(text: &str) -> Result<Address<'_>, String> {
    let has_port = |(host, port): (&str, &str)| !host.is_empty() && port.parse::<u16>().is_ok();
    match text.strip_prefix("unix:") {
        Some(path) if !path.is_empty() => Ok(Address::Unix(Path::new(path))),
        None if !text.contains('/') && text.rsplit_once(':').is_some_and(has_port) => Ok(Address::Tcp(text)),
        _ => Err("expected host:port, such as 127.0.0.1:3000 or [::]:3000, or unix:PATH".to_owned()),
    }
}

//! What the kernel says of a worker.

use std::{collections::HashSet, fs};

/// The clients' ports of the connections that it has accepted.
pub fn client_ports(process: u32) -> Vec<u16> {
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    let sockets: HashSet<_> = descriptors.filter_map(|it| fs::read_link(it.path()).ok()).collect();
    // The table is read in pieces while it changes, so one reading can miss a row.
    let table = [(); 3].map(|()| fs::read_to_string("/proc/net/tcp").unwrap()).concat();
    let port = |row: &str| {
        let [_, _, remote, _, _, _, _, _, _, inode, ..] = *row.split_whitespace().collect::<Vec<_>>() else {
            return None;
        };
        let port = u16::from_str_radix(remote.split_once(':')?.1, 16).ok()?;
        sockets.contains(std::path::Path::new(&format!("socket:[{inode}]"))).then_some(port)
    };
    table.lines().filter_map(port).collect()
}

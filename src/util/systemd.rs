//! Messages to systemd. Without `NOTIFY_SOCKET` they go nowhere.

use std::{
    env,
    ffi::OsStr,
    io,
    os::unix::net::{SocketAddr, UnixDatagram},
    sync::Once,
    time::Duration,
};

pub(crate) use sd_notify::NotifyState;

use super::log;

/// The variables that systemd sets for the main process alone.
#[cfg(feature = "supervisor")]
pub(crate) const VARIABLES: [&str; 6] =
    ["NOTIFY_SOCKET", "LISTEN_FDS", "LISTEN_PID", "LISTEN_FDNAMES", "WATCHDOG_PID", "WATCHDOG_USEC"];

/// How long a message may wait for room in systemd's queue.
const SEND_WAIT: Duration = Duration::from_millis(100);

/// In place of `sd_notify::notify`, which cannot reach an abstract socket and may block for ever.
pub(crate) fn notify(states: &[NotifyState<'_>]) {
    static WARNED: Once = Once::new();
    let Some(name) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return };
    let message: String = states.iter().map(|state| format!("{state}\n")).collect();
    let sent = UnixDatagram::unbound().and_then(|socket| {
        socket.set_write_timeout(Some(SEND_WAIT))?;
        socket.send_to_addr(message.as_bytes(), &address(&name)?)
    });
    if let Err(error) = sent {
        WARNED.call_once(|| log::warn(format!("cannot notify systemd at NOTIFY_SOCKET={name:?}: {error}")));
    }
}

fn address(name: &OsStr) -> io::Result<SocketAddr> {
    #[cfg(target_os = "linux")]
    if let Some(name) = name.as_encoded_bytes().strip_prefix(b"@") {
        use std::os::linux::net::SocketAddrExt;
        return SocketAddr::from_abstract_name(name);
    }
    SocketAddr::from_pathname(name)
}

/// Pings systemd's watchdog, if `WatchdogSec` is set, whenever `is_alive` holds.
pub(crate) async fn ping_watchdog(is_alive: impl Fn() -> bool) {
    let Some(limit) = sd_notify::watchdog_enabled().filter(|limit| !limit.is_zero()) else { return };
    loop {
        if is_alive() {
            notify(&[NotifyState::Watchdog]);
        }
        tokio::time::sleep(limit / 3).await;
    }
}

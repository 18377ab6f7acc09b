use std::net::{TcpListener, TcpStream};

use crate::support::eventually;

/// Where a handler of the fixture is held, for as long as the test likes.
pub struct Gate(TcpListener);

impl Gate {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    /// The path at which `route` comes to this gate.
    pub fn path(&self, route: &str) -> String {
        format!("/{route}/{}", self.0.local_addr().unwrap().port())
    }

    /// Waits for a handler to arrive. It goes on when the result is dropped.
    #[track_caller]
    pub fn hold(&self) -> TcpStream {
        eventually("a handler at the gate", || self.0.accept().ok()).0
    }
}

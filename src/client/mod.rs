//! A client that leaves a worker before the worker leaves it.
//!
//! A [`Connector`] is a tower `Service` over one HTTP/2 connection, on which it also watches for the
//! shutdown notice. It takes any request body, and tonic takes it as a channel.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use lastwords::client::Connector;
//!
//! # async fn example() -> Result<(), lastwords::BoxError> {
//! let connector = Connector::builder("http://127.0.0.1:3000".parse()?)
//!     .reconnect_after(Duration::from_millis(250))
//!     .on_shutdown(|_connector, notice| async move { println!("leaving: {}", notice.reason) })
//!     .connect()
//!     .await?;
//!
//! let response = connector.send(http::Request::get("/hello").body(String::new())?).await?;
//! assert!(response.status().is_success());
//! # Ok(())
//! # }
//! ```
//!
//! The transport is `h2` itself. hyper's client can report a GOAWAY for a request that the server
//! went on to process, and sending that one again would run it twice.

mod body;
mod builder;
mod connection;
mod connector;
mod driver;
mod error;
mod exchange;
mod io;
mod state;
#[cfg(test)]
mod tests;
mod upload;
mod watch;

use std::pin::Pin;

pub use body::ResponseBody;
pub use builder::Builder;
pub use connector::Connector;
pub use error::Error;
pub use state::{State, States};
pub use watch::Notice;

type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

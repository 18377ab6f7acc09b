//! A WebSocket that echoes, and on the shutdown notice closes with 1012, "service restart".
//!
//! ```sh
//! cargo run --example websocket     # then open http://localhost:3000
//! kill -HUP <the supervisor's pid>
//! ```

use std::{pin::pin, process::ExitCode};

use axum::{
    Router,
    extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code},
    response::{Html, Response},
    routing::{any, get},
};
use lastwords::Notice;

const PAGE: &str = r#"<!doctype html><title>WebSocket</title><pre id="log"></pre><script>
const show = line => { log.append(line + "\n"); console.log(line); };
function connect() {
    const socket = new WebSocket(`ws://${location.host}/socket`);
    socket.onmessage = event => show(event.data);
    socket.onclose = event => {
        show(`closed with ${event.code}: ${event.reason}`);
        if (event.code === 1012) connect();
    };
}
connect();
</script>"#;

/// The drain waits for an upgraded connection only while its `Notice` is held, so move that in.
async fn upgrade(notice: Notice, upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async move |socket| _ = echo(socket, notice).await)
}

async fn echo(mut socket: WebSocket, notice: Notice) -> Result<(), axum::Error> {
    socket.send(format!("hello from worker {}", std::process::id()).into()).await?;
    let mut given = pin!(notice.given());
    let reason = loop {
        tokio::select! {
            reason = &mut given => break reason,
            message = socket.recv() => match message.transpose()? {
                Some(message @ (Message::Text(_) | Message::Binary(_))) => socket.send(message).await?,
                Some(_) => {}
                None => return Ok(()),
            },
        }
    };
    let restart = CloseFrame { code: close_code::RESTART, reason: reason.as_str().into() };
    socket.send(Message::Close(Some(restart))).await?;
    // Closing with unread input would reset the connection, so wait for the client's own close.
    while socket.recv().await.transpose()?.is_some() {}
    Ok(())
}

fn main() -> Result<ExitCode, lastwords::Error> {
    let app = Router::new().route("/", get(Html(PAGE))).route("/socket", any(upgrade));
    lastwords::Server::new().with_env()?.run(async |_worker| Ok(app))
}

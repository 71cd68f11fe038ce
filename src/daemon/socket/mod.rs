//! The Unix socket: anyone may connect, and sees what is theirs.

mod claim;
mod connection;
mod limits;
mod request;

use std::io::Write;
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};

pub use self::claim::claim;
use self::connection::Connection;
use self::limits::Limits;
use super::history::History;
use super::hub::Hub;
use super::inquiries::Inquiries;
use super::summaries::Summaries;

pub async fn serve(
    listener: UnixListener,
    hub: Rc<Hub>,
    history: Rc<History>,
    summaries: Rc<Summaries>,
    inquiries: Rc<Inquiries>,
) {
    let limits = Rc::new(Limits::default());
    let own_uid = sys::user::own_uid();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                hub.trouble("socket", Some(format!("cannot accept a client: {error}")));
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        hub.trouble("socket", None);
        let caller = stream.peer_cred().map_err(|error| format!("cannot tell who is calling: {error}"));
        match caller.and_then(|caller| limits.admit(Some(caller.uid()).filter(|uid| ![0, own_uid].contains(uid)))) {
            Ok(seat) => {
                let (hub, history, summaries) = (hub.clone(), history.clone(), summaries.clone());
                let stream = tokio::io::BufReader::new(stream);
                tokio::task::spawn_local(
                    Connection { stream, seat, hub, history, summaries, inquiries: inquiries.clone() }.serve(),
                );
            }
            Err(reason) => turn_away(stream, &reason),
        }
    }
}

/// Costs no task and no wait: a new connection always has room for one line.
fn turn_away(stream: UnixStream, reason: &str) {
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(&refusal(reason)));
}

fn refusal(reason: &str) -> Vec<u8> {
    format!("{}\n", serde_json::json!({"error": reason})).into_bytes()
}

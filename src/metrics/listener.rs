//! Answers `GET /metrics`, within bounds on clients, size, time and rate.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode, header};
use prometheus_client::encoding::prometheus_text;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::Source;

const CLIENTS: usize = 16;
const LARGEST_REQUEST: usize = 16 << 10;
const CLIENT_TIME: Duration = Duration::from_secs(10);
/// Also keeps a failing `accept` from spinning.
const BETWEEN_CLIENTS: Duration = Duration::from_millis(20);
const BIND_AGAIN: Duration = Duration::from_secs(5);

/// Takes no host name, since looking one up could block the daemon.
pub fn address(text: &str) -> anyhow::Result<SocketAddr> {
    let on = |host: Ipv4Addr, port: &str| Some(SocketAddr::from((host, port.parse().ok()?)));
    match text.trim().to_lowercase().rsplit_once(':') {
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        _ => text.trim().parse().ok(),
    }
    .with_context(|| format!("cannot serve metrics on {text:?}: write an IP address and a port, as in 127.0.0.1:9758"))
}

fn bind(listen: Option<&str>) -> anyhow::Result<Option<TcpListener>> {
    let Some(address) = listen.map(address).transpose()? else { return Ok(None) };
    let bind = || {
        let listener = std::net::TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    };
    bind().map(Some).with_context(|| format!("cannot serve metrics on {address}"))
}

/// Serves on the configured address, and moves when a reload changes it. The watching must not depend on a free
/// port, so one that is taken is a trouble, and is tried again.
pub async fn serve(source: Rc<Source>) {
    let mut reloads = source.hub.config.subscribe();
    loop {
        let listen = source.settings().listen;
        // Closed at the end of each turn, as the next address may overlap this one.
        let bound = bind(listen.as_deref());
        let retry = BIND_AGAIN.as_secs();
        let trouble = bound.as_ref().err().map(|error| format!("{error:#}; trying again every {retry} s"));
        source.hub.trouble("metrics listener", trouble);
        let serve_or_wait = async {
            match &bound {
                Ok(Some(listener)) => accept(&source, listener).await,
                Ok(None) => std::future::pending().await,
                Err(_) => sleep(BIND_AGAIN).await,
            }
        };
        tokio::select! {
            _ = reloads.wait_for(|config| config.metrics.listen != listen) => {}
            () = serve_or_wait => {}
        }
    }
}

async fn accept(source: &Rc<Source>, listener: &TcpListener) {
    let mut clients = VecDeque::<JoinHandle<()>>::new();
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            clients.retain(|client| !client.is_finished());
            // The oldest gives way, or a few idle connections would lock Prometheus out.
            if clients.len() == CLIENTS
                && let Some(oldest) = clients.pop_front()
            {
                oldest.abort();
            }
            clients.push_back(spawn_local(attend(source.clone(), stream)));
        }
        sleep(BETWEEN_CLIENTS).await;
    }
}

async fn attend(source: Rc<Source>, stream: TcpStream) {
    let service =
        hyper::service::service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(&source, &request))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(LARGEST_REQUEST)
        .serve_connection(hyper_util::rt::TokioIo::new(stream), service);
    // A client's failure is its own affair, and logging it would let anyone fill the journal.
    let _ = timeout(CLIENT_TIME, connection).await;
}

fn answer<B>(source: &Source, request: &Request<B>) -> Response<String> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => (StatusCode::OK, source.page()),
        (_, "/metrics") => (StatusCode::METHOD_NOT_ALLOWED, "Use GET.\n".into()),
        _ => (StatusCode::NOT_FOUND, "qpwatch's metrics are at /metrics.\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, header::HeaderValue::from_static(prometheus_text::CONTENT_TYPE));
    headers.insert(header::ALLOW, header::HeaderValue::from_static("GET, HEAD"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        for (text, meant) in [
            (":9758", "0.0.0.0:9758"),
            (" LocalHost:9758", "127.0.0.1:9758"),
            ("127.0.0.2:80", "127.0.0.2:80"),
            ("[::1]:9758", "[::1]:9758"),
        ] {
            assert_eq!(address(text).unwrap().to_string(), meant);
        }
        for text in ["", "9758", "127.0.0.1", "n017:9758", ":65536", "http://127.0.0.1:9758"] {
            assert!(address(text).unwrap_err().to_string().contains("an IP address and a port"), "{text}");
        }
    }
}

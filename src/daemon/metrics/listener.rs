//! Answers `GET /metrics`, within bounds on clients, size, time and rate.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode, header};
use prometheus_client::encoding::prometheus_text;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::PageCache;
use crate::metrics::address;

const CLIENTS: usize = 16;
const LARGEST_REQUEST: usize = 16 << 10;
const CLIENT_TIME: Duration = Duration::from_secs(10);
/// Also keeps a failing `accept` from spinning.
const BETWEEN_CLIENTS: Duration = Duration::from_millis(20);
const BIND_AGAIN: Duration = Duration::from_secs(5);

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
pub async fn serve(pages: Rc<PageCache>) {
    let mut reloads = pages.hub.config.subscribe();
    loop {
        let listen = pages.settings().listen;
        // Closed at the end of each turn, as the next address may overlap this one.
        let bound = bind(listen.as_deref());
        let retry = BIND_AGAIN.as_secs();
        let trouble = bound.as_ref().err().map(|error| format!("{error:#}; trying again every {retry} s"));
        pages.hub.trouble("metrics listener", trouble);
        let serve_or_wait = async {
            match &bound {
                Ok(Some(listener)) => accept(&pages, listener).await,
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

async fn accept(pages: &Rc<PageCache>, listener: &TcpListener) {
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
            clients.push_back(spawn_local(attend(pages.clone(), stream)));
        }
        sleep(BETWEEN_CLIENTS).await;
    }
}

async fn attend(pages: Rc<PageCache>, stream: TcpStream) {
    let service =
        hyper::service::service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(&pages, &request))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(LARGEST_REQUEST)
        .serve_connection(hyper_util::rt::TokioIo::new(stream), service);
    // A client's failure is its own affair, and logging it would let anyone fill the journal.
    let _ = timeout(CLIENT_TIME, connection).await;
}

fn answer<B>(pages: &PageCache, request: &Request<B>) -> Response<String> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => (StatusCode::OK, pages.page()),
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

//! One client: its requests, and answers sent a page at a time so that none costs much memory or time.

use std::io;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::limits::Seat;
use super::refusal;
use super::request::{Job, Request};
use crate::client::END_OF_EVENTS;
use crate::daemon::history::{History, Reader};
use crate::daemon::hub::Hub;
use crate::daemon::inquiries::Inquiries;
use crate::daemon::summaries::Summaries;
use detect::Cursor;
use model::report::Scope;

const LONGEST_REQUEST: usize = 64 << 10;
const SILENCE: Duration = Duration::from_secs(10);
/// Long enough for someone who reads through a pager.
const UNREAD: Duration = Duration::from_secs(600);
const QPS_IN_A_PAGE: usize = 500;

pub struct Connection {
    pub stream: BufReader<UnixStream>,
    pub seat: Seat,
    pub hub: Rc<Hub>,
    pub history: Rc<History>,
    pub summaries: Rc<Summaries>,
    pub inquiries: Rc<Inquiries>,
}

impl Connection {
    pub async fn serve(mut self) {
        // An error here means that the client has gone, so there is nobody to tell.
        while let Ok(ControlFlow::Continue(())) = self.exchange().await {}
    }

    async fn exchange(&mut self) -> anyhow::Result<ControlFlow<()>> {
        let mut line = Vec::new();
        let mut input = (&mut self.stream).take(LONGEST_REQUEST as u64 + 1);
        let Ok(length) = timeout(SILENCE, input.read_until(b'\n', &mut line)).await else {
            return self.hang_up(&format!("no request came within {} s", SILENCE.as_secs())).await;
        };
        if length? == 0 {
            return Ok(ControlFlow::Break(()));
        }
        if line.len() > LONGEST_REQUEST {
            return self.hang_up(&format!("a request is limited to {} KiB", LONGEST_REQUEST >> 10)).await;
        }
        let parse = async { (!line.trim_ascii().is_empty()).then(|| Request::parse(&line)) };
        match self.seat.in_turn(parse).await {
            None => {}
            Some(Err(error)) => self.answer(Err::<(), _>(error)).await?,
            Some(Ok(Request::Dump { all, job })) => self.dump(&self.scope(job), all == Some(true)).await?,
            Some(Ok(Request::Explain { qp })) => {
                let explain =
                    async { self.hub.watch.borrow().detector().explain(self.hub.clock.now(), &self.scope(None), &qp) };
                let explanation = self.seat.in_turn(explain).await;
                self.answer(explanation.map_err(|reason| anyhow!(reason))).await?;
            }
            Some(Ok(Request::Summary(request))) => {
                let summary = self.seat.in_turn(async { self.summaries.answer(&self.scope(None), request) }).await;
                self.answer(summary).await?;
            }
            Some(Ok(Request::Notice { notice })) => {
                self.answer(self.inquiries.take_notice(&self.scope(None), notice)).await?;
            }
            Some(Ok(Request::Events { follow, job, end })) => {
                self.events(self.scope(job), follow == Some(true)).await?;
                if end == Some(true) {
                    self.send(format!("{END_OF_EVENTS}\n").as_bytes()).await?;
                }
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn scope(&self, job: Option<Job>) -> Scope {
        Scope { uid: self.seat.uid, job: job.map(Job::into_name) }
    }

    async fn dump(&mut self, scope: &Scope, all: bool) -> anyhow::Result<()> {
        let mut next = Some(Cursor::default());
        let (mut begun, mut listed) = (false, false);
        while let Some(from) = next {
            // The overview and the first page share a turn, so that in a short report they agree.
            let page = self.seat.in_turn(async {
                let mut page = Vec::new();
                if !std::mem::replace(&mut begun, true) {
                    let report = serde_json::to_vec(&self.hub.overview(scope))?;
                    page.extend(report.strip_suffix(br#""qps":[]}"#).context("a report ends with its QPs")?);
                    page.extend(br#""qps":["#);
                }
                let qps;
                (qps, next) = self.hub.watch.borrow().detector().qps(scope, all, from, QPS_IN_A_PAGE);
                for qp in qps {
                    page.extend(std::mem::replace(&mut listed, true).then_some(b','));
                    serde_json::to_writer(&mut page, &qp)?;
                }
                anyhow::Ok(page)
            });
            let page = page.await?;
            self.send(&page).await?;
        }
        Ok(self.send(b"]}\n").await?)
    }

    async fn events(&mut self, scope: Scope, follow: bool) -> io::Result<()> {
        let history = self.history.clone();
        let mut reader = Reader::from_oldest(&history, scope).await;
        while follow || reader.has_stored() {
            tokio::select! {
                biased;
                () = reader.wait_for_more() => {}
                error = self.gone() => return error,
            }
            let lines = self.seat.in_turn(reader.page()).await.into_lines(|loss| self.hub.trouble_event(loss));
            self.send(&lines).await?;
        }
        Ok(())
    }

    /// Fails once the client has closed for good. The end of its input does not show that:
    /// `echo ... | socat` closes that half at once, and still listens.
    async fn gone(&self) -> io::Result<()> {
        // Forgetting that the socket is writable would stall the next answer, so a twin does the waiting.
        let twin = UnixStream::from_std(self.stream.get_ref().as_fd().try_clone_to_owned()?.into())?;
        while !twin.ready(Interest::WRITABLE).await?.is_write_closed() {
            let _ = twin.try_io(Interest::WRITABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
        Err(io::ErrorKind::BrokenPipe.into())
    }

    async fn answer(&mut self, answer: anyhow::Result<impl serde::Serialize>) -> io::Result<()> {
        match answer.and_then(|answer| Ok(serde_json::to_string(&answer)? + "\n")) {
            Ok(line) => self.send(line.as_bytes()).await,
            Err(error) => self.send(&refusal(&format!("{error:#}"))).await,
        }
    }

    async fn hang_up(&mut self, reason: &str) -> anyhow::Result<ControlFlow<()>> {
        self.send(&refusal(reason)).await?;
        Ok(ControlFlow::Break(()))
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        timeout(UNREAD, self.stream.write_all(bytes)).await??;
        tokio::task::yield_now().await;
        Ok(())
    }
}

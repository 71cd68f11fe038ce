//! Recordings: all that was read, in one compressed file. `docs/recordings.md` has the format.

mod format;
pub mod recent;

use std::io::{self, BufRead, BufReader, Read, Write};

use anyhow::{Context, bail, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use self::format::Record;
use crate::watch::{Input, Watch};
use detect::{Cursor, Rules};
use model::report::{Explanation, Finding, Qp, Report, Scope};
use model::units::Time;

const VERSION: u32 = 2;
/// It holds only settings.
const LONGEST_HEADER: u64 = 1 << 20;
const LONGEST_LINE: u64 = 128 << 20;
/// Unpacked.
const LARGEST_RECORDING: u64 = 16 << 30;
const MOST_QUEUES: usize = 1 << 22;
const END: &str = "\"end\"\n";

#[derive(Serialize, Deserialize)]
struct Header<R> {
    qpwatch_recording: u32,
    rules: R,
}

pub struct Writer<W: Write> {
    out: io::BufWriter<GzEncoder<W>>,
    flushed: Time,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W, rules: &Rules) -> io::Result<Self> {
        let mut writer =
            Self { out: io::BufWriter::new(GzEncoder::new(out, Compression::fast())), flushed: Time::default() };
        writer.line(&Header { qpwatch_recording: VERSION, rules: format::Rules::from(rules.clone()) })?;
        writer.out.flush()?;
        Ok(writer)
    }

    pub fn write(&mut self, time: Time, input: &Input) -> io::Result<()> {
        self.line(&(time, Record::from(input.clone())))?;
        // So that a recorder which is killed leaves all but its last moment.
        if (time - self.flushed).as_millis() >= 250 {
            self.flushed = time;
            self.out.flush()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.out.write_all(END.as_bytes())?;
        self.out.into_inner()?.finish()
    }

    fn line(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.out, value)?;
        self.out.write_all(b"\n")
    }
}

/// The settings from the first line.
fn read_header(input: &mut impl BufRead) -> anyhow::Result<Rules> {
    const NO_RECORDING: &str = "it is not a recording of qpwatch, or is cut off before its first record";

    let mut line = String::new();
    let length = input.take(LONGEST_HEADER + 1).read_line(&mut line).ok().context(NO_RECORDING)?;
    ensure!(length as u64 <= LONGEST_HEADER, "its first line is beyond the limit of {} MiB", LONGEST_HEADER >> 20);
    // The settings of a later format may have any shape, so its number is looked at first.
    let header: Header<&RawValue> = serde_json::from_str(&line).ok().context(NO_RECORDING)?;
    ensure!(
        (1..=VERSION).contains(&header.qpwatch_recording),
        "it has format {}, and this qpwatch reads formats 1 to {VERSION}: upgrade it",
        header.qpwatch_recording
    );
    let rules: format::Rules = serde_json::from_str(header.rules.get()).context("its settings cannot be read")?;
    Ok(rules.into())
}

pub fn has_its_ending(path: &std::path::Path) -> bool {
    path.extension().is_some_and(|ending| ending == "qpw")
}

/// The explanation of a QP at the last moment at which it was stalled.
pub fn explain_last_stall(file: impl Read, is_it: impl Fn(&Qp) -> bool) -> anyhow::Result<Option<Explanation>> {
    const MOST_CANDIDATES: usize = 4096;

    let (mut last, everything) = (None, Scope::default());
    replay_with(file, false, |watch, now| {
        let (qps, _) = watch.detector().qps(&everything, false, Cursor::default(), MOST_CANDIDATES);
        if let Some(qp) = qps.iter().find(|qp| qp.stalled_s.is_some() && is_it(qp)) {
            last = watch.detector().explain(now, &everything, &qp.id).ok();
        }
    })?;
    Ok(last)
}

/// The report as it stood at the recording's end, or where the recording breaks off.
pub fn replay(file: impl Read, all: bool) -> anyhow::Result<Report> {
    replay_with(file, all, |_, _| {})
}

fn replay_with(file: impl Read, all: bool, mut after_each: impl FnMut(&Watch, Time)) -> anyhow::Result<Report> {
    let mut input = BufReader::new(GzDecoder::new(file).take(LARGEST_RECORDING));
    let mut watch = Watch::new(read_header(&mut input)?);
    let mut line = String::new();
    let mut next = |line: &mut String| {
        line.clear();
        input.by_ref().take(LONGEST_LINE).read_line(line)
    };
    let mut now = Time::default();
    let mut play = || loop {
        next(&mut line)?;
        if line == END {
            // Reading on is what checks the checksum.
            return Ok(next(&mut line).map(drop)?);
        }
        if !line.ends_with('\n') {
            bail!("it ends early, or a record is beyond the limit of {} MiB", LONGEST_LINE >> 20);
        }
        let (time, record): (Time, Record) = serde_json::from_str(&line)?;
        now = now.max(time);
        watch.observe(now, &record.into());
        after_each(&watch, now);
        ensure!(watch.detector().size() <= MOST_QUEUES, "it is beyond the limit of {MOST_QUEUES} queues");
    };
    let outcome: anyhow::Result<()> = play();
    let mut report = watch.report(now, &Scope { uid: None, job: watch.detector().rules().job.clone() }, all);
    if let Err(why) = outcome {
        let text = format!(
            "the recording is cut or damaged, and was replayed up to {} ({why})",
            report.time.strftime("%FT%TZ")
        );
        report.add(Finding::blind_spot(text, "copy it again, or upgrade qpwatch if a newer one made it"));
    }
    Ok(report)
}

//! Text read a line at a time, since the tables of a large fabric do not fit in memory.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const LONGEST_LINE: usize = 64 << 10;

pub struct Input<'a> {
    name: String,
    reader: Box<dyn Read + 'a>,
}

#[derive(Clone, Copy)]
pub struct Line<'a> {
    /// Without its line break.
    pub text: &'a str,
    pub number: u64,
    /// False for a last line with no line break, which may have been cut.
    pub ended: bool,
}

/// A line of a file, for messages.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub file: String,
    pub line: u64,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => write!(f, "{}, line 1 (it is empty)", self.file),
            line => write!(f, "{}, line {line}", self.file),
        }
    }
}

impl<'a> Input<'a> {
    /// `-` is standard input, and a name that ends in `.gz` is unpacked.
    pub fn open(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::new("standard input", std::io::stdin()));
        }
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(match path.extension() {
            Some(ending) if ending == "gz" => Self::new(path.display(), flate2::read::MultiGzDecoder::new(file)),
            _ => Self::new(path.display(), file),
        })
    }

    pub fn new(name: impl ToString, reader: impl Read + 'a) -> Self {
        Self { name: name.to_string(), reader: Box::new(reader) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Hands over each line that is not blank, and gives the place of the last. Errors gain the file and line.
    pub fn lines(mut self, limit_mib: u64, mut take: impl FnMut(Line) -> Result<()>) -> Result<Place> {
        let mut place = Place { file: self.name, line: 0 };
        let mut decoder = encoding_rs::UTF_8.new_decoder();
        let (mut chunk, mut text, mut size) = (vec![0; LONGEST_LINE], String::new(), 0);
        loop {
            let next = Place { line: place.line + 1, ..place.clone() };
            let length = self.reader.read(&mut chunk).with_context(|| format!("cannot read {next}"))?;
            size += length as u64;
            ensure!(size <= limit_mib << 20, "{} is larger than the limit of {limit_mib} MiB", place.file);
            ensure!(text.len() <= LONGEST_LINE, "{next}: a line of over 64 KiB, so this is not the text expected");
            text.reserve(3 * length + 16);
            let _ = decoder.decode_to_string(&chunk[..length], &mut text, length == 0);
            let whole = if length == 0 { text.len() } else { text.rfind('\n').map_or(0, |at| at + 1) };
            for line in tidy(&text[..whole]).split_inclusive('\n') {
                let text = line.strip_suffix('\n').unwrap_or(line);
                place.line += 1;
                if !text.trim_ascii_start().is_empty() {
                    take(Line { text, number: place.line, ended: text.len() < line.len() })
                        .with_context(|| place.to_string())?;
                }
            }
            if length == 0 {
                return Ok(place);
            }
            text.drain(..whole);
        }
    }
}

/// Undoes what mail and other systems' editors do to line breaks and spaces.
fn tidy(text: &str) -> Cow<'_, str> {
    if text.contains('\r') || text.contains('\u{a0}') {
        text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ").into()
    } else {
        text.into()
    }
}

/// What follows a marker. Searching for it makes a log prefix before it harmless.
pub fn after<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    // Lines are short, and `str::find` prepares each marker for longer than this whole search takes.
    let first = marker.chars().next()?;
    text.match_indices(first).find_map(|(at, _)| text[at..].strip_prefix(marker))
}

/// The word that follows a marker.
pub fn word_after<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    after(text, marker)?.split_ascii_whitespace().next()
}

/// The text between the first and the last double quote, since a name may hold more of them.
pub fn quoted(text: &str) -> Option<&str> {
    Some(text.split_once('"')?.1.rsplit_once('"')?.0)
}

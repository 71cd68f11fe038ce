//! Text read a line at a time, since the tables of a large fabric do not fit in memory.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

const LONGEST_LINE: u64 = 64 << 10;
/// How much is read at a time, besides the rest of its last line.
const BLOCK: u64 = 64 << 10;

pub struct Input<'a> {
    name: String,
    /// The size on disk, or 0 where there is none.
    size: u64,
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
        let size = file.metadata().map_or(0, |metadata| metadata.len());
        let input = match path.extension() {
            Some(ending) if ending.eq_ignore_ascii_case("gz") => Self::new(path.display(), MultiGzDecoder::new(file)),
            _ => Self::new(path.display(), file),
        };
        Ok(Self { size, ..input })
    }

    pub fn new(name: impl ToString, bytes: impl Read + 'a) -> Self {
        let text = DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(bytes);
        Self { name: name.to_string(), size: 0, reader: Box::new(text) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// All of it at once, for JSON, whose one line can be of any length.
    pub fn text(self, limit_mib: u64) -> Result<String> {
        check_size(&self.name, self.size, limit_mib)?;
        let mut text = String::new();
        let mut reader = self.reader.take((limit_mib << 20) + 1);
        reader.read_to_string(&mut text).with_context(|| format!("cannot read {}", self.name))?;
        check_size(&self.name, text.len() as u64, limit_mib)?;
        Ok(text)
    }

    /// Hands over each line that is not blank, and gives the place of the last. Errors gain the file and line.
    pub fn lines(self, limit_mib: u64, mut take: impl FnMut(Line) -> Result<()>) -> Result<Place> {
        check_size(&self.name, self.size, limit_mib)?;
        let mut place = Place { file: self.name, line: 0 };
        let mut reader = BufReader::with_capacity(BLOCK as usize, self.reader);
        let (mut block, mut size) = (Vec::new(), 0);
        loop {
            let next = Place { line: place.line + 1, ..place.clone() };
            read_block(&mut reader, &mut block).with_context(|| format!("cannot read {next}"))?;
            if block.is_empty() {
                return Ok(place);
            }
            size += block.len() as u64;
            check_size(&place.file, size, limit_mib)?;
            for line in tidy(str::from_utf8(&block)?).split_inclusive('\n') {
                let text = line.strip_suffix('\n').unwrap_or(line);
                place.line += 1;
                if !text.trim_ascii_start().is_empty() {
                    take(Line { text, number: place.line, ended: text.len() < line.len() })
                        .with_context(|| place.to_string())?;
                }
            }
        }
    }
}

fn check_size(name: &str, size: u64, limit_mib: u64) -> Result<()> {
    ensure!(size <= limit_mib << 20, "{name} is larger than the limit of {limit_mib} MiB");
    Ok(())
}

/// Fills `block` with whole lines. Tables have tens of millions, and reading each by itself costs more than parsing it.
fn read_block(reader: &mut impl BufRead, block: &mut Vec<u8>) -> Result<()> {
    block.clear();
    reader.take(BLOCK).read_to_end(block)?;
    let rest = reader.take(LONGEST_LINE).read_until(b'\n', block)?;
    ensure!((rest as u64) < LONGEST_LINE, "a line of over 64 KiB, so this is not the text expected");
    Ok(())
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

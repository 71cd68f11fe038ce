//! Reads one file at a time, so that an error can name its line, and lays it over those before it.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;
use toml::de::{DeTable, DeValue, Deserializer};
use toml::{Spanned, Table, Value};

use super::{Config, fragment_dir, ranges};

const LARGEST_FILE: u64 = 1 << 20;
const MOST_FRAGMENTS: usize = 256;

/// Lays `file`, then its fragments in the order of their names, over `all`.
/// Unless `named` by the user, the files may be missing, or be the site's and closed to this user.
pub fn read_with_fragments(file: &Path, named: bool, all: &mut Table) -> anyhow::Result<()> {
    let closed = |error: &anyhow::Error| !named && kind_of(error) == Some(ErrorKind::PermissionDenied);
    let missing =
        |error: &anyhow::Error| matches!(kind_of(error), Some(ErrorKind::NotFound | ErrorKind::NotADirectory));
    let fragments = match fragments(&fragment_dir(file)) {
        Err(error) if missing(&error) || closed(&error) => Vec::new(),
        listed => listed?,
    };
    for path in [file].into_iter().chain(fragments.iter().map(PathBuf::as_path)) {
        let text = match sys::file::read_text(path, LARGEST_FILE) {
            Err(error) if closed(&error) || (missing(&error) && !named && path == file) => continue,
            text => text?,
        };
        let layer = parse(&text).map_err(|fault| {
            let line = text.bytes().take(fault.offset).filter(|byte| *byte == b'\n').count() + 1;
            anyhow!("{}, line {line}: {}", path.display(), fault.message)
        })?;
        lay_over(all, layer);
    }
    Ok(())
}

fn kind_of(error: &anyhow::Error) -> Option<ErrorKind> {
    error.downcast_ref().map(std::io::Error::kind)
}

/// Leaves out what editors and package managers put beside a file: `.#a.toml`, `a.toml~`, `a.toml.rpmnew`.
fn fragments(dir: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if name.ends_with(".toml") && !name.starts_with('.') {
            found.push(entry.path());
        }
        ensure!(found.len() <= MOST_FRAGMENTS, "{} has more than {MOST_FRAGMENTS} fragments", dir.display());
    }
    found.sort();
    Ok(found)
}

/// Sections merge key by key, and `[[action]]` and `[[probe]]` add up.
fn lay_over(all: &mut Table, layer: Table) {
    for (name, section) in layer {
        match (all.get_mut(&name), section) {
            (Some(Value::Table(below)), Value::Table(above)) => below.extend(above),
            (Some(Value::Array(below)), Value::Array(above)) => below.extend(above),
            (_, section) => drop(all.insert(name, section)),
        }
    }
}

#[derive(Debug)]
struct Fault {
    offset: usize,
    message: String,
}

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        Self { offset: error.span().map_or(0, |span| span.start), message: with_suggestion(error.message()) }
    }
}

fn parse(text: &str) -> Result<Table, Fault> {
    let mut document = DeTable::parse(text)?;
    respell(document.get_mut())?;
    for (_, section) in document.get_mut().iter_mut() {
        let tables = match section.get_mut() {
            DeValue::Array(entries) => entries.iter_mut().map(Spanned::get_mut).collect(),
            section => vec![section],
        };
        for table in tables {
            if let DeValue::Table(table) = table {
                respell(table)?;
            }
        }
    }
    let config = Config::deserialize(Deserializer::from(document.clone()))?;
    if let Some((section, key, message)) = ranges::fault(&config) {
        let section = document.get_ref().get(section);
        let value = section.and_then(|section| section.get_ref().get(key?)).or(section);
        return Err(Fault { offset: value.map_or(0, |value| value.span().start), message });
    }
    Ok(Table::deserialize(Deserializer::from(document))?)
}

/// `Stuck-After` can only mean `stuck_after`.
fn respell(table: &mut DeTable) -> Result<(), Fault> {
    for (key, value) in std::mem::take(table) {
        let name = key.get_ref().to_lowercase().replace('-', "_");
        if table.insert(Spanned::new(key.span(), name.clone().into()), value).is_some() {
            return Err(Fault { offset: key.span().start, message: format!("`{name}` is given twice") });
        }
    }
    Ok(())
}

/// Rewords serde's "unknown field `a`, expected one of `b`, `c`" around the nearest name.
fn with_suggestion(message: &str) -> String {
    let message = message.replacen("unknown field", "unknown key", 1).replacen("unknown variant", "unknown value", 1);
    let mut names = message.split('`').skip(1).step_by(2);
    let (true, Some(written)) = (message.starts_with("unknown "), names.next()) else { return message };
    let nearest = names
        .map(|name| (strsim::jaro_winkler(&written.to_lowercase(), name), name))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match (nearest, message.split_once("`, expected")) {
        (Some((_, name)), Some((unknown, _))) => format!("{unknown}`; did you mean `{name}`?"),
        _ => message,
    }
}

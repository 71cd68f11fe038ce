//! The node-name map of infiniband-diags: a GUID and a quoted name on each line.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::ids::{Guid, Name};
use super::input::Input;

#[derive(Default)]
pub struct Names(HashMap<Guid, Name>);

impl Names {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        path.map_or(Ok(Self::default()), |path| Self::read(Input::open(path)?))
    }

    pub fn read(input: Input) -> Result<Self> {
        let mut names = HashMap::new();
        let end = input.lines(64, |line| {
            let text = line.text.trim();
            let title = names.is_empty() && !starts_with_guid(text);
            if !text.starts_with('#') && !title {
                let (guid, name) =
                    entry(text).context("expected a GUID and a name, such as 0x2c90300001234 \"leaf01\"")?;
                names.insert(guid, name.into());
            }
            Ok(())
        })?;
        ensure!(!names.is_empty(), "{end}: no line such as 0x2c90300001234 \"leaf01\", so this is no node-name map");
        Ok(Self(names))
    }

    pub fn get(&self, guid: Guid) -> Option<&Name> {
        self.0.get(&guid)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// A title can start with a word of hexadecimal digits too, such as a year, but not with one so long.
fn starts_with_guid(text: &str) -> bool {
    const FEWEST_DIGITS: usize = 12;

    let digits = text.bytes().take_while(u8::is_ascii_hexdigit).count();
    let before_quote = text[digits..].trim_start().starts_with('"');
    text.starts_with("0x") || text.starts_with("0X") || digits >= FEWEST_DIGITS || (digits > 0 && before_quote)
}

fn entry(text: &str) -> Option<(Guid, &str)> {
    let (guid, rest) = text.split_once(char::is_whitespace)?;
    let name = match rest.trim_start().strip_prefix('"') {
        Some(rest) => rest.split_once('"')?.0,
        None => rest.split('#').next()?.trim(),
    };
    (!name.is_empty()).then_some((Guid::parse(guid)?, name))
}

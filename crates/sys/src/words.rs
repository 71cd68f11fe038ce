//! Words that end up in commands, file names and drain reasons, checked as they come in.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

/// A job's id, in a form that is safe as an argument and as a file name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobId(String);

impl JobId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() <= 128 && is_word(text, "._-+[]") {
            return Ok(Self(text.into()));
        }
        Err(format!("{text:.140?} is not a job id, such as 9912, 9912_7 or 9912.server"))
    }
}

/// The name of a probe or an action.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Label(pub String);

impl TryFrom<String> for Label {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.len() <= 40 && is_word(&text, "._-") {
            return Ok(Self(text));
        }
        Err(format!("{text:?} is not a name: use up to 40 letters, digits, dots, dashes and underscores"))
    }
}

/// Whether the text starts with a letter or digit, and has besides those only `marks`.
pub fn is_word(text: &str, marks: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

/// A program and its arguments.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct CommandLine(Vec<String>);

impl CommandLine {
    /// Never empty.
    pub fn words(&self) -> &[String] {
        &self.0
    }
}

impl TryFrom<toml::Value> for CommandLine {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, &'static str> {
        let words: Vec<String> =
            value.try_into().map_err(|_| r#"there is no shell: write a command as a list, ["program", "argument"]"#)?;
        if words.first().is_none_or(String::is_empty) { Err("a command needs a program") } else { Ok(Self(words)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_be_an_option_a_path_or_a_list() {
        for text in ["9912", "9912_7", "9912+1", "12[3].head.example", "launcher-77"] {
            assert!(text.parse::<JobId>().is_ok(), "{text}");
        }
        for text in ["", "-a", "..", "1/../2", "1,2", "1 2", "1;id", "1\n", &"9".repeat(129)] {
            assert!(text.parse::<JobId>().is_err(), "{text}");
        }
    }
}

//! The commands that steer a node, from standard input or a scenario's steps.

use std::fmt;
use std::io::{BufRead, Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const MAX_LINE: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Verb {
    Idle,
    Stream,
    Saturate,
    Stall,
    Recover,
    Fail,
    Keepalive,
    RequestCredits,
    Close,
    Linger,
    Free,
    Relocate,
    Qps,
    Add,
    AddStalled,
    AddUnlisted,
    Churn,
    Wedge,
    Release,
    Compute,
    Rest,
    Status,
    Exit,
}

impl Verb {
    fn name(&self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn takes_a_qp(self) -> bool {
        use Verb::*;
        matches!(
            self,
            Idle | Stream
                | Saturate
                | Stall
                | Recover
                | Fail
                | Keepalive
                | RequestCredits
                | Close
                | Linger
                | Free
                | Relocate
                | Qps
        )
    }
}

/// `VERB [RANK[:QP]]`. `None` means all.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Command {
    pub verb: Verb,
    pub rank: Option<usize>,
    pub qp: Option<usize>,
}

impl Command {
    pub fn is_for(&self, rank: usize) -> bool {
        self.rank.is_none_or(|wanted| wanted == rank)
    }
}

impl TryFrom<String> for Command {
    type Error = anyhow::Error;

    fn try_from(line: String) -> Result<Self> {
        let (verb, target) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [verb] => (verb, "all"),
            [verb, target] => (verb, target),
            _ => bail!("{line:?} is not VERB [RANK[:QP]]"),
        };
        let verb = Verb::from_str(verb, true).map_err(|_| {
            let known: Vec<_> = Verb::value_variants().iter().map(Verb::name).collect();
            anyhow!("{verb:?} is not one of {}", known.join(", "))
        })?;
        let number = |text: &str| match text.eq_ignore_ascii_case("all") {
            true => Ok(None),
            false => text.parse().map(Some).with_context(|| format!("{text:?} is neither a number nor `all`")),
        };
        let (rank, qp) = target.split_once(':').unwrap_or((target, "all"));
        let command = Self { verb, rank: number(rank)?, qp: number(qp)? };
        ensure!(command.qp.is_none() || verb.takes_a_qp(), "`{}` is for a rank, not a QP", verb.name());
        Ok(command)
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let word = |number: Option<usize>| number.map_or("all".into(), |number| number.to_string());
        write!(f, "{} {}:{}", self.verb.name(), word(self.rank), word(self.qp))
    }
}

impl From<Command> for String {
    fn from(command: Command) -> Self {
        command.to_string()
    }
}

/// The commands on standard input, until it ends.
pub fn from_stdin() -> impl Iterator<Item = Result<Command>> {
    let mut input = std::io::stdin().lock();
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        let length = (&mut input).take(MAX_LINE).read_until(b'\n', &mut line).ok().filter(|&length| length > 0)?;
        if length as u64 == MAX_LINE && !line.ends_with(b"\n") {
            input.skip_until(b'\n').ok()?;
            return Some(Err(anyhow!("a command is at most {MAX_LINE} bytes long")));
        }
        Some(Ok(encoding_rs::UTF_8.decode(&line).0.trim().to_owned()))
    });
    lines.filter(|line| !line.as_ref().is_ok_and(String::is_empty)).map(|line| line?.try_into())
}

/// Answers a command with what each rank said.
pub fn reply(ranks: Result<Vec<Value>>) {
    answer(&ranks.map_or_else(|error| json!({"error": format!("{error:#}")}), |ranks| json!({"ranks": ranks})));
}

pub fn answer(line: &Value) {
    // A node whose listener has gone still serves its trees.
    let _ = writeln!(std::io::stdout(), "{line}");
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_command_reaches_the_ranks_as_it_was_typed(line in "(stall|Add-Stalled|exit) +(all|[0-9]{1,3})(:all)?\r?") {
            let command = Command::try_from(line).unwrap();
            prop_assert_eq!(Command::try_from(command.to_string()).unwrap(), command);
        }
    }
}

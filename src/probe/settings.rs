//! One `[[probe]]` of the configuration.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::checks::{Pair, Program};
use super::fca;
use crate::hook_phase::Phase;
use model::units::Span;
use sys::words::{CommandLine, Label};

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Written")]
pub struct Probe {
    pub name: String,
    pub timeout: Span,
    /// A failure is this node's own fault, and so may drain it.
    pub local: bool,
    pub hooks: Vec<Phase>,
    pub(super) kind: Kind,
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Tcp(String),
    Command(Program),
    Pair(Pair),
    Fca(fca::Settings),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    name: Label,
    timeout: Option<Span>,
    #[serde(default)]
    local: bool,
    hooks: Option<Vec<Phase>>,
    tcp: Option<String>,
    command: Option<CommandLine>,
    server: Option<CommandLine>,
    client: Option<CommandLine>,
    fca: Option<fca::Settings>,
    expect: Option<String>,
    server_expect: Option<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
}

impl Probe {
    const TIMEOUT: Span = Span::secs(10);
    const LONGEST: Duration = Duration::from_secs(600);

    /// The built-in probe, as it is when the configuration does not declare it.
    pub fn fca() -> Self {
        let kind = Kind::Fca(fca::Settings::default());
        Self { name: "fca".into(), timeout: Self::TIMEOUT, local: false, hooks: Vec::new(), kind }
    }

    pub fn fca_settings(&mut self) -> Option<&mut fca::Settings> {
        if let Kind::Fca(settings) = &mut self.kind { Some(settings) } else { None }
    }
}

impl TryFrom<Written> for Probe {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written { name: Label(name), expect, server_expect, env, .. } = written;
        let refuse = |why: &str| Err(format!("probe {name:?} {why}"));
        let timeout = written.timeout.unwrap_or(Self::TIMEOUT);
        let hooks = written.hooks.unwrap_or(vec![Phase::Health]);
        if timeout.0.is_zero() || timeout.0 > Self::LONGEST {
            return refuse("needs a timeout above 0 and of at most 10 minutes");
        }
        if hooks.contains(&Phase::Unkillable) {
            return refuse("can run in the prolog, epilog and health hooks only");
        }
        if [&expect, &server_expect].iter().any(|text| text.as_deref() == Some("")) {
            return refuse("expects an empty text, which any output would pass");
        }
        if server_expect.is_some() && written.server.is_none() {
            return refuse("has `server_expect` but no `server`");
        }
        if written.command.is_none() && written.client.is_none() && (expect.is_some() || !env.is_empty()) {
            return refuse("has `expect` or `env` but no `command` or `client`");
        }
        let program = |line: CommandLine, expect| Program {
            words: line.words().iter().map(Into::into).collect(),
            env: env.iter().map(|(name, value)| (name.into(), value.into())).collect(),
            expect,
            failures: &[],
        };
        let kind = match (written.tcp, written.command, written.server, written.client, written.fca) {
            (Some(address), None, None, None, None) => {
                if address.rsplit_once(':').is_none_or(|(host, port)| host.is_empty() || port.parse::<u16>().is_err()) {
                    return refuse("needs `tcp` as HOST:PORT");
                }
                Kind::Tcp(address)
            }
            (None, Some(line), None, None, None) => Kind::Command(program(line, expect)),
            (None, None, Some(server), Some(client), None) => {
                Kind::Pair(Pair { server: program(server, server_expect), client: program(client, expect) })
            }
            (None, None, None, None, Some(settings)) => Kind::Fca(settings),
            _ => return refuse("needs exactly one of `tcp`, `command`, `server` with `client`, or `fca`"),
        };
        Ok(Self { name, timeout, local: written.local, hooks, kind })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_that_could_not_fail_or_could_not_run_is_refused() {
        for (keys, why) in [
            ("", "exactly one of"),
            ("tcp = 'a:1'\ncommand = ['b']", "exactly one of"),
            ("server = ['b']", "exactly one of"),
            ("tcp = 'a'", "HOST:PORT"),
            ("tcp = 'a:1'\nexpect = 'x'", "no `command`"),
            ("command = ['b']\nexpect = ''", "empty text"),
            ("command = []", "needs a program"),
            ("command = 'ls -l'", "no shell"),
            ("command = ['b']\ntimeout = 0", "timeout above 0"),
        ] {
            let error = toml::from_str::<Probe>(&format!("name = 'p'\n{keys}")).unwrap_err().to_string();
            assert!(error.contains(why), "{keys}: {error}");
        }
    }
}

//! The built-in check of Mellanox's Fabric Collective Accelerator, in three steps.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::Deserialize;

use super::Failure;
use super::checks::{self, Pair, Program};
use sys::tools::Tools;

/// The flags of `probe fca`, and the `fca` table of a `[[probe]]`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(next_help_heading = "For the fca probe", about = None, long_about = None)]
pub struct Settings {
    /// Where FCA is installed [default: /opt/mellanox/fca]
    #[arg(long = "fca-dir", value_name = "DIR")]
    dir: Option<PathBuf>,
    /// FCA's test program [default: bin/reduce_test in that directory]
    #[arg(long, value_name = "PATH")]
    reduce_test: Option<PathBuf>,
    /// This node's address on the fabric [default: that of ib0]
    #[arg(long, value_name = "ADDR")]
    ip: Option<IpAddr>,
    /// The port of FCA's command line on 127.0.0.1 [default: 2345]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
}

impl Settings {
    pub fn override_with(&mut self, flags: &Self) {
        self.dir = flags.dir.clone().or(self.dir.take());
        self.reduce_test = flags.reduce_test.clone().or(self.reduce_test.take());
        self.ip = flags.ip.or(self.ip);
        self.port = flags.port.or(self.port);
    }
}

const KNOWN_FAILURES: &[(&str, &str)] = &[
    ("Failed to find FMM", "the FCA manager (FMM) cannot be reached"),
    ("Service record 'fca' not found", "no FCA manager is registered with the subnet manager"),
    ("Resending exhausted", "the FCA manager does not answer"),
    ("COMM_NEW failed", "the FCA manager did not create a communicator"),
];

pub(super) async fn check(settings: &Settings, tools: &Tools, deadline: Duration) -> Result<String, Failure> {
    let start = Instant::now();
    let left = || deadline.saturating_sub(start.elapsed());
    let step = |step| move |error: anyhow::Error| Failure { step: Some(step), error };
    let dir = settings.dir.clone().unwrap_or("/opt/mellanox/fca".into());
    let mut libraries = dir.join("lib").into_os_string();
    if let Some(others) = std::env::var_os("LD_LIBRARY_PATH").filter(|others| !others.is_empty()) {
        libraries.extend([":".as_ref(), others.as_os_str()]);
    }
    let program = |path: PathBuf, arguments: &str, expect: &str| Program {
        words: [path.into_os_string()].into_iter().chain(arguments.split_whitespace().map(OsString::from)).collect(),
        env: vec![("LD_LIBRARY_PATH".into(), libraries.clone())],
        expect: Some(expect.into()),
        failures: KNOWN_FAILURES,
    };

    let console = format!("127.0.0.1:{}", settings.port.unwrap_or(2345));
    checks::tcp(&console, left().min(Duration::from_secs(2))).await.map_err(step("connect"))?;

    program(dir.join("bin/fca_find_fmm"), "", "FMM replied from")
        .prints(tools, left())
        .await
        .map_err(step("find-fmm"))?;

    let ip = match settings.ip {
        Some(ip) => ip,
        None => address_of_ib0(tools, left()).await.map_err(step("reduce-test"))?,
    };
    let test = settings.reduce_test.clone().unwrap_or(dir.join("bin/reduce_test"));
    let pair = Pair {
        server: program(test.clone(), "-s --rank 0 --comm-size 2", "Got communicator"),
        client: program(test, &format!("-c {ip} --rank 1 --comm-size 2"), "Got communicator"),
    };
    checks::pair(&pair, tools, left()).await.map_err(step("reduce-test"))?;
    Ok("the service answers, its manager replies, and two ranks got a communicator".into())
}

async fn address_of_ib0(tools: &Tools, deadline: Duration) -> anyhow::Result<IpAddr> {
    let listed = tools.ask("ip", &["-brief", "-4", "address", "show", "dev", "ib0"], deadline).await;
    let address = listed
        .and_then(|line| line.split([' ', '/']).find_map(|word| word.parse().ok()).context("it has no IPv4 address"));
    address.context("cannot tell the address of ib0, so give one with --ip")
}

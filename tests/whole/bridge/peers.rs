//! The wrappers that log peers change nothing that a program gets from libibverbs.

use std::path::Path;
use std::process::Command;

use crate::support::{qpwatch, scratch};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/bridge/provider.c");

fn compile(dir: &Path, flags: &str) {
    let status = Command::new("cc").current_dir(dir).arg(SOURCE).args(flags.split(' ')).status().unwrap();
    assert!(status.success(), "{flags}");
}

/// Makes `./NAME.so`, with a libibverbs of its own that is renamed as in a wheel.
fn build_provider(dir: &Path, name: &str, version: u32, flags: &str) {
    std::fs::write(dir.join("versions"), format!("IBVERBS_PRIVATE_{version} {{ global: ibv_*; }};")).unwrap();
    compile(dir, &format!("-DLIBRARY -shared -fPIC -Wl,--version-script=versions -o libibverbs-{name}.so"));
    compile(dir, &format!("{flags} -shared -fPIC -L. -l:libibverbs-{name}.so -Wl,-rpath,$ORIGIN -o {name}.so"));
}

#[test]
fn only_a_known_libibverbs_is_wrapped_and_only_on_request_and_every_call_arrives_as_it_was() {
    let dir = scratch();
    build_provider(dir.path(), "known", 34, "-DPROVIDER -DIS_KNOWN");
    build_provider(dir.path(), "second", 59, "-DPROVIDER -DIS_KNOWN");
    build_provider(dir.path(), "future", 999, "-DPROVIDER");
    compile(dir.path(), "-pthread -ldl -o program");

    let wrapped = |peers: &str, providers: &[&str]| {
        let mut command = qpwatch();
        command.current_dir(&dir).env("XDG_CACHE_HOME", dir.path()).env("QPWATCH_PEERS", peers);
        let output = command.args(["run", "./program"]).args(providers).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert_eq!(printed, "1 1 -1 4 5 6 7\nresult 0\n".repeat(providers.len()));
        output.status.code().unwrap()
    };
    assert_eq!(wrapped("", &["./known.so"]), 0);
    assert_eq!(wrapped("1", &["./future.so"]), 0);
    assert_eq!(wrapped("1", &["./known.so", "./known.so"]), 2);
    assert_eq!(wrapped("1", &["./future.so", "./known.so", "./second.so"]), 1);
}

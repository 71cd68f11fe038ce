//! Compiles the preloaded bridge, which the binary carries.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=bridge");
    let library = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("libqpwatch_bridge.so");
    let mut build = cc::Build::new();
    // A new compiler's new warning should fail the tests, not someone's installation.
    let strict = std::env::var_os("PROFILE").is_some_and(|profile| profile == "debug");
    build.std("gnu11").opt_level(2).debug(false).pic(true).warnings(true).extra_warnings(true);
    let mut compiler = build.warnings_into_errors(strict).get_compiler().to_command();
    compiler.args(["-shared", "-fvisibility=hidden", "-fno-lto", "-s", "-o"]).arg(&library);
    compiler.args(["bridge/start.c", "bridge/serve.c", "bridge/tree.c"]);
    // Before glibc 2.34 the functions are in these two, so they are named even where they are empty.
    compiler.args(["-Wl,-z,now,-z,nodelete,--no-as-needed", "-l:libdl.so.2", "-l:libpthread.so.0"]);
    let status = compiler.status().unwrap_or_else(|error| panic!("cannot run the C compiler: {compiler:?}: {error}"));
    assert!(status.success(), "the bridge did not compile: {compiler:?}");
}

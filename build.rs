//! Compiles the preloaded bridge, which the binary carries.

use std::path::PathBuf;

const SOURCES: [&str; 11] =
    ["environment", "guard", "hooks", "imports", "libraries", "pause", "peers", "serve", "sockets", "start", "tree"];

fn main() {
    println!("cargo::rerun-if-changed=bridge");
    let library = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("libqpwatch_bridge.so");
    let mut build = cc::Build::new();
    // A new compiler's new warning must not fail a user's build. A test compiles with -Werror instead.
    build.std("gnu11").opt_level(2).debug(false).pic(true).warnings(true).extra_warnings(true);
    let compiler = build.get_compiler();
    let link_with = |libraries: [&str; 2]| {
        let mut command = compiler.to_command();
        command.args(["-shared", "-fvisibility=hidden", "-fno-lto", "-U_FORTIFY_SOURCE", "-s", "-o"]).arg(&library);
        command.args(SOURCES.map(|name| format!("bridge/{name}.c"))).arg("-Wl,-z,now,-z,nodelete,--no-as-needed");
        command.args(libraries).status().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")).success()
    };
    // A container's glibc from before 2.34 has its functions in these two, and a newer one links
    // them only by their full names. Zig, which builds the packages, knows only the short ones.
    let built = link_with(["-l:libdl.so.2", "-l:libpthread.so.0"]) || link_with(["-ldl", "-lpthread"]);
    assert!(built, "the bridge did not compile");
}

//! Compiles the preloaded bridge, which the binary carries.

fn main() {
    println!("cargo::rerun-if-changed=bridge");
}

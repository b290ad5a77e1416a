//! Tells the `host` package's build script where this crate's source is.

fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets the manifest's folder");
    println!("cargo::metadata=source={folder}");
    println!("cargo::rerun-if-changed=build.rs");
}

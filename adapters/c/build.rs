//! Names the shared library. The number changes only if a program built earlier would break.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libtidegate.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}

//! Runs the `tidegate` command as its users do.

mod host;
mod observe;
mod perf;
mod support;
mod tls;
mod transfer;

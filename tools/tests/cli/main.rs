//! Runs the `tidegate` command as its users do.

mod observe;
mod perf;
mod support;
mod transfer;

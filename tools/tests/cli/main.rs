//! Runs the `tidegate` command as its users do.

mod delivery;
mod exposure;
mod formats;
mod host;
mod observe;
mod perf;
mod shared;
mod stored;
mod support;
mod tls;
mod transfer;

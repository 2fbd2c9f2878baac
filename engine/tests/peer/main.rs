//! A real node against a peer that shakes hands properly and then breaks the protocol. Each test
//! also runs a healthy channel through the same gate or partition, which must not notice.

#[path = "../common/mod.rs"]
mod common;
mod consumer;
mod eager;
mod link;
mod producer;

use tidegate::{Error, ErrorKind};

#[track_caller]
fn assert_protocol_error(error: &Error, cause: &str) {
    let named = error.to_string().contains(cause);
    assert!(error.kind() == ErrorKind::Protocol && error.channel() == Some(0) && named, "{cause}: {error:?}");
}

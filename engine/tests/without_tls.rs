//! A secret in a build that cannot encrypt. Run it with `--no-default-features`.
#![cfg(not(feature = "tls"))]

use tidegate::{Error, ErrorKind, Node, NodeBuilder};
use tidegate_testkit::{Process, can_run, deadline, role};

fn with_secret() -> NodeBuilder {
    Node::builder().secret("s")
}

#[track_caller]
fn assert_asks_for_a_choice(error: &Error, kind: ErrorKind) {
    let message = error.to_string();
    assert!(
        error.kind() == kind && message.contains("`tls`") && message.contains("encrypt(false)"),
        "{error:?}"
    );
}

#[test]
fn a_secret_works_on_loopback() {
    let listener = with_secret().listen("tcp://127.0.0.1:0").start().unwrap();
    assert!(!with_secret().start().unwrap().inspect(&listener.addresses()[0]).unwrap().encrypted);
}

#[test]
fn encryption_cannot_be_asked_for() {
    let error = with_secret().encrypt(true).start().unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("`tls`"), "{error:?}");
}

#[test]
fn beyond_loopback_a_secret_needs_encryption_turned_off_by_name() {
    const SET_UP: &str = r#"ip link set lo up && ip address add 10.0.0.1/32 dev lo && exec "$@""#;
    const OWN_NETWORK: &[&str] = &["unshare", "-Urn", "sh", "-c", SET_UP, "sh"];
    let _deadline = deadline();
    if role().is_none() {
        if can_run(OWN_NETWORK) {
            Process::under(OWN_NETWORK, "inside").succeed();
        }
        return;
    }
    for unnamed in [with_secret(), with_secret().insecure(true)] {
        assert_asks_for_a_choice(&unnamed.listen("10.0.0.1:0").start().unwrap_err(), ErrorKind::Listen);
    }
    let listener = with_secret().encrypt(false).listen("10.0.0.1:0").start().unwrap();
    let inspect = |dialer: NodeBuilder| dialer.start().unwrap().inspect(&listener.addresses()[0]);
    assert_asks_for_a_choice(&inspect(with_secret()).unwrap_err(), ErrorKind::Denied);
    inspect(with_secret().encrypt(false)).unwrap();
}

//! When the state machine dials again.

use std::collections::HashSet;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use tidegate_transport::proto::control::{Action, Control, Input};
use tidegate_transport::{ChannelSpec, Config, Error, ErrorExt, ErrorKind, NodeState, RetryPolicy};

const BACKOFF: Duration = Duration::from_millis(100);

/// How long a node waits after its first attempt has failed.
fn first_wait(incarnation: u128) -> Duration {
    let node = NodeState::new(Config::default(), incarnation, |_| Vec::new()).unwrap();
    let (mut control, now) = (Control::new(node.clone()), Instant::now());
    let policy = RetryPolicy {
        timeout: BACKOFF * 100,
        initial_backoff: BACKOFF,
        max_backoff: BACKOFF,
        check: None,
        reconnect: false,
        when_behind: Default::default(),
    };
    let (sender, commands) = mpsc::channel();
    let post = Box::new(move |channel, command| _ = sender.send(Input::Command(channel, command)));
    let channels = vec![ChannelSpec::new(Some("tcp://127.0.0.1:7400".parse().unwrap()), "p", 0)];
    let _gate = node.open_gate(channels, policy, post, |it| control.handle(now, Input::Request(it))).unwrap();
    commands.try_iter().for_each(|command| control.handle(now, command));
    let Some(Action::Dial(dial, _)) = control.next_action() else { panic!("it does not dial") };
    control.handle(now, Input::Dialed(dial, Err(Error::new(ErrorKind::Unreachable, "refused"))));
    control.deadline().unwrap() - now
}

#[test]
fn consumers_that_failed_together_do_not_retry_together() {
    let waits = Vec::from_iter((0..100).map(first_wait));
    assert!(waits.iter().all(|wait| (BACKOFF..=BACKOFF * 3 / 2).contains(wait)), "{waits:?}");
    assert!(waits.iter().map(Duration::as_millis).collect::<HashSet<_>>().len() > 30, "{waits:?}");
}

//! The handshake's messages, and the control messages that follow it.

use std::time::Duration;

use tidegate_transport::proto::Connection;
use tidegate_transport::proto::handshake::{Hello, Purpose, Role, Status, Transcript, Welcome, check_magic};
use tidegate_transport::proto::message::Message;
use tidegate_transport::{Error, ErrorKind, limits};

use super::Choices;

pub fn run(input: &[u8]) -> usize {
    let mut choices = Choices::new(input);
    let secret = choices.bytes(80);
    let ours = Hello {
        purpose: Purpose::Channels,
        connections: 0,
        has_secret: !secret.is_empty(),
        liveness_timeout: Duration::from_secs(10),
        incarnation: 1,
        nonce: [2; 32],
        token: 0,
    };
    let mut theirs = ours.encode();
    choices.damage(&mut theirs, 2);
    let (at, patch) = (choices.below(theirs.len()), choices.bytes(88));
    theirs[at..].iter_mut().zip(patch).for_each(|(byte, new)| *byte = *new);

    let early = check_magic(&theirs[..choices.below(theirs.len() + 1)], "peer").inspect_err(check_refusal);
    let hello = Hello::decode(&theirs, "peer").inspect_err(check_refusal);
    if let Ok(hello) = &hello {
        assert!(early.is_ok(), "a good hello was refused by its first bytes");
        assert_eq!(Hello::decode(&hello.encode(), "peer").unwrap(), *hello);
        let agreed = hello.check_secret(ours.has_secret, "peer").inspect_err(check_refusal);
        assert_eq!(agreed.is_ok(), hello.has_secret == ours.has_secret);
        let connection = Connection::new("peer".into(), ours.liveness_timeout, hello.liveness_timeout);
        assert!(connection.tick_interval() >= Duration::from_millis(5), "a peer can make this node spin");
    }

    let transcript = Transcript { dialer: ours.encode(), listener: theirs };
    let proof = transcript.prove(Role::Listener, secret);
    let mut welcome = Welcome { status: Status::Accepted, pid: 1, token: 3, proof }.encode();
    choices.damage(&mut welcome, 2);
    if let Ok(welcome) = Welcome::decode(&welcome, "peer").inspect_err(check_refusal) {
        let accepted = welcome.status.check("peer").inspect_err(check_refusal);
        assert_eq!(accepted.is_ok(), welcome.status == Status::Accepted);
        assert_eq!(transcript.verify(Role::Listener, secret, &welcome.proof), welcome.proof == proof);
    }
    assert!(!transcript.verify(Role::Dialer, secret, &proof), "a proof can be reflected");

    let bytes = [&[choices.below(32) as u8], choices.0.take_rest()].concat();
    if let Ok(message) = Message::decode(&bytes) {
        assert!(!matches!(&message, Message::Open { partition, .. } if partition.len() > limits::NAME_BYTES));
        assert_eq!(Message::decode(&message.encode()), Ok(message));
    }
    hello.is_ok().into()
}

fn check_refusal(error: &Error) {
    assert!(matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Denied | ErrorKind::Limit), "{error:?}");
    assert!(!error.to_string().contains(char::is_control), "{error:?}");
}

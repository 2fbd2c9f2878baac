//! The real handshake between two nodes, in pieces of any size.

use fastrand::Rng;
use tidegate_transport::proto::handshake::{Handshake, Hello, Purpose, Role, Status, choice};
use tidegate_transport::{NodeState, Result, Transport};

/// Passes one message. Either side may fail on it.
fn pass(from: &mut Handshake, to: &mut Handshake, rng: &mut Rng) -> Result<()> {
    loop {
        let piece = Vec::from_iter(from.output.drain(..rng.usize(1..=to.wanted_bytes())));
        if to.receive(&piece)? {
            assert!(from.output.is_empty(), "a side sent more than one message");
            return Ok(());
        }
    }
}

/// Returns the hello that each side has heard, or the dialer's error. If it `is_relayed`, the two sides are in
/// different TLS sessions.
pub fn shake_hands(
    [dialer, listener]: [&NodeState; 2],
    transport: Transport,
    is_relayed: bool,
    rng: &mut Rng,
) -> Result<[Hello; 2]> {
    let has_tls = is_relayed || (transport == Transport::Tcp && rng.bool());
    let mut start = |node, role, session| {
        let binding = has_tls.then_some([session; 32]);
        Handshake::new(node, (role, Purpose::Channels, 0), binding, [rng.u8(..); 32], "peer".into())
    };
    let (mut dialer, mut listener) =
        (start(dialer, Role::Dialer, 0), start(listener, Role::Listener, is_relayed.into()));
    pass(&mut dialer, &mut listener, rng).unwrap();
    pass(&mut listener, &mut dialer, rng).unwrap();
    pass(&mut dialer, &mut listener, rng).unwrap();
    assert_eq!(listener.welcome(7, 9, |_| Status::Accepted).is_err(), is_relayed);
    pass(&mut listener, &mut dialer, rng)?;
    assert_eq!(dialer.offer, (7, 0), "only a dialer that asks gets an upgrade token");
    if transport == Transport::Tcp {
        dialer.choose(choice::KEEP);
        pass(&mut dialer, &mut listener, rng).unwrap();
        listener.choose(listener.choice);
        pass(&mut listener, &mut dialer, rng).unwrap();
        assert_eq!(dialer.choice, choice::KEEP);
    }
    Ok([dialer, listener].map(|side| side.hello().clone()))
}

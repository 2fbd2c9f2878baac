//! Clients and servers that are not the nodes they should be, and text that comes from a peer.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::scope;
use std::time::{Duration, Instant};

use tidegate::{Error, ErrorKind, Node};
use tidegate_testkit::until;
use tidegate_transport::proto::handshake::{HELLO_BYTES, Role};

use crate::common::handshake::{establish, hello, socket_of};
use crate::common::{Pair, Via, first_error, gate, pattern};
use crate::support::log::Log;
use crate::support::net::read_until_closed;
use crate::support::process::isolated;
use crate::support::stream::Stream;
use crate::support::{APART, assert_error, assert_time_if_full, deadline, each, exchange};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(500);

fn hello_of_version_9() -> Vec<u8> {
    let mut bytes = hello();
    bytes[8..12].copy_from_slice(&[9, 0, 9, 0]);
    bytes.into()
}

#[test]
fn a_wrong_or_missing_secret_is_refused_for_channels_and_for_inspection() {
    each(APART, |via| {
        // Under TLS a missing secret shows sooner, as a peer without TLS.
        let with = |secret| via.builder().secret(secret).encrypt(false);
        let pair = Pair::with(via, |node| node.secret("right").encrypt(false));
        let open = via.listening().start().unwrap();
        for (stranger, address, cause) in [
            (with("wrong"), &pair.address, "the shared secret is wrong"),
            (via.builder(), &pair.address, "needs a shared secret"),
            (with("right"), &open.addresses()[0], "has no shared secret"),
        ] {
            let stranger = stranger.start().unwrap();
            assert_error(&first_error(&mut gate(&stranger, address, "p", 1)), ErrorKind::Denied, &[cause]);
            assert_error(&stranger.inspect(address).unwrap_err(), ErrorKind::Denied, &[cause]);
        }
        exchange(&pair.producer, &pair.consumer, &pair.address);
    });
}

#[test]
fn a_listener_turns_strangers_away_with_the_cause_and_its_channels_run_on() {
    isolated(&[], Via::TCP, |via| {
        let log = Log::capture();
        let pair = Pair::with(via, |node| node.handshake_timeout(HANDSHAKE_TIMEOUT));
        let (mut partition, mut gate) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
        let (mut sent, mut got) = (Stream::new(0, 4000), Stream::new(0, 4000));
        for (bytes, cause) in [
            (
                b"GET / HTTP/1.1\r\n\r\n".to_vec(),
                r#"not a Tidegate node: it began with "GET / HTTP/1.1\r\n""#,
            ),
            (b"\x1b[2J\nforged".to_vec(), r#"it began with "\x1b[2J\nforged""#),
            (pattern(1, 1 << 20), "not a Tidegate node"),
            (hello_of_version_9(), "protocol version 9, and this node version 2"),
            (Vec::new(), "no handshake within 500ms"),
            (hello().into(), "no handshake within 500ms"),
        ] {
            sent.write(&mut partition, 0, 100).unwrap();
            got.read_to(&mut gate, sent.count).unwrap();
            let (logged, start) = (log.lines_with(cause).len(), Instant::now());
            let mut stranger = TcpStream::connect(socket_of(&pair.address)).unwrap();
            // The node may hang up before it has taken it all.
            let _ = stranger.write_all(&bytes);
            assert!(read_until_closed(&mut stranger).len() <= HELLO_BYTES);
            assert_time_if_full(cause, start.elapsed(), HANDSHAKE_TIMEOUT * 2);
            until(|| log.lines_with(cause).len() > logged);
        }
        let finish = partition.finish();
        assert_eq!(got.read(&mut gate).unwrap(), sent.count);
        finish.wait().unwrap();
        assert!(!log.lines_with("").concat().contains(char::is_control));
    });
}

#[cfg(feature = "tls")]
#[test]
fn a_listener_with_tls_tells_its_version_to_a_node_of_another_that_has_none() {
    isolated(&[], [Via::Poll], |via| {
        let (log, node) = (Log::capture(), via.listening().secret("s").start().unwrap());
        let mut stranger = TcpStream::connect(socket_of(&node.addresses()[0])).unwrap();
        stranger.write_all(&hello_of_version_9()).unwrap();
        assert_eq!(read_until_closed(&mut stranger), [&hello()[..12], &[0; HELLO_BYTES - 12]].concat());
        drop(stranger);
        until(|| !log.lines_with("protocol version 9, and this node version").is_empty());
    });
}

/// What a gate makes of a server that answers every hello with `answer`.
fn dial_a_stranger(answer: &[u8], node: &Node, request_timeout: Duration) -> Error {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let gate = node.gate().channel(server.local_addr().unwrap(), "p", 0).request_timeout(request_timeout);
    let mut gate = gate.open().unwrap();
    scope(|scope| {
        scope.spawn(|| {
            let (mut client, _) = server.accept().unwrap();
            let _ = client.read_exact(&mut [0; HELLO_BYTES]).and_then(|()| client.write_all(answer));
            read_until_closed(&mut client);
        });
        first_error(&mut gate)
    })
}

#[test]
fn a_dialer_names_what_is_wrong_with_a_server() {
    let _deadline = deadline();
    let (node, minute) = (Node::builder().start().unwrap(), Duration::from_secs(60));
    let error = dial_a_stranger(b"HTTP/1.1 400 Bad Request\r\n", &node, minute);
    assert_error(&error, ErrorKind::Protocol, &["not a Tidegate node", "HTTP/1.1 400"]);
    let error = dial_a_stranger(&hello_of_version_9(), &node, minute);
    assert_error(&error, ErrorKind::Denied, &["version 9, and this node version 2", "upgrade"]);

    let node = Node::builder().handshake_timeout(Duration::from_millis(50)).start().unwrap();
    let error = dial_a_stranger(b"", &node, Duration::from_secs(2));
    assert_error(&error, ErrorKind::Unreachable, &["no handshake within 50ms"]);
}

#[test]
fn a_dialer_backs_off_from_a_server_that_shakes_hands_and_hangs_up() {
    each(Via::TCP, |via| {
        let (server, node) = (TcpListener::bind("127.0.0.1:0").unwrap(), via.builder().start().unwrap());
        let gate = node.gate().channel(server.local_addr().unwrap(), "p", 0);
        let _gate = gate.backoff(Duration::from_millis(50), Duration::from_secs(60)).open().unwrap();
        let start = Instant::now();
        for client in server.incoming().take(5) {
            establish(&mut client.unwrap(), Role::Listener);
        }
        assert!(start.elapsed() >= Duration::from_millis(50 + 100 + 200 + 400));
    });
}

#[test]
fn names_and_reasons_are_escaped_wherever_they_are_printed() {
    const HOSTILE: &str = "a\nb\x1b[2J\u{202e}";
    isolated(&[], Via::ALL, |via| {
        let (log, pair) = (Log::capture(), Pair::new(via));
        drop(pair.producer.partition(HOSTILE).open().unwrap().fail(HOSTILE));
        let mut gate = pair.gate(HOSTILE, 1);
        let error = first_error(&mut gate);
        assert_eq!(error.reason(), Some(HOSTILE));
        assert_eq!(error.to_string().matches(r"a\nb\u{1b}[2J\u{202e}").count(), 2, "{error}");
        let printed = format!("{error} {error:?} {gate:?} {:?}", pair.consumer.metrics());
        drop(pair);
        let printed = printed + &log.lines_with("").concat();
        assert!(!printed.contains(['\n', '\x1b', '\u{202e}']), "{printed}");
    });
}

//! Each stated limit admits what is within it, and refuses the rest by name.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tidegate::{Address, ErrorKind, Event, Gate, Item, Node};
use tidegate_testkit::{Usage, report, until};
use tidegate_transport::limits;
use tidegate_transport::proto::frame::{Header, Kind};
use tidegate_transport::proto::handshake::{Role, Status};

use crate::common::handshake::{establish, shake_hands, socket_of};
use crate::common::{Pair, Via, first_error, gate};
use crate::support::net::read_until_closed;
use crate::support::process::{isolated, limit_descriptors};
use crate::support::{assert_error, deadline, each, exchange};

#[test]
fn names_payloads_and_reasons_pass_at_their_limits_and_not_beyond() {
    each(Via::ALL, |via| {
        let (pair, name) = (Pair::new(via), "n".repeat(1024));
        let longer = format!("{name}n");
        let error = pair.producer.partition(&longer).open().unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["1024", "1025"]);
        let error = pair.consumer.gate().channel(&pair.address, longer, 0).open().unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["1024", "1025"]);

        let (mut partition, mut gate) = (pair.producer.partition(&name).open().unwrap(), pair.gate(&name, 1));
        let event = |len| Event::User(vec![7; len].into());
        assert_error(&partition.emit(&event(16_385)).unwrap_err(), ErrorKind::RecordTooLarge, &["16384"]);
        partition.emit(&event(16_384)).unwrap();
        assert!(matches!(gate.next(), Ok(Some(Item::Event { event: got, .. })) if got == event(16_384)));
        let _finish = partition.fail("€".repeat(2000));
        let error = first_error(&mut gate);
        assert_eq!(error.reason(), Some(&*"€".repeat(1365)));
    });
}

#[test]
fn too_many_subpartitions_or_channels_are_refused_before_anything_is_charged() {
    let node = Node::builder().start().unwrap();
    let error = node.partition("p").subpartitions(10_001).open().unwrap_err();
    assert_error(&error, ErrorKind::InvalidArgument, &["subpartitions", "10000"]);
    let gate = (0..=limits::GATE_CHANNELS).fold(node.gate(), |gate, _| gate.unknown_channel("p", 0));
    assert_error(
        &gate.open().unwrap_err(),
        ErrorKind::InvalidArgument,
        &[&limits::GATE_CHANNELS.to_string()],
    );
    assert_eq!(node.metrics().used_bytes, 0);
}

/// Asks for a partition that never comes, `count` times.
fn park(node: &Node, address: &Address, count: usize) -> Gate {
    let gate = node.gate().request_timeout(Duration::MAX);
    (0..count).fold(gate, |gate, _| gate.channel(address, "never", 0)).open().unwrap()
}

/// Has `count` requests parked on one connection, and returns what the next is told.
fn one_request_more(pair: &Pair, count: usize) -> tidegate::Error {
    // On a connection that is up, requests go out in order.
    exchange(&pair.producer, &pair.consumer, &pair.address);
    let mut parked = park(&pair.consumer, &pair.address, count);
    let error = first_error(&mut park(&pair.consumer, &pair.address, 1));
    assert!(parked.try_next().is_pending());
    error
}

#[test]
fn a_connection_refuses_channels_past_its_limit() {
    each([Via::Shm], |via| {
        let error = one_request_more(&Pair::new(via), limits::CONNECTION_CHANNELS);
        assert_error(&error, ErrorKind::Limit, &["at most 65535 channels"]);
    });
}

#[test]
#[ignore = "it has no quick form; `.ci/soak` runs it"]
fn a_node_refuses_to_park_requests_past_its_limit() {
    each([Via::Shm], |via| {
        let pair = Pair::new(via);
        let share = limits::PARKED_REQUESTS / 8;
        let _others = [(); 7].map(|()| {
            let node = via.builder().start().unwrap();
            let gate = park(&node, &pair.address, share);
            exchange(&pair.producer, &node, &pair.address);
            (gate, node)
        });
        assert_error(&one_request_more(&pair, share), ErrorKind::Limit, &["at most 262144 requests"]);
    });
}

#[test]
fn silent_clients_give_way_to_real_ones_but_the_oldest_keep_their_places() {
    isolated(&[], [Via::Poll], |via| {
        limit_descriptors(1024);
        let pair = Pair::with(via, |node| node.handshake_timeout(Duration::from_secs(3600)));
        let before = Usage::own().descriptors();
        let connect = |_| TcpStream::connect(socket_of(&pair.address)).unwrap();
        let mut silent = Vec::from_iter((0..limits::HANDSHAKES + 100).map(connect));
        let evicted = limits::HANDSHAKES / 2..limits::HANDSHAKES / 2 + 100;
        silent.drain(evicted).for_each(|mut client| assert!(read_until_closed(&mut client).is_empty()));
        assert_eq!(Usage::own().descriptors(), before + 2 * limits::HANDSHAKES);
        assert_eq!(shake_hands(&mut silent[0], Role::Dialer), Status::Accepted);
        exchange(&pair.producer, &pair.consumer, &pair.address);
    });
}

#[test]
fn a_node_refuses_peers_past_its_limit_until_one_leaves() {
    isolated(&[], [Via::Shm], |via| {
        let needed = 2 * limits::CONNECTIONS as u64 + 100;
        if limit_descriptors(needed) < needed {
            return report(format_args!("SKIPPED, as `ulimit -Hn` is under {needed}"));
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let producer = via.builder().listen(format!("shm://{}", path.display())).start().unwrap();
        let join = || {
            let mut peer = UnixStream::connect(&path).unwrap();
            (shake_hands(&mut peer, Role::Dialer) == Status::Accepted).then_some(peer)
        };
        let mut peers = Vec::from_iter((0..limits::CONNECTIONS).map(|_| join().unwrap()));
        let error = first_error(&mut gate(&via.builder().start().unwrap(), &producer.addresses()[0], "p", 1));
        assert_error(&error, ErrorKind::Limit, &["4096 peers"]);
        peers.pop();
        until(|| join().is_some());
    });
}

#[test]
fn a_frame_over_the_limit_is_refused_on_its_header_alone() {
    let _deadline = deadline();
    for via in Via::TCP {
        let pair = Pair::new(via);
        let mut peer = TcpStream::connect(socket_of(&pair.address)).unwrap();
        establish(&mut peer, Role::Dialer);
        let kind =
            Kind::Data { alignment: 4, sequence: 0, records: 1, remaining: 0, backlog: 0, packed: false };
        let header = Header { kind, channel: 1, pad: 0, len: limits::FRAME_BYTES as u32 + 4 };
        peer.write_all(&header.encode()).unwrap();
        let goodbye = read_until_closed(&mut peer);
        assert!(String::from_utf8_lossy(&goodbye).contains("a frame is over its size limit"));
        exchange(&pair.producer, &pair.consumer, &pair.address);
    }
}

#[test]
fn where_hellos_are_seen_to_come_late_a_crowd_is_not_taken_for_silent() {
    isolated(&[], [Via::Poll], |via| {
        limit_descriptors(1024);
        let node = via.listening().handshake_timeout(Duration::from_secs(3600)).start().unwrap();
        let connect = |_| TcpStream::connect(socket_of(&node.addresses()[0])).unwrap();
        let mut first = connect(0);
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(shake_hands(&mut first, Role::Dialer), Status::Accepted);
        let crowd = Vec::from_iter((0..limits::HANDSHAKES + 20).map(connect));
        std::thread::sleep(Duration::from_millis(200));
        crowd
            .into_iter()
            .for_each(|mut client| assert_eq!(shake_hands(&mut client, Role::Dialer), Status::Accepted));
    });
}

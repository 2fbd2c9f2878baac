//! Every form of address, the upgrade to shared memory, and one connection between two nodes.

use std::net::TcpListener;
use std::sync::Barrier;
use std::thread::scope;

use tidegate::{Address, ErrorKind, Node, Transport};
use tidegate_testkit::{report, unique_shm, until};

use crate::common::{Got, Via, drain, gate};
use crate::support::{assert_error, deadline, each, exchange, scaled};

#[test]
fn each_form_of_address_gets_its_transport() {
    let _deadline = deadline();
    let folder = tempfile::tempdir().unwrap();
    let (name, path) = (unique_shm(), format!("shm://{}/socket", folder.path().display()));
    let mut cases = vec![
        (&*name, &*name, Transport::Shm),
        (&path, &path, Transport::Shm),
        ("127.0.0.1:0", "127.0.0.1:PORT", Transport::Shm),
        ("localhost:0", "localhost:PORT", Transport::Shm),
        ("127.0.0.1:0", "tcp://127.0.0.1:PORT", Transport::Tcp),
        ("tcp://localhost:0", "tcp://localhost:PORT", Transport::Tcp),
        // A listener that offers no upgrade.
        ("tcp://127.0.0.1:0", "127.0.0.1:PORT", Transport::Tcp),
    ];
    match TcpListener::bind("[::1]:0") {
        Ok(_) => cases.extend([
            ("[::1]:0", "[::1]:PORT", Transport::Shm),
            ("[::1]:0", "tcp://[::1]:PORT", Transport::Tcp),
        ]),
        Err(error) => report(format_args!("SKIPPED for IPv6: {error}")),
    }
    for (listen, dial, transport) in cases {
        let producer = Node::builder().listen(listen).secret("s").start().unwrap();
        let consumer = Node::builder().secret("s").start().unwrap();
        let bound = producer.addresses()[0].to_string();
        let address = dial.replace("PORT", bound.rsplit_once(':').unwrap().1).parse().unwrap();
        assert_eq!(exchange(&producer, &consumer, &address), transport, "{listen} from {dial}");
        until(|| producer.metrics().connections == usize::from(transport == Transport::Tcp));
    }
}

#[test]
fn an_address_that_is_taken_is_refused_and_left_alone() {
    let _deadline = deadline();
    let folder = tempfile::tempdir().unwrap();
    for address in [unique_shm(), format!("shm://{}/socket", folder.path().display()), "127.0.0.1:0".into()] {
        let first = Node::builder().listen(address).start().unwrap();
        let error = Node::builder().listen(&first.addresses()[0]).start().unwrap_err();
        assert_error(&error, ErrorKind::Listen, &["already in use"]);
        exchange(&first, &Node::builder().start().unwrap(), &first.addresses()[0]);
    }
    let file = folder.path().join("file");
    std::fs::write(&file, "not a socket").unwrap();
    let error = Node::builder().listen(format!("shm://{}", file.display())).start().unwrap_err();
    assert_error(&error, ErrorKind::Listen, &[]);
    assert_eq!(std::fs::read(file).unwrap(), b"not a socket");
}

#[test]
fn an_unknown_congestion_control_is_refused_at_the_start_with_or_without_a_listener() {
    for node in [Via::Poll.builder(), Via::Poll.listening()] {
        let error = node.congestion_control("nonsense").start().unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, &["congestion control", "nonsense"]);
    }
    Node::builder().congestion_control("reno").start().unwrap();
}

#[test]
fn two_nodes_that_dial_each_other_at_once_share_one_connection() {
    each(Via::TCP, |via| {
        for _ in 0..scaled(20, 300) {
            let nodes = [(); 2].map(|()| via.listening().memory_budget_bytes(2 << 20).start().unwrap());
            let together = Barrier::new(2);
            let finishes = nodes.each_ref().map(|node| node.partition("p").open().unwrap().finish());
            let read = |node: &Node, address: &Address| {
                together.wait();
                drain(&mut gate(node, address, "p", 1))
            };
            scope(|scope| {
                let other = scope.spawn(|| read(&nodes[0], &nodes[1].addresses()[0]));
                assert_eq!(read(&nodes[1], &nodes[0].addresses()[0]), [[Got::END]]);
                assert_eq!(other.join().unwrap(), [[Got::END]]);
            });
            finishes.into_iter().for_each(|finish| finish.wait().unwrap());
            assert_eq!(nodes.each_ref().map(|node| node.metrics().connections), [1, 1]);
        }
    });
}

//! Host names and zones. Each test has a network and an `/etc` of its own.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use tidegate::{Address, ErrorKind, Node, Transport};
use tidegate_testkit::{can_run, role};

use crate::common::{Via, first_error};
use crate::support::log::Log;
use crate::support::process::{isolated, run};
use crate::support::{assert_error, exchange};

const ON_ITS_OWN: &[&str] = &["unshare", "-Urnm"];

/// Runs `test` on a host with loopback, and with `near`: an interface whose packets nobody answers.
fn on_own_host(test: impl FnOnce()) {
    let trial =
        "ip link add type veth && ip address add 2001:db8::1/64 dev veth0 && mount -t tmpfs none /etc";
    if role().is_none() && !can_run(&[ON_ITS_OWN, &["sh", "-c", trial]].concat()) {
        return;
    }
    isolated(ON_ITS_OWN, [Via::Uring], |_| {
        run("ip link add near type veth peer name far");
        ["lo", "near", "far"].iter().for_each(|link| run(&format!("ip link set {link} up")));
        run("ip address add 10.0.0.1/24 dev near");
        run("ip address add 2001:db8::1/64 dev near nodad");
        run("ip address add fe80::1/64 dev near nodad");
        run("ip neighbour add 2001:db8::2 lladdr 02:00:00:00:00:02 dev near");
        run("mount -t tmpfs none /etc");
        std::fs::write("/etc/nsswitch.conf", "hosts: files dns\n").unwrap();
        std::fs::write("/etc/host.conf", "multi on\n").unwrap();
        std::fs::write("/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:30\n").unwrap();
        test();
    });
}

/// Makes the name `producer` stand for `ips`, and returns them in the resolver's order.
fn name_stands_for(ips: &[&str]) -> Vec<String> {
    let lines = ips.iter().map(|ip| format!("{ip} producer\n"));
    std::fs::write("/etc/hosts", lines.collect::<String>()).unwrap();
    "producer:7400".to_socket_addrs().unwrap().map(|found| found.ip().to_string()).collect()
}

fn by_name() -> Address {
    "tcp://producer:7400".parse().unwrap()
}

fn listening(address: &str) -> Node {
    Node::builder().listen(address).insecure(true).start().unwrap()
}

fn with_handshake_timeout(timeout: Duration) -> Node {
    Node::builder().handshake_timeout(timeout).start().unwrap()
}

#[test]
fn an_address_that_drops_packets_does_not_hold_up_the_names_next_one() {
    on_own_host(|| {
        assert_eq!(name_stands_for(&["2001:db8::2", "10.0.0.1"]), ["2001:db8::2", "10.0.0.1"]);
        let (producer, consumer) =
            (listening("10.0.0.1:7400"), with_handshake_timeout(Duration::from_secs(3600)));
        exchange(&producer, &consumer, &by_name());
        consumer.inspect(by_name()).unwrap();
    });
}

#[test]
fn the_last_of_many_addresses_gets_a_deadline_of_its_own() {
    on_own_host(|| {
        let ips = ["127.0.0.2", "127.0.0.3", "127.0.0.4", "127.0.0.5", "127.0.0.6", "127.0.0.9"];
        assert_eq!(name_stands_for(&ips)[5], "127.0.0.9");
        let _silent = Vec::from_iter(ips[..5].iter().map(|&ip| TcpListener::bind((ip, 7400)).unwrap()));
        // The sixth attempt starts after 1.25 s.
        exchange(&listening("127.0.0.9:7400"), &with_handshake_timeout(Duration::from_secs(1)), &by_name());
    });
}

/// Answers each query for an IPv4 address with 127.0.0.1, and any other with nothing, after `delay`.
fn serve_names(server: UdpSocket, delay: Duration) {
    let mut query = [0; 512];
    while let Ok((len, client)) = server.recv_from(&mut query) {
        let (mut answer, server) = (query[..len].to_vec(), server.try_clone().unwrap());
        // The flags of a recursive answer.
        answer[2..4].copy_from_slice(&[0x81, 0x80]);
        if answer.ends_with(&[0, 1, 0, 1]) {
            // One record: the query's name, type and class, no time to live, and four bytes.
            answer[7] = 1;
            answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1]);
        }
        std::thread::spawn(move || {
            std::thread::sleep(delay);
            server.send_to(&answer, client).unwrap();
        });
    }
}

#[test]
fn only_the_request_timeout_bounds_a_slow_resolver() {
    on_own_host(|| {
        let server = UdpSocket::bind("127.0.0.1:53").unwrap();
        let consumer = with_handshake_timeout(Duration::from_secs(1));
        let gate = consumer.gate().channel(by_name(), "p", 0).request_timeout(Duration::from_millis(100));
        assert_error(&first_error(&mut gate.open().unwrap()), ErrorKind::Unreachable, &["producer:7400"]);

        std::thread::spawn(|| serve_names(server, Duration::from_millis(1500)));
        exchange(&listening("127.0.0.1:7400"), &consumer, &by_name());
    });
}

#[test]
fn a_new_gate_follows_a_name_that_has_moved_while_the_old_node_idles() {
    on_own_host(|| {
        let nodes = ["127.0.0.2", "127.0.0.3"].map(|ip| (ip, listening(&format!("{ip}:7400"))));
        for address in ["producer:7400".parse().unwrap(), by_name()] {
            let consumer = Node::builder().start().unwrap();
            for (ip, producer) in nodes.iter().cycle().take(4) {
                name_stands_for(&[ip]);
                exchange(producer, &consumer, &address);
            }
            assert!(consumer.metrics().connections <= 2, "a connection was not reused");
        }
    });
}

#[test]
fn a_link_local_address_takes_a_zone() {
    on_own_host(|| {
        let (producer, consumer) = (listening("[fe80::1%near]:7400"), Node::builder().start().unwrap());
        let socket: SocketAddr = producer.addresses()[0].to_string().parse().unwrap();
        assert!(matches!(socket, SocketAddr::V6(socket) if socket.scope_id() != 0), "{socket}");
        for address in ["tcp://[fe80::1%near]:7400".parse().unwrap(), producer.addresses()[0].tcp_only()] {
            assert_eq!(exchange(&producer, &consumer, &address), Transport::Tcp);
        }
        consumer.inspect(socket).unwrap();
    });
}

#[test]
fn listening_on_a_host_name_that_stands_for_loopback_is_logged() {
    on_own_host(|| {
        let log = Log::capture();
        std::fs::write("/etc/hosts", "127.0.0.1 localhost\n127.0.1.1 producer\n10.0.0.1 public\n").unwrap();
        let _nodes = ["localhost:0", "127.0.1.1:0", "public:0", "producer:0"].map(listening);
        let warnings = log.lines_with("no other host can reach");
        assert!(warnings.len() == 1 && warnings[0].contains("producer stands for 127.0.1.1"), "{warnings:?}");
    });
}

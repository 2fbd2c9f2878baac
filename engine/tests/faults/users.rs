//! Telling users apart, also where namespaces disguise them.
//! Only root can start processes of other users.

use nix::libc;
use tidegate::{ErrorKind, Node, NodeBuilder, Transport};
use tidegate_testkit::{
    Process, become_user, can_run, has_root, listen, report, role, role_as, say, unique_shm,
};

use crate::common::{Via, gate};
use crate::support::process::isolated;
use crate::support::seccomp::forbid_flags;
use crate::support::stream::Stream;
use crate::support::{assert_error, deadline, each, exchange};

const NOBODY: u32 = 65_534;
const ALICE: u32 = 12_345;
const BOB: u32 = 23_456;
/// Root appears as `NOBODY` in there, and so does every other user, as none of them is mapped.
const AS_NOBODY: &[&str] = &["unshare", "--user", "--map-user=65534"];
const DENIED: &str = "Err(Denied) Err(Denied)";

/// Offers an empty partition, and says how reading and inspecting each address that it is told ends.
fn serve_and_visit(node: NodeBuilder) {
    let node = node.listen(unique_shm()).listen("127.0.0.1:0").start().unwrap();
    let _finish = node.partition("p").subpartitions(2).open().unwrap().finish();
    node.addresses().iter().for_each(say);
    for (subpartition, address) in std::iter::from_fn(listen).enumerate() {
        let mut gate = node.gate().channel(&address, "p", subpartition).open().unwrap();
        let read = Stream::new(0, 100).read(&mut gate).map(|_| gate.metrics().channels[0].transport.unwrap());
        let inspected = node.inspect(&address).map(drop);
        say(format_args!("{:?} {:?}", read.map_err(|e| e.kind()), inspected.map_err(|e| e.kind())));
    }
}

#[test]
fn a_loopback_port_without_credentials_admits_another_user_only_if_both_ends_say_so() {
    let with = |setting: &str, other_user| match setting {
        "allow" => Node::builder().allow_user(other_user),
        "insecure" => Node::builder().insecure(true),
        "secret" => Node::builder().secret("s"),
        _ => Node::builder().allow_user(BOB),
    };
    if let Some(role) = role() {
        become_user(ALICE);
        return serve_and_visit(with(&role[0], 0));
    }
    if !(has_root() && can_run(&["env"])) {
        return;
    }
    let cases = [
        ("neither", "neither", None),
        ("neither", "insecure", None),
        ("insecure", "neither", None),
        ("neither", "allow", None),
        ("allow", "neither", None),
        ("allow", "allow", Some(Transport::Shm)),
        ("allow", "insecure", Some(Transport::Tcp)),
        ("insecure", "insecure", Some(Transport::Tcp)),
        ("secret", "secret", Some(Transport::Tcp)),
    ];
    each(cases, |(listener, dialer, transport)| {
        let (mut peer, node) = (Process::spawn(listener), with(dialer, ALICE).start().unwrap());
        let [_, port] = [peer.hear(), peer.hear()];
        let forms =
            [(port.clone(), transport), (format!("tcp://{port}"), transport.and(Some(Transport::Tcp)))];
        for (subpartition, (address, transport)) in forms.into_iter().enumerate() {
            let mut gate = node.gate().channel(&address, "p", subpartition).open().unwrap();
            for outcome in [Stream::new(0, 100).read(&mut gate).map(drop), node.inspect(&address).map(drop)] {
                match transport {
                    Some(_) => outcome.unwrap(),
                    None => assert_error(
                        &outcome.unwrap_err(),
                        ErrorKind::Denied,
                        &["another user", "allow_user"],
                    ),
                }
            }
            assert_eq!(gate.metrics().channels[0].transport, transport);
        }
    });
}

#[test]
fn users_are_told_apart_on_loopback_where_netlink_is_forbidden() {
    if let Some(role) = role() {
        forbid_flags(libc::SYS_socket, 0, -1, libc::AF_NETLINK, libc::EAFNOSUPPORT);
        become_user(role[0].parse().unwrap());
        return serve_and_visit(Node::builder());
    }
    if !(has_root() && can_run(&["env"])) {
        return;
    }
    each([(ALICE, "Ok(Tcp) Ok(())"), (BOB, DENIED)], |(user, expected)| {
        let [mut listener, mut dialer] = [ALICE, user].map(|user| Process::spawn(user.to_string()));
        let [_, port, ..] = [listener.hear(), listener.hear(), dialer.hear(), dialer.hear()];
        dialer.tell(format_args!("tcp://{port}"));
        assert_eq!(dialer.hear(), expected);
    });
}

#[test]
fn an_unmapped_user_is_not_taken_for_the_nodes_own() {
    if let Some(role) = role() {
        let mut node = Node::builder();
        if role.contains(&"secret".into()) {
            node = node.secret("s");
        }
        if role[0] == "outside" {
            become_user(ALICE);
            node = node.allow_user(0);
        } else if role.contains(&"allowed".into()) {
            node = node.allow_user(NOBODY);
        }
        return serve_and_visit(node);
    }
    if !(has_root() && can_run(AS_NOBODY)) {
        return;
    }
    each(["", "secret", "allowed", "allowed secret"], |settings| {
        let mut inside = Process::under(AS_NOBODY, format!("inside {settings}"));
        let mut outside = Process::spawn(format!("outside {settings}"));
        let addresses = [&mut outside, &mut inside].map(|process| [process.hear(), process.hear()]);
        let expected = match settings {
            "allowed secret" => ["Ok(Shm) Ok(())", "Ok(Shm) Ok(())"],
            "secret" => [DENIED, "Ok(Tcp) Ok(())"],
            _ => [DENIED, DENIED],
        };
        for (dialer, addresses) in [&mut inside, &mut outside].into_iter().zip(addresses) {
            addresses.iter().for_each(|address| dialer.tell(address));
            assert_eq!([dialer.hear(), dialer.hear()], expected, "to {addresses:?}");
        }
    });
}

#[test]
fn processes_that_truly_run_as_the_overflow_user_share_memory() {
    if role_as("peer").is_some() {
        return serve_and_visit(Node::builder());
    }
    if role().is_none() && !(has_root() && can_run(AS_NOBODY)) {
        return;
    }
    isolated(AS_NOBODY, [Via::Shm], |via| {
        let (mut peer, node) = (Process::spawn("peer"), via.builder().start().unwrap());
        let outcome = node.inspect(peer.hear());
        assert_eq!(node.inspect(peer.hear()).unwrap().pid, peer.pid(), "on its loopback port");
        let (socket, _other) = std::os::unix::net::UnixStream::pair().unwrap();
        if nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerPidfd).is_err() {
            assert_error(&outcome.unwrap_err(), ErrorKind::Denied, &["unmapped", "allow_user(65534)"]);
            return report("SKIPPED in part, as this kernel cannot prove who a peer is");
        }
        assert_eq!(outcome.unwrap().pid, peer.pid());
        let producer = via.listening().start().unwrap();
        assert_eq!(exchange(&producer, &node, &producer.addresses()[0]), Transport::Shm);
    });
}

#[test]
fn an_allowed_user_can_open_a_socket_file_whatever_the_umask() {
    if let Some(role) = role() {
        let _deadline = deadline();
        become_user(ALICE);
        let node = Node::builder().allow_user(0).start().unwrap();
        let read = Stream::new(0, 100).read(&mut gate(&node, &role[0].parse().unwrap(), "p", 1));
        return say(format_args!("{:?}", read.map_err(|error| error.kind())));
    }
    if !(has_root() && can_run(&["env"])) {
        return;
    }
    each([(ALICE, "Ok(0)"), (BOB, "Err(Denied)")], |(allowed, expected)| {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o755)).unwrap();
        let address = format!("shm://{}/socket", folder.path().display());
        let node = Node::builder().listen(&address).allow_user(allowed).start().unwrap();
        let _finish = node.partition("p").open().unwrap().finish();
        assert_eq!(Process::spawn(&address).hear(), expected);
    });
}

#[test]
fn the_first_process_of_another_pid_namespace_is_discovered_by_its_user_alone() {
    const OWN_PIDS: &[&str] = &["unshare", "--pid", "--kill-child"];
    if let Some(role) = role_as("node") {
        become_user(role[0].parse().unwrap());
        let node = Node::builder().listen(unique_shm()).start().unwrap();
        let _partition = node.partition("p").subpartitions(2).open().unwrap();
        say(&node.addresses()[0]);
        return drop(listen());
    }
    if let Some(role) = role_as("observer") {
        become_user(ALICE);
        let consumers = [(); 2].map(|()| Node::builder().observable(false).start().unwrap());
        let _gates =
            [0, 1].map(|index| consumers[index].gate().channel(&role[0], "p", index).open().unwrap());
        let found = Node::discover().unwrap();
        assert_eq!(found.len(), 1, "{found:?}");
        let names = loop {
            let metrics = consumers[0].inspect(&found[0]).unwrap();
            assert_eq!((metrics.pid, &metrics.addresses), (1, &role));
            let peers =
                metrics.partitions[0].subpartitions.iter().map(|subpartition| subpartition.peer.clone());
            if let Some(names) = peers.collect::<Option<Vec<_>>>() {
                break names;
            }
        };
        assert!(names[0] != names[1] && names.iter().all(|name| name.ends_with("another PID namespace")));
        return;
    }
    if role().is_none() && !(has_root() && can_run(&[&["unshare", "--net"], OWN_PIDS].concat())) {
        return;
    }
    isolated(&["unshare", "--net"], [Via::Shm], |_| {
        let mut nodes = [ALICE, BOB].map(|user| Process::under(OWN_PIDS, format!("node {user}")));
        let [own, _] = nodes.each_mut().map(Process::hear);
        Process::spawn(format!("observer {own}")).succeed();
    });
}

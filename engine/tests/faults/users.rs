//! Telling users apart, where namespaces disguise them. Only root can start processes of other users.

use tidegate::{ErrorKind, Node, NodeBuilder, Transport};

use crate::common::{Via, gate, unique_shm};
use crate::support::process::{Process, become_user, can_run_as_root, isolated, listen, role, role_as, say};
use crate::support::stream::Stream;
use crate::support::{assert_error, deadline, each, exchange, report};

const NOBODY: u32 = 65_534;
const ALICE: u32 = 12_345;
const BOB: u32 = 23_456;
/// Root appears as `NOBODY` in there, and so does every other user, as none of them is mapped.
const AS_NOBODY: &[&str] = &["unshare", "--user", "--map-user=65534"];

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
    if !can_run_as_root(AS_NOBODY) {
        return;
    }
    each(["", "secret", "allowed", "allowed secret"], |settings| {
        let mut inside = Process::under(AS_NOBODY, format!("inside {settings}"));
        let mut outside = Process::spawn(format!("outside {settings}"));
        let addresses = [&mut outside, &mut inside].map(|process| [process.hear(), process.hear()]);
        let expected = match settings {
            "allowed secret" => ["Ok(Shm) Ok(())", "Ok(Shm) Ok(())"],
            _ => ["Err(Denied) Err(Denied)", "Ok(Tcp) Ok(())"],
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
    if role().is_none() && !can_run_as_root(AS_NOBODY) {
        return;
    }
    isolated(AS_NOBODY, [Via::Shm], |via| {
        let (mut peer, node) = (Process::spawn("peer"), via.builder().start().unwrap());
        let outcome = node.inspect(peer.hear());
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
    if !can_run_as_root(&["env"]) {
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
    if role().is_none() && !can_run_as_root(&[&["unshare", "--net"], OWN_PIDS].concat()) {
        return;
    }
    isolated(&["unshare", "--net"], [Via::Shm], |_| {
        let mut nodes = [ALICE, BOB].map(|user| Process::under(OWN_PIDS, format!("node {user}")));
        let [own, _] = nodes.each_mut().map(Process::hear);
        Process::spawn(format!("observer {own}")).succeed();
    });
}

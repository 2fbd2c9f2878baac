//! A socket path has one owner, which alone removes it.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::sync::Barrier;

use nix::sys::stat::{Mode, umask};
use tempfile::TempDir;
use tidegate::{Address, ErrorKind, Node};
use tidegate_testkit::{Process, listen, role, say};

use crate::common::Via;
use crate::support::process::isolated;
use crate::support::{assert_error, deadline, exchange, scaled};

/// A path in a folder of its own.
struct SocketPath {
    folder: TempDir,
    path: std::path::PathBuf,
    address: Address,
}

impl SocketPath {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        Self { address: format!("shm://{}", path.display()).parse().unwrap(), folder, path }
    }

    fn listen(&self) -> tidegate::Result<Node> {
        Node::builder().listen(&self.address).start()
    }

    fn files(&self) -> usize {
        std::fs::read_dir(&self.folder).unwrap().count()
    }
}

#[test]
fn of_eight_nodes_that_restart_at_once_over_a_stale_file_exactly_one_listens() {
    // In a process of its own, so that no other test's child holds a copy of the stale socket.
    isolated(&[], [Via::Shm], |via| {
        let (socket, consumer) = (SocketPath::new(), via.builder().start().unwrap());
        for round in 0..scaled(300, 5000) {
            drop(UnixListener::bind(&socket.path).unwrap());
            let together = Barrier::new(8);
            let start = || {
                together.wait();
                socket
                    .listen()
                    .inspect_err(|error| assert_error(error, ErrorKind::Listen, &["already in use"]))
            };
            let nodes: Vec<_> = std::thread::scope(|scope| {
                let threads = [(); 8].map(|()| scope.spawn(start));
                threads.into_iter().filter_map(|thread| thread.join().unwrap().ok()).collect()
            });
            assert_eq!(nodes.len(), 1, "in round {round}");
            consumer.inspect(&socket.address).unwrap();
            drop(nodes);
            assert_eq!(socket.files(), 0);
        }
    });
}

#[test]
fn a_killed_listeners_path_goes_to_one_of_the_processes_that_wait_for_it() {
    let _deadline = deadline();
    if let Some(role) = role() {
        let mut node = None;
        while listen().is_some() {
            node = node.or_else(|| Node::builder().listen(&role[0]).start().ok());
            say(node.is_some());
        }
        return;
    }
    let (socket, observer) = (SocketPath::new(), Node::builder().start().unwrap());
    let mut rivals = Vec::from_iter((0..8).map(|_| Process::spawn(socket.address.to_string())));
    while !rivals.is_empty() {
        rivals.iter_mut().for_each(|rival| rival.tell("listen"));
        let owners = Vec::from_iter((0..rivals.len()).filter(|&index| rivals[index].hear() == "true"));
        assert_eq!(owners.len(), 1);
        assert_eq!(observer.inspect(&socket.address).unwrap().pid, rivals[owners[0]].pid());
        rivals.remove(owners[0]);
    }
}

#[test]
fn a_path_that_was_removed_is_bound_again_and_its_old_owner_leaves_it_alone() {
    let _deadline = deadline();
    let (socket, consumer) = (SocketPath::new(), Node::builder().start().unwrap());
    let old = socket.listen().unwrap();
    exchange(&old, &consumer, &socket.address);
    std::fs::remove_file(&socket.path).unwrap();
    let new = socket.listen().unwrap();
    // The connection to the old node is still up.
    exchange(&new, &consumer, &socket.address);
    drop(old);
    exchange(&new, &Node::builder().start().unwrap(), &socket.address);
    drop(new);
    assert_eq!(socket.files(), 0);
}

#[test]
fn a_socket_file_is_private_unless_other_users_are_allowed() {
    isolated(&[], [Via::Shm], |via| {
        let socket = SocketPath::new();
        for mask in [0o000, 0o022, 0o077] {
            umask(Mode::from_bits(mask).unwrap());
            for (node, mode) in [(via.builder(), 0o600), (via.builder().allow_user(12_345), 0o666)] {
                let _node = node.listen(&socket.address).start().unwrap();
                assert_eq!(socket.path.metadata().unwrap().mode() & 0o777, mode, "with umask {mask:o}");
            }
        }
    });
}

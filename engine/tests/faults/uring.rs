//! Hosts that forbid or ration io_uring, and what a driver must clean up.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread::scope;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};
use tidegate::{Driver, ErrorKind, Item, Node};
use tidegate_testkit::{Process, Usage, become_user, can_run, report, role, role_as, until};

use crate::common::handshake::{hello, socket_of};
use crate::common::{Pair, Via, gate, lacks_uring};
use crate::deaths::{be_a_consumer, outlive_consumers};
use crate::support::log::Log;
use crate::support::net::Port;
use crate::support::process::isolated;
use crate::support::seccomp::forbid;
use crate::support::stream::Stream;
use crate::support::{APART, assert_error, assert_time_if_full, each, exchange, is_full, scaled};

/// The bit of the capability that exempts a process from the locked-memory limit.
const CAP_IPC_LOCK: u64 = 1 << 14;

#[test]
#[cfg_attr(not(target_env = "gnu"), ignore = "only builds for glibc try io_uring")]
fn where_io_uring_is_forbidden_auto_falls_back_and_says_why_once() {
    let Some(role) = role() else {
        let (setup, enter) = (libc::SYS_io_uring_setup, libc::SYS_io_uring_enter);
        let cases = [(libc::EPERM, setup), (libc::ENOSYS, setup), (libc::EPERM, enter)];
        return each(cases, |(errno, syscall)| Process::spawn(format!("{errno} {syscall}")).succeed());
    };
    let (log, errno) = (Log::capture(), role[0].parse().unwrap());
    let cause = std::io::Error::from_raw_os_error(errno).to_string();
    forbid(role[1].parse().unwrap(), errno);
    let error = Node::builder().driver(Driver::Uring).start().unwrap_err();
    assert_error(&error, ErrorKind::Os, &[&cause, "seccomp", "`auto` or `poll`"]);

    let node = Via::Uring.listening().driver(Driver::Auto).io_threads(2).start().unwrap();
    let peers = [(); 3].map(|()| Via::Poll.builder().start().unwrap());
    peers.iter().for_each(|peer| _ = exchange(&node, peer, &node.addresses()[0]));
    let metrics = node.metrics();
    assert_eq!(metrics.driver, Some(Driver::Poll));
    assert_eq!(log.lines_with("polling driver"), [metrics.driver_note.unwrap()]);
    assert_eq!(log.lines_with(&cause).len(), 1);
}

#[test]
#[cfg_attr(not(target_env = "gnu"), ignore = "only builds for glibc try io_uring")]
fn on_a_kernel_that_is_too_old_for_io_uring_auto_polls() {
    const OLD_KERNEL: &[&str] = &["setarch", "--uname-2.6"];
    if role().is_none() && !can_run(OLD_KERNEL) {
        return;
    }
    isolated(OLD_KERNEL, [Via::Uring], |via| {
        let error = Node::builder().driver(Driver::Uring).start().unwrap_err();
        assert_error(&error, ErrorKind::Os, &["needs Linux 5.10, and this is 2.6"]);
        let pair = Pair::with(via, |node| node.driver(Driver::Auto));
        exchange(&pair.producer, &pair.consumer, &pair.address);
        assert_eq!(pair.consumer.metrics().driver, Some(Driver::Poll));
    });
}

#[test]
fn where_membarrier_is_forbidden_a_silent_writer_is_still_flushed() {
    isolated(&[], [Via::Shm], |via| {
        forbid(libc::SYS_membarrier, libc::EPERM);
        let pair = Pair::new(via);
        assert!(!pair.producer.metrics().membarrier);
        let (mut partition, mut gate) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
        let (mut sent, mut got) = (Stream::new(0, 20), Stream::new(0, 20));
        for _ in 0..50 {
            std::thread::sleep(Duration::from_micros(fastrand::u64(..4000)));
            sent.write(&mut partition, 0, 1).unwrap();
            got.read_to(&mut gate, sent.count).unwrap();
        }
    });
}

#[test]
#[cfg_attr(not(target_env = "gnu"), ignore = "only builds for glibc try io_uring")]
fn sixteen_nodes_deliver_under_any_limit_on_locked_memory_and_report_it() {
    let Some(role) = role() else {
        return each([0, 64 << 10, 8 << 20], |limit_bytes| Process::spawn(limit_bytes.to_string()).succeed());
    };
    let limit_bytes = role[0].parse::<u64>().unwrap().min(getrlimit(Resource::RLIMIT_MEMLOCK).unwrap().1);
    setrlimit(Resource::RLIMIT_MEMLOCK, limit_bytes, limit_bytes).unwrap();
    if nix::unistd::geteuid().is_root() {
        // The limit spares root, and is counted per user.
        become_user(60_000 + (limit_bytes >> 16) as u32);
    }
    let log = Log::capture();
    let nodes = [(); 16].map(|()| Via::Uring.listening().driver(Driver::Auto).start().unwrap());
    scope(|scope| {
        for (producer, consumer) in nodes.iter().zip(nodes.iter().cycle().skip(1)) {
            scope.spawn(|| exchange(producer, consumer, &producer.addresses()[0]));
        }
    });
    let metrics = nodes.each_ref().map(Node::metrics);
    let registered_bytes: u64 = metrics.iter().map(|node| node.registered_bytes).sum();
    let polling = metrics.iter().filter(|node| node.driver == Some(Driver::Poll)).count();
    let unregistered = metrics.iter().filter(|node| node.registered_bytes == 0).count() - polling;
    assert!(registered_bytes <= limit_bytes);
    assert_eq!(metrics.iter().filter(|node| node.driver_note.is_some()).count(), polling);
    assert_eq!(log.lines_with("polling driver").len(), polling);
    assert!(log.lines_with("allows 0 registered buffers").len() <= unregistered);
    if is_full() {
        report(format_args!(
            "limit {limit_bytes}: {registered_bytes} bytes registered, {polling} nodes poll"
        ));
    }
}

#[test]
fn more_buffers_are_registered_as_reads_reach_them_if_the_limit_allows() {
    if lacks_uring() {
        return report("SKIPPED, as there is no io_uring");
    }
    let Some(role) = role() else {
        return each(["limited", "exempt"], |role| Process::spawn(role).succeed());
    };
    let most_bytes = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap().1.min(8 << 20);
    setrlimit(Resource::RLIMIT_MEMLOCK, most_bytes, most_bytes).unwrap();
    if role[0] == "limited" && nix::unistd::geteuid().is_root() {
        become_user(60_200);
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let capabilities = status.lines().find_map(|line| line.strip_prefix("CapEff:\t")).unwrap();
    let is_first_namespace = std::fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295");
    let is_exempt = is_first_namespace && u64::from_str_radix(capabilities, 16).unwrap() & CAP_IPC_LOCK != 0;

    // Each of these gates keeps four slabs in use.
    let (log, pair) = (Log::capture(), Pair::new(Via::Uring));
    let mut kept = Vec::new();
    for name in ["a", "b", "c"] {
        let (mut partition, mut gate) = (pair.producer.partition(name).open().unwrap(), pair.gate(name, 1));
        for index in 0..150 {
            partition.write(0, &[index; 30_000]).unwrap();
            partition.flush();
            let Some(Item::Records(records)) = gate.next().unwrap() else { panic!("the stream ended") };
            kept.push((index, records.keep(records.iter().next().unwrap())));
        }
    }
    assert!(kept.iter().all(|(index, record)| record[..] == [*index; 30_000]));
    let metrics = pair.consumer.metrics();
    assert_eq!(metrics.registered_bytes, 1 << 20, "a short stream registers one slab");
    assert!(metrics.driver == Some(Driver::Uring) && metrics.fixed_read_bytes > 0, "{metrics:?}");

    let (mut partition, mut gate) = (pair.producer.partition("d").open().unwrap(), pair.gate("d", 1));
    let mut stream = |records| {
        for _ in 0..records {
            partition.write(0, &[0; 120_000]).unwrap();
            partition.flush();
            gate.next().unwrap();
        }
        pair.consumer.metrics()
    };
    let (before, after) = (stream(4500), stream(100));
    assert_eq!(after.registered_bytes > 6 << 20, is_exempt, "{after:?}");
    assert_eq!(log.lines_with("registered buffers").len(), usize::from(!is_exempt));
    let fixed_bytes = after.fixed_read_bytes - before.fixed_read_bytes;
    assert!(!is_exempt || fixed_bytes > (after.received_bytes - before.received_bytes) / 10 * 9, "{after:?}");
}

#[test]
fn a_node_dropped_with_io_in_flight_leaves_nothing_behind() {
    isolated(&[], Via::TCP, |via| {
        let (port, stream) = (Port::reserve(), Stream::new(0, 60_000));
        let peer = via.listening().liveness_timeout(Duration::from_secs(86_400)).start().unwrap();
        let round = |number: usize| {
            let node = via.builder().listen(port.address(via)).memory_budget_bytes(4 << 20).start().unwrap();
            let name = &number.to_string();
            let noticed = scope(|scope| {
                let mut gates = Vec::new();
                for (producer, consumer) in [(&node, &peer), (&peer, &node)] {
                    let mut partition = producer.partition(name).pool_bytes(256 << 10).open().unwrap();
                    scope.spawn(move || { stream }.flood(&mut partition, 0));
                    let (mut gate, mut got) = (gate(consumer, &producer.addresses()[0], name, 1), stream);
                    got.read_to(&mut gate, 1).unwrap();
                    gates.push((gate, got));
                }
                let read = |(mut gate, mut got): (_, Stream)| {
                    scope.spawn(move || (got.read(&mut gate).unwrap_err(), Instant::now()))
                };
                let mut readers = Vec::from_iter(gates.into_iter().map(read));
                std::thread::sleep(Duration::from_micros(fastrand::u64(..500)));
                let start = Instant::now();
                drop(node);
                drop(TcpListener::bind(port.socket()).unwrap());
                assert_error(&readers.pop().unwrap().join().unwrap().0, ErrorKind::Shutdown, &[]);
                let (error, noticed) = readers.pop().unwrap().join().unwrap();
                assert_error(&error, ErrorKind::PeerLost, &[]);
                noticed - start
            });
            until(|| peer.metrics().connections == 0);
            noticed
        };
        round(0);
        let (threads, descriptors) = (Usage::own().threads(), Usage::own().descriptors());
        let slowest =
            (1..=scaled(30, if via == Via::Uring { 10_000 } else { 1000 })).map(round).max().unwrap();
        assert_time_if_full(format_args!("{via:?}, slowest notice"), slowest, Duration::from_secs(1));
        until(|| Usage::own().threads() <= threads && Usage::own().descriptors() <= descriptors);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_program_with_sigpipe_at_its_default_outlives_peers_that_reset() {
    if let Some(role) = role_as("consumer") {
        return be_a_consumer(&role);
    }
    isolated(&[], APART, |via| {
        // SAFETY: the default action runs no code of this process.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
        outlive_consumers(via, scaled(3, 30));

        // Clients that are gone by the time that their hello is answered.
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let node =
            via.builder().listen("127.0.0.1:0").listen(format!("shm://{}", path.display())).start().unwrap();
        for _ in 0..20 {
            let bytes = [&hello()[..], &[0; 32]].concat();
            TcpStream::connect(socket_of(&node.addresses()[0])).unwrap().write_all(&bytes).unwrap();
            std::os::unix::net::UnixStream::connect(&path).unwrap().write_all(&bytes).unwrap();
        }
        exchange(&node, &via.builder().start().unwrap(), &node.addresses()[0]);
    });
}

#[test]
fn a_control_message_that_cannot_be_written_fails_its_channel_with_the_cause() {
    isolated(&[], [Via::Shm], |via| {
        // The handshake does without this call.
        forbid(libc::SYS_sendmsg, libc::ENOBUFS);
        let pair = Pair::new(via);
        let _partition = pair.producer.partition("p").open().unwrap();
        let error = pair.gate("p", 1).next().unwrap_err();
        assert_error(&error, ErrorKind::Os, &["write to", "No buffer space"]);
    });
}

//! A node leaves its host program's signals, threads and descriptors alone, and survives its log.

use std::collections::HashSet;
use std::io::Write;
use std::net::{TcpListener, TcpStream};

use nix::libc;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use tidegate::{Driver, Node};
use tidegate_testkit::{can_run, role, until};

use crate::common::handshake::socket_of;
use crate::common::{Pair, Via};
use crate::support::log::Log;
use crate::support::net::{Port, read_until_closed};
use crate::support::process::isolated;
use crate::support::seccomp::forbid_flags;
use crate::support::{APART, exchange};

#[test]
fn a_signal_that_the_program_blocks_after_the_node_started_waits_for_the_program() {
    // The harness has threads of its own, which must not take the signal either.
    const BLOCKED: &[&str] = &["env", "--block-signal=TERM"];
    if role().is_none() && !can_run(BLOCKED) {
        return;
    }
    isolated(BLOCKED, Via::TCP, |via| {
        let term = SigSet::from(Signal::SIGTERM);
        term.thread_unblock().unwrap();
        // Every kind of thread: control, I/O, the flush timer, and the one that looks a name up.
        let pair = Pair::new(via);
        let address = pair.address.to_string().replace("127.0.0.1", "localhost").parse().unwrap();
        let (_partition, mut gate) = (
            pair.producer.partition("p").open().unwrap(),
            crate::common::gate(&pair.consumer, &address, "p", 1),
        );
        until(|| gate.try_next().is_pending() && gate.metrics().channels[0].transport.is_some());
        assert!(!SigSet::thread_get_mask().unwrap().contains(Signal::SIGTERM), "the caller's mask changed");

        term.thread_block().unwrap();
        kill(Pid::this(), Signal::SIGTERM).unwrap();
        exchange(&pair.producer, &pair.consumer, &address);
        assert_eq!(term.wait().unwrap(), Signal::SIGTERM);
    });
}

#[test]
fn shutdown_frees_the_port_on_a_thread_that_is_named_like_the_nodes_own() {
    isolated(&[], [Via::Uring], |via| {
        for name in ["tidegate-worker", "tidegate-node", "tidegate-io-0"].into_iter().cycle().take(30) {
            let port = Port::reserve();
            let node = via.builder().listen(port.address(via)).start().unwrap();
            let shut_down = move || {
                node.shutdown();
                TcpListener::bind(port.socket()).unwrap();
            };
            std::thread::Builder::new().name(name.into()).spawn(shut_down).unwrap().join().unwrap();
        }
    });
}

/// The open descriptors that a program started from here would inherit.
fn inheritable_descriptors() -> HashSet<std::path::PathBuf> {
    let is_inheritable = |path: &std::path::PathBuf| {
        let info = std::fs::read_to_string(path).unwrap_or_default();
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"));
        flags.is_some_and(|flags| i32::from_str_radix(flags.trim(), 8).unwrap() & libc::O_CLOEXEC == 0)
    };
    std::fs::read_dir("/proc/self/fdinfo")
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(is_inheritable)
        .collect()
}

#[test]
fn no_descriptor_is_inheritable_even_for_a_moment() {
    isolated(&[], APART, |via| {
        let before = inheritable_descriptors();
        let has_uring = Node::builder().driver(Driver::Uring).start().is_ok();
        for (syscall, argument, flag) in [
            (libc::SYS_eventfd2, 1, libc::EFD_CLOEXEC),
            (libc::SYS_epoll_create1, 0, libc::EPOLL_CLOEXEC),
            (libc::SYS_memfd_create, 1, libc::MFD_CLOEXEC as i32),
            (libc::SYS_socket, 1, libc::SOCK_CLOEXEC),
            (libc::SYS_accept4, 3, libc::SOCK_CLOEXEC),
            (libc::SYS_recvmsg, 2, libc::MSG_CMSG_CLOEXEC),
        ] {
            forbid_flags(syscall, argument, flag, 0, libc::EPERM);
        }
        assert_eq!(Node::builder().driver(Driver::Uring).start().is_ok(), has_uring);
        let pair = Pair::new(via);
        let (mut partition, mut gate) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
        let _readiness = [partition.readiness_fd().unwrap(), gate.readiness_fd().unwrap()];
        exchange(&pair.producer, &pair.consumer, &pair.address);
        assert_eq!(inheritable_descriptors(), before);
    });
}

#[test]
fn a_log_that_panics_at_every_line_harms_nothing() {
    isolated(&[], Via::TCP, |via| {
        let log = Log::capture();
        log.panic_at_every_line();
        let pair = Pair::new(via);
        exchange(&pair.producer, &pair.consumer, &pair.address);
        let mut stranger = TcpStream::connect(socket_of(&pair.address)).unwrap();
        stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        read_until_closed(&mut stranger);
        exchange(&pair.producer, &via.builder().start().unwrap(), &pair.address);
        until(|| {
            ["refused a connection", "is up", "is down"].iter().all(|it| !log.lines_with(it).is_empty())
        });
        exchange(&pair.producer, &pair.consumer, &pair.address);
    });
}

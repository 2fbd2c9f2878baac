//! Other users, other namespaces, full file systems and a cable that is pulled.

use std::thread::scope;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tidegate::{Address, ErrorKind, Node, Transport};
use tidegate_testkit::{Process, become_user, can_run, has_root, listen, role, role_as, say, unique_shm};

use crate::common::{Got, Pair, Via, drain, first_error, gate, pattern};
use crate::support::process::{isolated, run};
use crate::support::seccomp::{forbid, forbid_flags};
use crate::support::stream::Stream;
use crate::support::{assert_error, assert_time_if_full, deadline, each, exchange, via_named};

const NOBODY: u32 = 65_534;

fn stream() -> Stream {
    Stream::new(8, 4000)
}

#[test]
fn a_peer_in_another_pid_namespace_shares_memory_and_its_death_is_noticed() {
    const APART: &[&str] = &["unshare", "-Urp", "--kill-child"];
    if let Some(role) = role() {
        assert_eq!(std::process::id(), 1);
        let node = Node::builder().listen(&role[0]).start().unwrap();
        let mut partition = node.partition("out").open().unwrap();
        stream().write(&mut partition, 0, 100).unwrap();
        let mut gate = gate(&node, &role[1].parse().unwrap(), "in", 1);
        stream().read_to(&mut gate, 100).unwrap();
        say(&node.addresses()[0]);
        return drop(listen());
    }
    if !can_run(APART) {
        return;
    }
    each([false, true], |upgrades| {
        let address = || if upgrades { "127.0.0.1:0".into() } else { unique_shm() };
        let node = Node::builder().listen(address()).start().unwrap();
        let (mut partition, mut sent) = (node.partition("in").open().unwrap(), stream());
        sent.write(&mut partition, 0, 100).unwrap();
        let mut peer = Process::under(APART, format!("{} {}", address(), node.addresses()[0]));
        let (mut gate, mut got) = (gate(&node, &peer.hear().parse().unwrap(), "out", 1), stream());
        got.read_to(&mut gate, 100).unwrap();
        assert_eq!(gate.metrics().channels[0].transport, Some(Transport::Shm));
        assert_eq!(partition.metrics().subpartitions[0].transport, Some(Transport::Shm));
        peer.signal(nix::sys::signal::Signal::SIGKILL);
        assert_error(&got.read(&mut gate).unwrap_err(), ErrorKind::PeerLost, &[]);
        assert_error(&sent.flood(&mut partition, 0), ErrorKind::PeerLost, &[]);
    });
}

#[test]
fn another_user_gets_shared_memory_only_if_both_sides_allow_it() {
    let allowing = |allows: bool, uid| {
        let node = Node::builder().insecure(true);
        if allows { node.allow_user(uid) } else { node }
    };
    if let Some(role) = role() {
        become_user(NOBODY);
        let node = allowing(role[0] == "true", 0).listen(unique_shm()).listen("127.0.0.1:0").start().unwrap();
        let _finish = node.partition("p").subpartitions(2).open().unwrap().finish();
        node.addresses().iter().for_each(say);
        return drop(listen());
    }
    if !has_root() {
        return;
    }
    each([(false, false), (false, true), (true, false), (true, true)], |(theirs, ours)| {
        let (node, mut peer) = (allowing(ours, NOBODY).start().unwrap(), Process::spawn(theirs.to_string()));
        let [name, port] = [0, 1].map(|index| node.gate().channel(peer.hear(), "p", index).open().unwrap());
        for (mut gate, is_name) in [(name, true), (port, false)] {
            match stream().read(&mut gate) {
                Err(error) if is_name && !(theirs && ours) => {
                    assert_error(&error, ErrorKind::Denied, &["another user", "allow_user"]);
                }
                outcome => {
                    assert!(outcome.unwrap() == 0 && (!is_name || theirs && ours));
                    let transport = if theirs && ours { Transport::Shm } else { Transport::Tcp };
                    assert_eq!(gate.metrics().channels[0].transport, Some(transport));
                }
            }
        }
    });
}

#[test]
fn a_full_dev_shm_does_not_matter_and_a_full_spill_disk_fails_one_channel() {
    const OWN_MOUNTS: &[&str] = &["unshare", "-Urm"];
    if role().is_none() && !can_run(&[OWN_MOUNTS, &["sh", "-c", "mount -t tmpfs none /dev/shm"]].concat()) {
        return;
    }
    isolated(OWN_MOUNTS, Via::ALL, |via| {
        run("mount -t tmpfs -o size=1m none /dev/shm");
        std::fs::write("/dev/shm/filler", vec![0; 2 << 20]).unwrap_err();
        let pair = Pair::with(via, |node| node.spill_dir("/dev/shm").spill_threshold_bytes(100_000));
        exchange(&pair.producer, &pair.consumer, &pair.address);
        std::fs::remove_file("/dev/shm/filler").unwrap();

        let mut partition = pair.producer.partition("p").subpartitions(2).pool_bytes(0).open().unwrap();
        let (mut gate, fitting) = (pair.gate("p", 2), pattern(1, 900 << 10));
        scope(|scope| {
            scope.spawn(|| {
                assert_error(&partition.write(0, &vec![0; 16 << 20]).unwrap_err(), ErrorKind::Cancelled, &[]);
                // It fits only if the failed one has left nothing behind.
                partition.write(1, &fitting).unwrap();
                partition.finish().wait().unwrap_err();
            });
            let words = ["channel 0", "/dev/shm", "spill_dir", "No space left"];
            assert_error(&first_error(&mut gate), ErrorKind::Os, &words);
            assert!(drain(&mut gate) == [vec![], vec![Got::record(&fitting), Got::END]]);
        });
        assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0);
    });
}

#[test]
fn a_limit_on_file_size_shrinks_pools_and_is_an_error_where_that_cannot_help() {
    const LIMIT_BYTES: u64 = 500_000;
    isolated(&[], Via::ALL, |via| {
        let (_, hard) = getrlimit(Resource::RLIMIT_FSIZE).unwrap();
        setrlimit(Resource::RLIMIT_FSIZE, LIMIT_BYTES, hard).unwrap();
        let pair = Pair::with(via, |node| node.spill_threshold_bytes(100_000));
        exchange(&pair.producer, &pair.consumer, &pair.address);
        let words = ["500000 bytes", "ulimit -f"];
        let wide = pair.producer.partition("wide").subpartitions(1000).open();
        assert_error(&wide.unwrap_err(), ErrorKind::Limit, &words);

        let (mut partition, mut gate) = (pair.producer.partition("p").open().unwrap(), pair.gate("p", 1));
        scope(|scope| {
            let writing = scope.spawn(|| partition.write(0, &vec![0; 16 << 20]).unwrap_err());
            assert_error(&first_error(&mut gate), ErrorKind::Limit, &words);
            assert_error(&writing.join().unwrap(), ErrorKind::Cancelled, &[]);
        });
    });
}

#[test]
fn a_record_spills_where_an_unlinked_file_still_counts_a_link() {
    isolated(&[], [Via::Shm], |via| {
        let folder = tempfile::tempdir().unwrap();
        let pair = Pair::with(via, |node| node.spill_dir(folder.path()).spill_threshold_bytes(1000));
        let (mut partition, record) =
            (pair.producer.partition("p").pool_bytes(0).open().unwrap(), pattern(1, 1 << 20));
        let mut gate = pair.gate("p", 1);
        scope(|scope| {
            scope.spawn(|| partition.write(0, &record).and_then(|()| partition.finish().wait()));
            let reader = scope.spawn(|| {
                // As on a folder that gVisor shares with its host: no `O_TMPFILE`, and the count stays at 1.
                forbid_flags(libc::SYS_openat, 2, libc::O_TMPFILE, libc::O_TMPFILE, libc::EOPNOTSUPP);
                forbid(libc::SYS_unlinkat, 0);
                #[cfg(target_arch = "x86_64")]
                {
                    // musl opens files with the older call.
                    forbid_flags(libc::SYS_open, 1, libc::O_TMPFILE, libc::O_TMPFILE, libc::EOPNOTSUPP);
                    forbid(libc::SYS_unlink, 0);
                }
                drain(&mut gate)
            });
            assert!(reader.join().unwrap() == [[Got::record(&record), Got::END]]);
        });
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1, "the file was unlinked after all");
    });
}

const OWN_NETWORK: &[&str] = &["unshare", "-Urn"];

#[test]
fn a_port_beyond_loopback_needs_a_secret_or_an_opt_out() {
    if role().is_none() && !can_run(OWN_NETWORK) {
        return;
    }
    isolated(OWN_NETWORK, [Via::Poll], |via| {
        let open = || via.builder().listen("0.0.0.0:0");
        assert_error(&open().start().unwrap_err(), ErrorKind::Listen, &["secret", "insecure"]);
        open().secret("s").start().unwrap();
        open().insecure(true).start().unwrap();
    });
}

#[test]
fn both_ends_report_a_link_that_goes_down_mid_stream() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let builder = |via: Via| via.builder().secret("veth").liveness_timeout(TIMEOUT);
    if let Some(role) = role_as("producer") {
        let _deadline = deadline();
        say("in its namespace");
        listen();
        run("ip address add 10.0.0.2/24 dev far");
        run("ip link set far up");
        let node = builder(via_named(&role[0])).listen("10.0.0.2:0").start().unwrap();
        let mut partition = node.partition("p").open().unwrap();
        say(&node.addresses()[0]);
        let error = stream().flood(&mut partition, 0);
        return assert_error(&error, ErrorKind::PeerLost, &["10.0.0.1", "liveness timeout"]);
    }
    if role().is_none() && !can_run(&[OWN_NETWORK, &["sh", "-c", "ip link add type veth"]].concat()) {
        return;
    }
    isolated(OWN_NETWORK, Via::TCP, |via| {
        let mut producer = Process::under(&["unshare", "-n"], format!("producer {via:?}"));
        producer.hear();
        run(&format!("ip link add near type veth peer name far netns {}", producer.pid()));
        run("ip address add 10.0.0.1/24 dev near");
        run("ip link set near up");
        producer.tell("linked");
        let (node, address) = (builder(via).start().unwrap(), producer.hear().parse::<Address>().unwrap());
        let (mut gate, mut got) = (gate(&node, &address, "p", 1), stream());
        got.read_to(&mut gate, 1000).unwrap();
        // The upgrade was offered, but its socket is in the other namespace.
        assert_eq!(gate.metrics().channels[0].transport, Some(Transport::Tcp));
        scope(|scope| {
            let reader = scope.spawn(|| got.read(&mut gate).unwrap_err());
            run("ip link set near down");
            let start = Instant::now();
            assert_error(&reader.join().unwrap(), ErrorKind::PeerLost, &["10.0.0.2", "liveness timeout"]);
            producer.succeed();
            assert_time_if_full(format_args!("{via:?}, both ends"), start.elapsed(), TIMEOUT);
        });
    });
}

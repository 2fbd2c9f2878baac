//! A producer and a consumer in two processes, written against the released API alone.
//!
//! `.ci/release-wire` builds this folder against the release and against this tree, and names the
//! other build in `TIDEGATE_PRODUCER`. Without that variable, one build plays both roles.

mod consumer;
mod futures;
mod producer;
mod stream;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tidegate::{Node, NodeBuilder, Transport};

const LISTEN_VARIABLE: &str = "TIDEGATE_TEST_LISTEN";
const SECRET_VARIABLE: &str = "TIDEGATE_TEST_SECRET";
const ADDRESS_MARK: &str = "listening at ";

#[test]
fn host_and_port_upgrades_to_shared_memory() {
    exchange("127.0.0.1:0", Transport::Shm);
}

#[test]
fn tcp() {
    exchange("tcp://127.0.0.1:0", Transport::Tcp);
}

#[test]
fn shared_memory_by_name() {
    exchange(&format!("shm://release-test-{}", fastrand::u64(..)), Transport::Shm);
}

#[test]
fn shared_memory_by_path() {
    let folder = tempfile::tempdir().unwrap();
    exchange(&format!("shm://{}/node", folder.path().display()), Transport::Shm);
}

/// `.ci/release-wire` names this tree's command in `TIDEGATE_COMMAND`, which stores and serves it.
#[test]
#[ignore = "it needs the command"]
fn stored_partition() {
    let (_deadline, folder) = (deadline(), tempfile::tempdir().unwrap());
    let command = || Command::new(std::env::var_os("TIDEGATE_COMMAND").unwrap());
    let node = node(None).start().unwrap();
    let lines = String::from_iter((0..300_000).map(|number| format!("{number}\n")));
    let mut store = command()
        .args(["send", "--subpartitions", "2", "--store"])
        .arg(folder.path())
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    store.stdin.take().unwrap().write_all(lines.as_bytes()).unwrap();
    assert!(store.wait().unwrap().success());

    let mut serve = command();
    let mut server = serve
        .args(["serve", "--listen", "127.0.0.1:0"])
        .arg(folder.path())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let announced = BufReader::new(server.stderr.take().unwrap()).lines().next();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        let address = announced.unwrap().unwrap().replace("listening on ", "");
        for address in [address.clone(), format!("tcp://{address}"), address] {
            consumer::dealt_numbers(&node, &address, 300_000);
        }
    }));
    server.kill().unwrap();
    server.wait().unwrap();
    outcome.unwrap();
}

fn exchange(listen: &str, transport: Transport) {
    let _deadline = deadline();
    let program = std::env::var_os("TIDEGATE_PRODUCER").map_or(std::env::current_exe().unwrap(), Into::into);
    for secret in [None, Some("the same on both nodes")] {
        let mut producer = Command::new(&program)
            .args(["--ignored", "--exact", "--nocapture", "producer_process"])
            .env(LISTEN_VARIABLE, listen)
            .envs(secret.map(|secret| (SECRET_VARIABLE, secret)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(producer.stdout.take().unwrap()).lines().map(Result::unwrap);
        let address = lines.find_map(|line| Some(line.split_once(ADDRESS_MARK)?.1.to_owned()));
        let address = address.expect("the producer did not start");

        if secret.is_some() {
            consumer::is_denied(&node(Some("another")).start().unwrap(), &address);
        }
        let node = node(secret).start().unwrap();
        consumer::run(&node, &address, transport, producer.id());
        // The node stays up meanwhile, as the producer still waits for its acknowledgements.
        lines.for_each(drop);
        let input = producer.stdin.take();
        assert!(producer.wait().unwrap().success(), "the producer failed");
        drop(input);
    }
}

#[test]
#[ignore = "the other tests start it"]
fn producer_process() {
    let Ok(listen) = std::env::var(LISTEN_VARIABLE) else { return };
    // Standard input closes when the consumer's test fails or its process ends.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(1);
    });
    let node = node(std::env::var(SECRET_VARIABLE).ok().as_deref()).listen(listen).start().unwrap();
    producer::run(&node, || println!("{ADDRESS_MARK}{}", node.addresses()[0]));
}

fn node(secret: Option<&str>) -> NodeBuilder {
    secret.into_iter().fold(Node::builder(), NodeBuilder::secret)
}

/// Aborts the process unless the result is dropped in time.
fn deadline() -> mpsc::Sender<()> {
    let (guard, dropped) = mpsc::channel();
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    std::thread::spawn(move || {
        if dropped.recv_timeout(Duration::from_secs(120)) == Err(RecvTimeoutError::Timeout) {
            // Not `eprintln`, which the harness would capture and lose.
            let _ = writeln!(std::io::stderr(), "{test} missed its deadline");
            std::process::abort();
        }
    });
    guard
}

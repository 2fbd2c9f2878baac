//! `send --store`, `recv --store` and `serve`.

use std::io::Write;
use std::path::Path;

use nix::sys::signal::Signal;
use tempfile::tempdir;
use tidegate::{Barrier, Event, Message, Node, Record};
use tidegate_testkit::{Process, eventually, unique_shm};

use crate::support::{run, start};

fn serve(folder: &Path) -> (Process, String) {
    let server = start(&format!("serve {} --listen :0", folder.display()));
    let address = server.address();
    (server, address)
}

#[test]
fn a_stored_stream_is_read_again_and_from_any_record_after_its_sender_has_gone() {
    let folder = tempdir().unwrap();
    let send = format!("send --store {} --format csv --header --compress lz4", folder.path().display());
    start(&send).fed("old\n").end().ok();
    start(&send).end().fails(1, "--replace");
    start(&format!("{send} --replace")).fed("id\r\n\"1\n\"\r\n2\r\n").end().ok();

    let (server, address) = serve(folder.path());
    for address in [address.clone(), format!("tcp://{address}")] {
        assert_eq!(run(&format!("recv {address}")).text(), "id\r\n\"1\n\"\r\n2\r\n");
        assert_eq!(run(&format!("recv {address} --skip 2")).text(), "2\r\n");
        assert_eq!(run(&format!("recv {address} --skip 3")).text(), "");
        run(&format!("recv {address} --skip 4")).fails(1, "3 records");
    }
    run(&format!("recv {address} --partition other")).fails(1, "only [\"lines\"]");
    assert!(run(&format!("stat {address}")).text().contains("stored \"lines\": complete"));
    assert!(
        run(&format!("stat {address} --prometheus"))
            .text()
            .contains("tidegate_stored_files{partition=\"lines\"} 1")
    );
    server.signal(Signal::SIGTERM);
    server.end().ok();
}

#[test]
fn a_sender_that_stores_and_listens_serves_while_it_writes_and_afterwards() {
    let (folder, address) = (tempdir().unwrap(), unique_shm());
    let mut sender = start(&format!("send --store {} --listen {address}", folder.path().display()));
    let (receiver, mut input) = (start(&format!("recv {address}")), sender.input());
    input.write_all(b"a\n").unwrap();
    assert_eq!(receiver.line(), "a\n");
    drop(input);
    receiver.end().ok();
    assert_eq!(run(&format!("recv {address}")).text(), "a\n");
}

#[test]
fn a_quota_is_an_error_and_a_stream_that_keeps_its_end_is_read_from_its_oldest_record() {
    let (folder, lines) =
        (tempdir().unwrap(), String::from_iter((0..2_000_000).map(|number| format!("{number}\n"))));
    let send = format!("send --store {} --replace", folder.path().display());
    start(&format!("{send} --quota 2MiB")).fed(&*lines).end().fails(1, "--quota");
    start(&format!("{send} --keep 2MiB")).fed(&*lines).end().ok();
    let (_server, address) = serve(folder.path());
    run(&format!("recv {address}")).fails(1, "oldest");
    let kept = run(&format!("recv {address} --from oldest")).text();
    assert!(kept.len() > 1 << 20 && lines.ends_with(&format!("\n{kept}")));
}

fn messages(node: &Node, address: &str) -> Vec<Message> {
    let mut gate = node.gate().channel(address, "lines", 0).open().unwrap();
    std::iter::from_fn(|| gate.next_message().unwrap()).collect()
}

#[test]
fn a_recording_replays_records_timestamps_and_events() {
    let (folder, live) = (tempdir().unwrap(), unique_shm());
    let node = Node::builder().listen(&live).start().unwrap();
    let produce = || {
        let mut partition = node.partition("lines").open().unwrap();
        partition.emit(&Event::Watermark(1)).unwrap();
        partition.write(0, Record::new(b"timed").with_timestamp(5)).unwrap();
        partition.emit(&Event::Barrier(Barrier::new(7, 9).with_payload("where"))).unwrap();
        partition.write(0, b"after").unwrap();
        partition.emit(&Event::User("own".into())).unwrap();
        partition.finish()
    };
    let finish = produce();
    let expected = messages(&node, &live);
    finish.wait().unwrap();

    let finish = produce();
    assert_eq!(run(&format!("recv {live} --store {}", folder.path().display())).ok(), b"");
    finish.wait().unwrap();
    let (_server, replay) = serve(folder.path());
    assert_eq!(messages(&node, &replay), expected);
    assert_eq!(run(&format!("recv {replay} --from barrier:7")).text(), "after\n");
}

#[test]
fn a_recording_of_several_senders_is_one_stream_and_keeps_a_failure() {
    let (folder, addresses) = (tempdir().unwrap(), [unique_shm(), unique_shm()]);
    let _whole = start(&format!("send --listen {} --header", addresses[0])).fed("id\n1\n");
    let _failing =
        start(&format!("send --listen {} --header --max-record 5", addresses[1])).fed("id\n1\ntoo long\n");
    run(&format!("recv {} --store {}", addresses.join(" "), folder.path().display())).fails(1, "line 3");
    let (_server, replay) = serve(folder.path());
    assert_eq!(run(&format!("recv {replay}")).fails(1, "line 3"), b"id\n1\n1\n");
}

#[test]
fn what_cannot_be_served_is_named() {
    let folder = tempdir().unwrap();
    run(&format!("serve {} --listen :0", folder.path().display())).fails(1, "no partition is stored");
    run(&format!("serve {}/missing --listen :0", folder.path().display())).fails(1, "missing");
    run("send").fails(2, "--listen");
    let sender = start("send --listen :0").fed("a\nb\n");
    let address = sender.address();
    run(&format!("recv {address} --skip 1")).fails(1, "not stored");
    assert_eq!(run(&format!("recv {address}")).text(), "a\nb\n");
}

#[test]
fn a_dead_writer_and_a_live_one_are_named_and_the_rest_of_the_folder_is_served() {
    let (folder, writer) = (tempdir().unwrap(), Node::builder().start().unwrap());
    let send = format!("send --store {}", folder.path().display());
    start(&format!("{send} --partition dead")).fed("lost\n").end().ok();
    folder.path().read_dir().unwrap().for_each(|entry| std::fs::write(entry.unwrap().path(), "").unwrap());
    start(&send).fed("kept\n").end().ok();
    let _live = writer.partition("live").store(folder.path()).open().unwrap();

    let server = start(&format!("serve {} --listen :0", folder.path().display()));
    let notes = [(); 2].map(|()| server.message("tidegate: ")).join("\n");
    assert!(notes.contains("\"live\"") && notes.contains(".segment is damaged"), "{notes}");
    let address = server.address();
    assert_eq!(run(&format!("recv {address}")).text(), "kept\n");
    run(&format!("recv {address} --partition dead")).fails(1, "inside its header");
    run(&format!("recv {address} --partition live")).fails(1, "still being written");
}

#[test]
fn a_sender_appends_with_one_header_and_is_read_from_a_time_or_the_latest_record() {
    let folder = tempdir().unwrap();
    let send =
        format!("send --store {} --format csv --header --append --keep-for 1h", folder.path().display());
    start(&send).fed("id\n1\n").end().ok();
    let between =
        humantime::format_rfc3339_millis(std::time::SystemTime::now() + std::time::Duration::from_millis(1));
    std::thread::sleep(std::time::Duration::from_millis(2));
    let second = start(&send).fed("id\n2\n").end();
    assert!(second.stderr.contains("appending after 2 records"), "{}", second.stderr);
    second.ok();
    run(&format!("{send} --replace")).fails(2, "--append");

    let (_server, address) = serve(folder.path());
    assert_eq!(run(&format!("recv {address}")).text(), "id\n1\n2\n");
    assert_eq!(run(&format!("recv {address} --from time:{between}")).text(), "2\n");
    assert_eq!(run(&format!("recv {address} --from latest")).text(), "");

    let copy = tempdir().unwrap();
    (0..2).for_each(|_| _ = run(&format!("recv {address} --store {} --append", copy.path().display())).ok());
    let (_server, address) = serve(copy.path());
    assert_eq!(run(&format!("recv {address}")).text(), "id\n1\n2\n1\n2\n");
}

#[test]
fn a_receiver_says_that_it_reconnects_to_a_sender_that_was_killed_and_appends() {
    let (folder, address) = (tempdir().unwrap(), unique_shm());
    let send = format!("send --store {} --listen {address} --append", folder.path().display());
    let (mut first, receiver) = (start(&send), start(&format!("recv {address} --reconnect")));
    let mut input = first.input();
    input.write_all(b"before the kill\n").unwrap();
    assert_eq!(receiver.line(), "before the kill\n");
    let is_stored = |entry: std::fs::DirEntry| {
        std::fs::read(entry.path()).unwrap().windows(8).any(|bytes| bytes == b"the kill")
    };
    eventually(|| folder.path().read_dir().unwrap().flatten().any(is_stored).then_some(()));
    drop(first);
    receiver.message("tidegate: reconnecting to");
    let _second = start(&send).fed("after it\n");
    receiver.message("tidegate: reconnected to");
    assert_eq!(receiver.end().text(), "after it\n");
}

#[test]
fn a_running_sender_frees_what_is_older_than_it_keeps() {
    let (folder, address) = (tempdir().unwrap(), unique_shm());
    let mut sender =
        start(&format!("send --store {} --listen {address} --keep-for 50ms", folder.path().display()));
    let mut input = sender.input();
    input.write_all(b"old\n").unwrap();
    let refusal = || run(&format!("recv {address} --count 1")).stderr;
    eventually(|| refusal().contains("the oldest one kept is record:1").then_some(()));
}

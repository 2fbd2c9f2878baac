//! `send` and `recv`.

use std::io::Write;

use tidegate::KeyGroups;
use tidegate_testkit::unique_shm;

use crate::support::{run, start};

#[test]
fn any_bytes_arrive_unchanged_on_every_transport() {
    let mut input = b"\xef\xbb\xbffirst\r\n\n\n\xff\xfe\0binary\n".to_vec();
    for length in (0..300).chain([32_767, 32_768, 131_072, 9 << 20, 5]) {
        input.extend((0..length).map(|at: usize| b' ' + (at % 199) as u8));
        input.push(b'\n');
    }
    input.extend(b"no newline");
    for (listen, driver) in
        [("127.0.0.1:0", "auto"), ("tcp://127.0.0.1:0", "auto"), ("tcp://127.0.0.1:0", "poll")]
    {
        let sender = start(&format!("send --listen {listen} --driver {driver}")).fed(&input[..]);
        let output = run(&format!("recv {} --driver {driver}", sender.address())).ok();
        assert!(output.strip_suffix(b"\n") == Some(&input), "{listen}");
        sender.end().ok();
    }
}

#[test]
fn a_line_is_not_held_back_and_a_cut_stream_fails() {
    let address = unique_shm();
    let receiver = start(&format!("recv {address}"));
    let mut sender = start(&format!("send --listen {address}"));
    let mut input = sender.input();
    for line in ["one\n", "two\n"] {
        input.write_all(line.as_bytes()).unwrap();
        assert_eq!(receiver.line(), line);
    }
    input.write_all(b"half a li").unwrap();
    drop(sender);
    assert_eq!(receiver.end().fails(1, "lost"), b"");
}

pub fn shares(options: &str, input: &str) -> Vec<String> {
    let address = unique_shm();
    let sender = start(&format!("send --listen {address} --subpartitions 3 {options}")).fed(input);
    let receivers = [0, 1, 2].map(|i| start(&format!("recv {address} --subpartition {i}")));
    sender.end().ok();
    receivers.map(|receiver| receiver.end().text()).into()
}

#[test]
fn lines_are_dealt_broadcast_or_keyed() {
    assert_eq!(shares("", "a\nb\nc\nd\n"), ["a\nd\n", "b\n", "c\n"]);
    assert_eq!(shares("--by broadcast", "a\nb\n"), ["a\nb\n"; 3]);
    assert_eq!(shares("", ""), [""; 3]);

    let (mut input, mut expected) = (String::new(), vec![String::new(); 3]);
    for number in 0..50 {
        let key = format!("köy{number}");
        let line = format!("{number},{key}\r\n");
        expected[KeyGroups::new(3).unwrap().subpartition(&*key)] += &line;
        input += &line;
    }
    let options = "--by key --key-field 2 --delimiter ,";
    assert_eq!(shares(options, &input), expected);
}

#[test]
fn a_bad_line_fails_both_ends_by_its_number() {
    for (options, bad) in [("--by key --key-field 2", "no tab\n"), ("--max-record 100", &"x".repeat(101))] {
        let address = unique_shm();
        let mut sender = start(&format!("send --listen {address} {options}"));
        let receiver = start(&format!("recv {address}"));
        let mut input = sender.input();
        input.write_all(b"a\tb\n").unwrap();
        assert_eq!(receiver.line(), "a\tb\n");
        input.write_all(bad.as_bytes()).unwrap();
        sender.end().fails(1, "line 2");
        receiver.end().fails(1, "line 2");
    }
}

#[test]
fn a_sender_that_fails_gives_its_receivers_a_second_to_connect() {
    let started = std::time::Instant::now();
    start(&format!("send --listen {} --max-record 1", unique_shm())).fed("long\n").end().fails(1, "line 1");
    // Only a lower bound, which no load can break.
    assert!(started.elapsed().as_secs() >= 1);
}

#[test]
fn a_receiver_that_dies_fails_the_sender_but_not_the_others() {
    for by in ["round-robin", "broadcast"] {
        let address = unique_shm();
        let mut sender = start(&format!("send --listen {address} --subpartitions 2 --by {by}"));
        let [dying, living] = [0, 1].map(|i| start(&format!("recv {address} --subpartition {i}")));
        let mut input = sender.input();
        input.write_all(b"a\nb\n").unwrap();
        dying.line();
        drop(dying);
        let line = "x".repeat(999) + "\n";
        input.write_all(line.repeat(20_000).as_bytes()).unwrap();
        drop(input);
        let expected = if by == "broadcast" { 20_002 } else { 10_001 };
        assert_eq!(living.end().text().lines().count(), expected);
        sender.end().fails(1, "lost");
    }
}

#[test]
fn an_endless_broadcast_ends_with_its_last_receiver() {
    let address = unique_shm();
    let mut sender = start(&format!("send --listen {address} --subpartitions 2 --by broadcast"));
    let receivers = [0, 1].map(|i| start(&format!("recv {address} --subpartition {i}")));
    let mut input = sender.input();
    input.write_all(b"a\n").unwrap();
    receivers.into_iter().for_each(|receiver| drop(receiver.line()));
    let lines = ("x".repeat(999) + "\n").repeat(1000);
    assert!((0..200).any(|_| input.write_all(lines.as_bytes()).is_err()), "it reads on");
    sender.end().fails(1, "lost");
}

#[test]
fn a_sender_that_dies_leaves_the_other_one_alone() {
    let addresses = [unique_shm(), unique_shm()];
    let receiver = start(&format!("recv {}", addresses.join(" ")));
    let [mut dying, living] = addresses.map(|address| start(&format!("send --listen {address}")));
    let mut input = dying.input();
    input.write_all(b"a\n").unwrap();
    assert_eq!(receiver.line(), "a\n");
    drop(dying);
    living.fed("b\n").end().ok();
    assert_eq!(receiver.end().fails(1, "lost"), b"b\n");
}

#[test]
fn the_secret_must_match_however_it_was_saved() {
    let directory = tempfile::tempdir().unwrap();
    let option = |name: &str, text: &str| {
        let path = directory.path().join(name);
        std::fs::write(&path, text).unwrap();
        format!("--secret-file {}", path.display())
    };
    let own = option("own", "a long enough secret\n");
    let sender = start(&format!("send --listen tcp://127.0.0.1:0 {own}")).fed("a\n");
    let recv = format!("recv {}", sender.address());
    run(&recv).fails(1, "secret");
    run(&format!("{recv} {}", option("wrong", "another long secret"))).fails(1, "secret");
    run(&format!("{recv} {}", option("empty", "\n"))).fails(1, "empty");
    let resaved = option("resaved", "\u{feff}a long enough secret\r\n");
    assert_eq!(run(&format!("{recv} {resaved}")).ok(), b"a\n");
}

#[test]
fn bad_input_names_its_cause() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, free) = (taken.local_addr().unwrap(), unique_shm());
    for (arguments, code, cause) in [
        ("recv no-port".into(), 2, "no-port"),
        (format!("recv {free} --timeout soon"), 2, "250ms"),
        (format!("recv {free} --timeout 50ms"), 1, &*free),
        (format!("recv {free} --subpartition 10000"), 2, "0..10000"),
        (format!("recv {free} --partition="), 2, "--partition"),
        (format!("send --listen {taken}"), 1, "in use"),
        (format!("send --listen {free} missing.txt"), 1, "missing.txt"),
        (format!("send --listen {free} /"), 1, "directory"),
        (format!("send --listen {free} --key-field 1"), 2, "--by key"),
        (format!("send --listen {free} --subpartitions 0"), 2, "1..="),
        (format!("send --listen {free} --subpartitions 1000 --memory-budget 1MiB"), 1, "budget"),
    ] {
        assert_eq!(run(&arguments).fails(code, cause), b"");
    }
}

//! What a record is, and the habits of the programs around `send` and `recv`.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use tidegate::KeyGroups;
use tidegate_testkit::{HANG, Process, unique_shm};

use crate::support::{run, shell, start};
use crate::transfer::shares;

fn transfer(send: &str, recv: &str, input: &[u8]) -> Vec<u8> {
    let address = unique_shm();
    let sender = start(&format!("send --listen {address} {send}")).fed(input);
    let output = run(&format!("recv {address} {recv}")).ok();
    sender.end().ok();
    output
}

#[test]
fn raw_copies_any_bytes_and_recv_takes_the_senders_format_unless_told() {
    let noise = Vec::from_iter((0..3_000_001u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8));
    for input in [&noise[..], b"", b"no newline"] {
        assert!(transfer("--format raw", "", input) == input);
    }
    assert_eq!(transfer("--format nul", "", b"a\nb\0c"), b"a\nb\0c\0");
    assert_eq!(transfer("--format nul", "--format lines", b"a\0b\0"), b"a\nb\n");
    assert_eq!(shares("--format raw --by broadcast", "a\nb"), ["a\nb"; 3]);
    run(&format!("send --listen {} --format raw --subpartitions 2", unique_shm())).fails(2, "broadcast");
}

#[test]
fn csv_rows_go_by_their_key_as_they_were_written_and_each_receiver_gets_the_header() {
    let groups = KeyGroups::new(3).unwrap();
    for (bom, ending) in [("", "\n"), ("\u{feff}", "\r\n"), ("", "\r")] {
        let header = format!("{bom}note,user{ending}");
        let (mut input, mut expected) = (header.clone(), vec![header; 3]);
        for number in 0..30 {
            let key = format!("user, {}", number % 10);
            let row = format!("\"a \"\"{number}\"\",{ending}b\",\"{key}\"{ending}");
            expected[groups.subpartition(&*key)] += &row;
            input += &row;
        }
        expected[groups.subpartition("")] += ending;
        assert_eq!(shares("--format csv --by key --key-field user", &(input + ending)), expected);
    }
}

#[test]
fn a_keyed_send_takes_a_blank_line_and_refuses_utf_16() {
    let shares = shares(r"--by key --key-field 2 --delimiter \t", "\n");
    assert_eq!(shares[KeyGroups::new(3).unwrap().subpartition("")], "\n");
    for mark in [b"\xff\xfe", b"\xfe\xff"] {
        let sender = start(&format!("send --listen {} --by key", unique_shm()));
        sender.fed([&mark[..], b"a\0\n\0"].concat()).end().fails(1, "UTF-16");
    }
}

#[test]
fn a_keyed_send_names_what_would_part_equal_keys() {
    let cases = [
        ("--format csv --key-field 1", "a,1\nb,\"2\na,3\n", "record 2: a quote is never closed"),
        ("--format csv --key-field 1", "a,\"1\nb,2\nc,\"3\"\n", "record 1: a quote is never closed"),
        ("--format csv --key-field 1", "a;1\na;2\n", "--delimiter ';'"),
        ("--format csv --key-field 1", "\"a\";\"1\"\n", "--delimiter ';'"),
        ("--format csv --key-field 1", "a;1,5\na;2,5\n", "--delimiter ';'"),
        ("--format csv --key-field 1 --header", "user;sum\na;1,5\n", "--delimiter ';'"),
        ("--format csv --key-field 1", "Title\na\t1\n", r"--delimiter '\t'"),
        ("--key-field 1", "a,1\n", "--delimiter ','"),
        ("--key-field 1", "a 1\n", "--delimiter ' '"),
        ("--key-field 2 --delimiter ,", "\"x,y\",a\n", "--format csv"),
        ("", "a\rb\ra\r", "carriage return"),
        ("--key-field 1", "a\t1\rb\t2\r", "carriage return"),
        ("--key-field 1", "a\t1\n\ra\t2\n", "line 2: a carriage return"),
        ("", "a\0b\0a\0", "NUL"),
        ("--format csv --key-field 1", "a\0,\0b\0\n\0", "NUL"),
        ("--format nul", "a\nb\na\n", "one record"),
    ];
    let senders = cases.map(|(options, input, _)| {
        start(&format!("send --listen {} --by key {options}", unique_shm())).fed(input)
    });
    for (sender, (.., cause)) in senders.into_iter().zip(cases) {
        let message = sender.message("tidegate: ");
        assert!(message.contains(cause), "{message}");
        sender.end().fails(1, "");
    }
}

#[test]
fn a_keyed_send_takes_what_only_resembles_a_misread_file() {
    for (options, input, key) in [
        ("", "a\na\r\na\r\r\n", "a"),
        ("--key-field 1", "a, b\t1\na, b\na, b\t50%\r100%\n", "a, b"),
        ("--format csv --key-field 1", "\"a;b\"\n\"a;b\",5\" disk,\"x\"y\n", "a;b"),
        ("--format csv --key-field 1 --delimiter ,", "a;b,1\n", "a;b"),
        ("--format nul", "a\nb\n\0", "a\nb\n"),
    ] {
        let owner = KeyGroups::new(3).unwrap().subpartition(key);
        assert_eq!(shares(&format!("--by key {options}"), input)[owner], input);
    }
}

#[test]
fn a_receiver_refuses_keyed_senders_of_different_widths() {
    let folder = tempfile::tempdir().unwrap();
    let input = String::from_iter((0..30).map(|key| format!("{key}\n")));
    let [two, three, other_three, dealt] =
        [(2, "key"), (3, "key"), (3, "key"), (2, "round-robin")].map(|(width, by)| {
            let (address, store) = (unique_shm(), tempfile::tempdir_in(&folder).unwrap().keep());
            let options = format!("--subpartitions {width} --by {by} --store {}", store.display());
            (start(&format!("send --listen {address} {options}")).fed(&*input), address)
        });
    let store = |name| format!("--store {}", folder.path().join(name).display());
    for options in ["", "--skip 1", &store("refused")] {
        run(&format!("recv {} {} {options}", two.1, three.1)).fails(1, "same --subpartitions");
    }
    for options in ["", &store("taken")] {
        run(&format!("recv {} {} {} {options}", three.1, other_three.1, dealt.1)).ok();
    }
}

#[test]
fn several_files_follow_one_another_with_one_header() {
    let folder = tempfile::tempdir().unwrap();
    let files = [("a", "id\r\n1"), ("b", "\u{feff}id\n2\n"), ("other", "name\n3\n")].map(|(name, text)| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    });
    assert_eq!(
        transfer(&format!("--format csv --header {}", files[..2].join(" ")), "", b""),
        b"id\r\n1\n2\n"
    );
    run(&format!("send --listen {} --header {}", unique_shm(), files.join(" "))).fails(1, "header differs");
}

#[test]
fn count_and_a_closed_pipe_end_recv_without_an_error() {
    assert_eq!(transfer("", "--count 2 --timeout 0", b"a\nb\n"), b"a\nb\n");
    for recv in ["--count 1", "| head -1"] {
        let address = unique_shm();
        let sender = start(&format!("send --listen {address}")).fed("line\n".repeat(3_000_000));
        let receiver = shell(&format!("\"$0\" recv {address} {recv}")).end();
        assert_eq!(receiver.stderr, "");
        assert_eq!(receiver.text(), "line\n");
        sender.end().fails(1, "stopped before the end");
    }
}

#[test]
fn a_wrong_partition_is_answered_with_the_real_names() {
    let sender = start("send --listen :0 --partition clicks");
    let port = sender.address().strip_prefix("127.0.0.1:").unwrap().to_owned();
    run(&format!("recv {port} --partition clocks --timeout 0")).fails(1, "only [\"clicks\"]");
}

#[test]
fn non_blocking_input_and_output_lose_nothing() {
    let non_blocking = || {
        let (ours, theirs) = UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        ours.set_read_timeout(Some(HANG)).unwrap();
        (ours, OwnedFd::from(theirs))
    };
    let (address, (mut input, stdin), (mut output, stdout)) = (unique_shm(), non_blocking(), non_blocking());
    let command = || Command::new(env!("CARGO_BIN_EXE_tidegate"));
    let sender = Process::start(command().args(["send", "--listen", &address]).stdin(stdin));
    let receiver = Process::start(command().args(["recv", &address]).stdout(stdout));
    // The first line is through before the rest is written, so the sender has met an empty input.
    let (mut first, rest, mut got) = ([0; 2], "a line\n".repeat(200_000), String::new());
    input.write_all(b"a\n").unwrap();
    output.read_exact(&mut first).unwrap();
    // Nothing is read meanwhile, so the receiver meets a full output.
    input.write_all(rest.as_bytes()).unwrap();
    drop(input);
    output.read_to_string(&mut got).unwrap();
    assert!(got == rest);
    sender.succeed();
    receiver.succeed();
}

#[test]
fn json_lines_go_by_a_members_value_however_it_is_spelled_and_arrive_as_written() {
    let groups = KeyGroups::new(3).unwrap();
    for (field, before, after) in [("0", r#"{"k": {"0": 1}, "0": "#, "}"), ("/k/0", r#"{"k":{"0":"#, "}}")] {
        let (mut input, mut expected) = (String::new(), vec![String::new(); 3]);
        for n in 0..20 {
            let (number, text, object) = (n.to_string(), format!("é{n}"), format!("{{a:{n},b:null}}"));
            let spellings = [
                (&number, format!("{n}")),
                (&number, format!("{n}.0")),
                (&number, format!("{n}e0")),
                (&text, format!(r#""é{n}""#)),
                (&text, format!(r#""\u00e9{n}""#)),
                (&object, format!(r#"{{"b": null, "a": {n}.0}}"#)),
            ];
            for (key, spelled) in spellings {
                let bom = if input.is_empty() { "\u{feff}" } else { "" };
                let line = format!("{bom}{before}{spelled}{after}\r\n");
                expected[groups.subpartition(&**key)] += &line;
                input += &line;
            }
        }
        expected[groups.subpartition("")] += "\r\n";
        assert_eq!(
            shares(&format!("--format json --by key --key-field {field}"), &(input + "\r\n")),
            expected
        );
    }
}

#[test]
fn a_keyed_send_names_what_is_not_a_json_line_with_the_member() {
    let cases: [(&[u8], &str); 6] = [
        (b"{\"k\":1}\n{\"key\":1}\n", r#"line 2: no member "k", only ["key"]"#),
        (b"{\n  \"k\": 1\n}\n", "line 1: not one JSON value"),
        (b"{\"k\":1}\r{\"k\":2}\r", "trailing characters at column 9"),
        (b"[{\"k\":1}]\n", "lines of an array"),
        (b"{\"k\":\"\xe9\"}\n", "must be UTF-8"),
        (b"\xff\xfe{\0}\0\n\0", "UTF-16"),
    ];
    let send = || start(&format!("send --listen {} --format json --by key --key-field k", unique_shm()));
    for (sender, cause) in cases.map(|(input, cause)| (send().fed(input), cause)) {
        sender.end().fails(1, cause);
    }
}

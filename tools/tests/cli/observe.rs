//! `stat`, `top`, `doctor` and the help.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;
use tidegate::Node;
use tidegate_testkit::{HANG, eventually, unique_shm};

use crate::support::{run, start};

#[test]
fn stat_shows_any_name_as_text() {
    const NAME: &str = "a\"b\\c\nd\x1b[2J é";
    let address = unique_shm();
    let node = Node::builder().listen(&address).start().unwrap();
    let mut partition = node.partition(NAME).subpartitions(2).open().unwrap();
    let open = |i| node.gate().name("same").channel(&address, NAME, i).open();
    let mut gates = [open(0).unwrap(), open(1).unwrap()];
    partition.write(1, "tide").unwrap();
    partition.flush();
    assert!(gates[1].next_timeout(HANG).is_ready());

    let json = run(&format!("stat {address} --json")).parse::<Value>();
    assert_eq!(json["partitions"][0]["name"], NAME);
    assert_eq!(json["partitions"][0]["subpartitions"][1]["records"], 1);

    let table = run(&format!("stat {address}")).text();
    assert!(table.contains(r"\u{1b}[2J é") && !table.contains('\x1b'));

    let text = run(&format!("stat {address} --prometheus")).text();
    let labels = "partition=\"a\\\"b\\\\c\\nd\x1b[2J é\",subpartition=\"1\"";
    let records = format!("\ntidegate_subpartition_records_total{{{labels}}} 1\n");
    assert!(text.contains(&records), "{text}");
    assert!(text.contains("# TYPE tidegate_budget_bytes gauge\ntidegate_budget_bytes 268435456\n"));
    let mut series: Vec<_> = text.lines().map(|l| l.rsplit_once(' ').unwrap().0).collect();
    series.sort_unstable();
    assert!(series.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
fn a_name_that_is_opened_again_has_the_series_of_its_newest_partition_alone() {
    let address = unique_shm();
    let node = Node::builder().listen(&address).start().unwrap();
    let mut old = node.partition("p").subpartitions(2).open().unwrap();
    let mut gate = node.gate().channel(&address, "p", 0).open().unwrap();
    (0..3).for_each(|_| old.write(0, "old").unwrap());
    old.flush();
    assert!(gate.next_timeout(HANG).is_ready());
    let _failed = old.fail("it restarts");
    let new = node.partition("p").open().unwrap();
    assert_eq!(node.metrics().partitions.len(), 2);

    let text = run(&format!("stat {address} --prometheus")).text();
    let series =
        Vec::from_iter(text.lines().filter(|line| line.starts_with("tidegate_subpartition_records_total")));
    assert_eq!(series, [r#"tidegate_subpartition_records_total{partition="p",subpartition="0"} 0"#]);

    // The series does not go back to the old partition, which outlasts the new one.
    drop(new);
    let text = run(&format!("stat {address} --prometheus")).text();
    assert!(!text.contains(r#"records_total{partition="p",subpartition="0"} 3"#), "{text}");
}

#[test]
fn a_scraped_gate_keeps_its_index_when_another_of_its_name_closes() {
    let address = unique_shm();
    let node = Node::builder().listen(&address).start().unwrap();
    let [first, _second] = ["a", "b"].map(|p| node.gate().name("g").unknown_channel(p, 0).open().unwrap());
    let exporter = start(&format!("stat {address} --serve :0"));
    let (page, series) = (exporter.address(), r#"gate="g",gate_index="1",partition="b""#);
    assert!(get(&page, "/metrics").contains(series));
    drop(first);
    let text = get(&page, "/metrics");
    assert!(text.contains(series) && !text.contains(r#"gate_index="0""#), "{text}");
}

#[test]
fn stat_obeys_the_secret_and_names_a_missing_node() {
    let builder = Node::builder().listen("tcp://127.0.0.1:0");
    let node = builder.secret(b"a long enough secret".to_vec()).start().unwrap();
    run(&format!("stat {}", node.addresses()[0])).fails(1, "secret");
    let nobody = unique_shm();
    run(&format!("stat {nobody}")).fails(1, &nobody);
}

#[test]
fn top_needs_a_terminal() {
    run(&format!("top {}", unique_shm())).fails(1, "tidegate stat");
}

#[test]
fn doctor_gives_a_remedy_for_whatever_is_lacking() {
    let report = run("doctor --json").parse::<Value>();
    let checks = report["checks"].as_array().unwrap();
    assert_eq!([&checks[0]["name"], &checks[0]["status"]], ["memfd", "ok"]);
    for name in ["io_uring", "huge_pages", "locked_memory", "cpus"] {
        let check = checks.iter().find(|check| check["name"] == name).unwrap();
        let remedies = check["change"].as_array().unwrap().len();
        assert_eq!(remedies, if check["status"] == "ok" { 0 } else { 3 });
    }
}

#[test]
fn help_has_examples_and_completions_know_the_options() {
    for command in ["", "send", "recv", "serve", "perf", "top", "stat", "doctor"] {
        assert!(run(&format!("{command} --help")).text().contains("Examples:"));
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(&format!("completions {shell}")).text().contains("key-field"));
    }
}

#[test]
fn stat_lists_nodes_by_name_or_command_line_and_takes_a_pid_or_a_port() {
    let (named, plain) =
        (start("send --listen :0 --name the-source"), start("send --listen :0 --partition p"));
    let (address, _) = (named.address(), plain.address());
    let list = run("stat").text();
    for (process, name) in [(&named, "the-source"), (&plain, "tidegate send --listen :0 --partition p")] {
        let line = list.lines().find(|line| line.starts_with(&format!("{} ", process.pid())));
        assert!(line.is_some_and(|line| line.ends_with(name)), "{list}");
        assert_eq!(run(&format!("stat {} --json", process.pid())).parse::<Value>()["name"], name);
    }
    assert_eq!(
        run(&format!("stat {} --json", &address["127.0.0.1".len()..])).parse::<Value>()["pid"],
        named.pid()
    );
    run("stat 4000000000").fails(1, "process 4000000000");
}

fn get(address: &str, path: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(HANG)).unwrap();
    write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn stat_serves_prometheus_beside_a_silent_client_and_says_when_its_node_is_gone() {
    let sender = start("send --listen :0 --name scraped");
    let (one, all) = (start(&format!("stat {} --serve :0", sender.address())), start("stat --serve :0"));
    let (one, all) = (one.address(), all.address());
    let _silent = TcpStream::connect(&one).unwrap();
    assert!(get(&one, "/metrics").contains("\ntidegate_budget_bytes 268435456\n"));
    assert!(get(&all, "/metrics").contains("\ntidegate_budget_bytes{node=\"scraped\",node_address="));
    assert!(get(&one, "/").starts_with("HTTP/1.1 404"));
    drop(sender);
    eventually(|| get(&one, "/metrics").starts_with("HTTP/1.1 503").then_some(()));
}

//! `stat`, `top`, `doctor` and the help.

use tidegate::Node;

use crate::support::{DEADLINE, run, shm_address};

#[test]
fn stat_shows_any_name_as_text() {
    const NAME: &str = "a\"b\\c\nd\x1b[2J é";
    let address = shm_address();
    let node = Node::builder().listen(&address).start().unwrap();
    let mut partition = node.partition(NAME).subpartitions(2).open().unwrap();
    let open = |i| node.gate().name("same").channel(&address, NAME, i).open();
    let mut gates = [open(0).unwrap(), open(1).unwrap()];
    partition.write(1, "tide").unwrap();
    partition.flush();
    assert!(gates[1].next_timeout(DEADLINE).is_ready());

    let json = run(&format!("stat {address} --json")).json();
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
fn stat_obeys_the_secret_and_names_a_missing_node() {
    let builder = Node::builder().listen("tcp://127.0.0.1:0");
    let node = builder.secret(b"a long enough secret".to_vec()).start().unwrap();
    run(&format!("stat {}", node.addresses()[0])).fails(1, "secret");
    let nobody = shm_address();
    run(&format!("stat {nobody}")).fails(1, &nobody);
}

#[test]
fn top_needs_a_terminal() {
    run(&format!("top {}", shm_address())).fails(1, "tidegate stat");
}

#[test]
fn doctor_gives_a_remedy_for_whatever_is_lacking() {
    let report = run("doctor --json").json();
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
    for command in ["", "send", "recv", "perf", "top", "stat", "doctor"] {
        assert!(run(&format!("{command} --help")).text().contains("Examples:"));
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(run(&format!("completions {shell}")).text().contains("key-field"));
    }
}

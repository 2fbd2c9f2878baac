//! `perf`. These tests check what it reports, never how fast it is.

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::{Value, json};
use tidegate::Node;
use tidegate_testkit::{can_run, eventually};

use crate::support::{run, start};

fn measure(arguments: &str) -> Vec<Value> {
    let text = run(&format!("perf {arguments} --seconds 0.5 --warmup 0 --json")).text();
    let results = text.lines().map(|line| serde_json::from_str(line).unwrap());
    results.collect()
}

fn number(result: &Value, key: &str) -> f64 {
    let value = result[key].as_f64();
    value.unwrap_or_else(|| panic!("no {key} in {result}"))
}

#[test]
fn throughput_reports_each_transport() {
    let results = measure("throughput --transport thread,shm,tcp --driver poll --size 13");
    let paths = results.iter().map(|r| json!([r["transport"], r["driver"]]));
    assert_eq!(paths.collect::<Value>(), json!([["thread", null], ["shm", null], ["tcp", "poll"]]));
    for result in &results {
        let rate = number(result, "records") / number(result, "seconds");
        assert!((number(result, "bytes_per_second") / rate - 13.0).abs() < 1e-6);
        assert!(number(result, "memory_bytes") > 1e6 && number(result, "setup_ns") > 0.0);
        assert_eq!(result["fixed_read_bytes"], 0);
        let is_local = result["driver"].is_null();
        assert_eq!(result["received_bytes"] == 0, is_local, "{result}");
        assert!(!is_local || result["copied_bytes"] == 0);
    }
}

#[test]
fn every_size_class_and_layout_passes_its_checks() {
    assert_eq!(measure("throughput --size 0,3,8,64,1KiB,100KiB").len(), 6);
    let all_to_all = measure("throughput --producers 2 --consumers 3 --channels 2 --pin");
    assert_eq!(all_to_all[0]["channels"], 12);
    assert_eq!(measure("throughput --peers 3")[0]["producers"], 3);
}

#[test]
fn latency_reports_rising_percentiles() {
    for options in [
        "--channels 3",
        "--transport tcp --wait spin",
        "--transport tcp --caller-driven",
        "--rate 1e6 --channels 3",
        "--transport tcp --rate 1000 --beside-bulk",
        "--rate 100k --size 1MiB --pool 256KiB",
    ] {
        let result = &measure(&format!("latency {options}"))[0];
        let keys = ["p50_ns", "p90_ns", "p99_ns", "p999_ns", "p9999_ns", "max_ns"];
        let times = keys.map(|key| number(result, key));
        assert!(times[0] > 0.0 && times.is_sorted(), "{result}");
        assert_eq!(result["caller_driven"], options.contains("--caller-driven"));
        let has_bulk = result["bulk_bytes_per_second"].is_number();
        assert_eq!(has_bulk, options.contains("bulk"));
    }
}

#[test]
fn a_rate_out_of_reach_shows_as_delay() {
    let ended = run("perf latency --rate 1e10 --seconds 0.3 --warmup 0.3 --json");
    assert!(ended.stderr.contains("were answered"), "{}", ended.stderr);
    assert!(number(&ended.parse::<Value>(), "p50_ns") > 1e7);
}

#[test]
fn a_server_takes_one_client_after_another() {
    let server = start("perf serve --listen 127.0.0.1:0");
    let address = server.address();
    let dying = start(&format!("perf latency --rate 10 --seconds 600 --connect {address}"));
    let observer = Node::builder().start().unwrap();
    eventually(|| observer.inspect(&address).unwrap().gates.pop());
    run(&format!("perf --connect {address}")).fails(1, "busy");
    drop(dying);
    server.message("tidegate: a client left early");

    for (options, transport) in
        [("throughput", "shm"), ("throughput --transport tcp", "tcp"), ("latency --transport tcp", "tcp")]
    {
        let results = measure(&format!("{options} --connect {address}"));
        assert_eq!(results[0]["transport"], transport);
    }
}

#[test]
fn writes_a_histogram_log_and_a_page() {
    let directory = tempfile::tempdir().unwrap();
    let [log, page] = ["log", "<b>.html"].map(|name| directory.path().join(name));
    let files = format!("--hdr {} --report {}", log.display(), page.display());
    let text = run(&format!("perf latency --seconds 1.2 {files}")).text();
    assert!(text.contains("p99.99") && text.contains('█'), "{text}");

    let log = std::fs::read(log).unwrap();
    let entries = IntervalLogIterator::new(&log).map(Result::unwrap);
    let intervals = entries.filter(|entry| matches!(entry, LogEntry::Interval(_)));
    assert!(intervals.count() >= 2);
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains("<polyline") && page.contains("&lt;b>.html"));
    assert!(!page.contains("http"), "the page needs nothing else");
}

#[test]
fn refuses_what_it_cannot_measure() {
    run("perf throughput --reverse").fails(2, "--connect");
    run("perf serve --listen :0 --wait spin").fails(2, "--wait belongs to the client");
    run("perf latency --rate 0").fails(2, "--rate");
    run("perf latency --rate 100 --size 4").fails(2, "at least 8");
    run("perf throughput --transport thread --peers 2").fails(2, "shm or tcp");
    run("perf throughput --size 2GiB").fails(1, "--max-record");
    run("perf throughput --channels 1000 --memory-budget 1MiB").fails(1, "budget");
}

#[test]
fn a_clients_settings_reach_the_server_which_logs_its_clients() {
    let server = start("perf serve --listen :0");
    let connect = format!("--connect {} --transport tcp", server.address());
    let chosen = &measure(&format!("throughput {connect} --driver poll --congestion-control reno --pin"))[0];
    for end in [&chosen["client"], &chosen["server"]] {
        assert_eq!([&end["driver"], &end["congestion_control"]], ["poll", "reno"], "{chosen}");
        assert!(end["host"].as_str().is_some_and(|name| !name.is_empty()));
    }
    assert!(chosen["retransmits"].is_u64());
    assert!(server.message("client ").contains("throughput from the server"));
    assert!(server.message("client ").contains("done"));

    let reversed = &measure(&format!("throughput {connect} --reverse"))[0];
    assert!(server.message("client ").contains("throughput to the server"));
    assert_eq!(reversed["server"]["congestion_control"], reversed["client"]["congestion_control"]);
    assert_eq!(measure(&format!("latency {connect} --caller-driven"))[0]["server"]["driver"], "poll");
}

#[test]
fn a_piped_run_prints_lines_at_intervals_and_names_its_hosts() {
    let ended = run("perf throughput --transport tcp --seconds 0.3 --interval 0.1");
    assert!(
        ended.stderr.lines().filter(|line| line.contains("records/s") && line.ends_with(" retr")).count()
            >= 3
    );
    let text = ended.text();
    assert!(text.contains("\nhost: ") && text.contains(" retransmits\n"), "{text}");
}

#[test]
fn every_test_needs_only_the_servers_default_port() {
    const UNSHARE: &str = "unshare --user --map-root-user --net --pid --mount-proc --fork --kill-child";
    if !can_run(&Vec::from_iter(UNSHARE.split(' ').chain(["sh", "-c", "ip link set lo up"]))) {
        return;
    }
    // While the test runs, the namespace's only listening TCP socket must be the server's.
    let script = r#"set -e; ip link set lo up; "$0" perf serve 2>/dev/null &
        listening() { awk '$4 == "0A" { print $2 }' /proc/net/tcp; }
        until [ -n "$(listening)" ]; do :; done
        for test in latency "throughput --reverse"; do
            "$0" perf $test --connect localhost --transport tcp --seconds 1 --interval 0.1 2>&1 | { read -r _; listening; cat; }
        done"#;
    let command = ["bash", "-o", "pipefail", "-c", script, env!("CARGO_BIN_EXE_tidegate")];
    let mut unshare = std::process::Command::new("unshare");
    let text = crate::support::spawn(unshare.args(UNSHARE.split(' ').skip(1)).args(command)).end().text();
    assert_eq!(
        Vec::from_iter(text.lines().filter(|line| line.starts_with("0100007F:"))),
        ["0100007F:1CE8"; 2]
    );
    assert_eq!(text.matches("\nserver: ").count(), 2, "{text}");
}

//! `send --shared`, and the receivers that come and go.

use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::Value;
use tidegate_testkit::{eventually, unique_shm};

use crate::support::{run, start};

/// Waits until the sender has written `records` and has `subscribers`.
fn await_sender(address: &str, records: u64, subscribers: usize) {
    eventually(|| {
        let stat = run(&format!("stat {address} --json"));
        let node: serde_json::Value = serde_json::from_slice(&stat.stdout).ok()?;
        let feed = &node["partitions"][0]["subpartitions"][0];
        (feed["records"] == records && feed["subscribers"].as_array()?.len() == subscribers).then_some(())
    });
}

#[test]
fn receivers_join_at_the_latest_or_the_oldest_record_and_with_none_the_input_runs_on() {
    start(&format!("send --shared --listen {}", unique_shm())).fed("nobody\n".repeat(2_000_000)).end().ok();

    let address = unique_shm();
    let mut sender = start(&format!("send --shared --format csv --listen {address}"));
    let mut input = sender.input();
    input.write_all(b"a,1\r\n").unwrap();
    await_sender(&address, 1, 0);
    let receivers =
        ["", "--from latest", "--from oldest"].map(|from| start(&format!("recv {address} {from}")));
    await_sender(&address, 1, 3);
    assert!(run(&format!("stat {address}")).text().contains("lag"));
    input.write_all(b"b,2\r\n").unwrap();
    drop(input);
    assert_eq!(receivers.map(|receiver| receiver.end().text()), ["b,2\r\n", "b,2\r\n", "a,1\r\nb,2\r\n"]);
    sender.end().ok();
}

#[test]
fn a_late_receiver_learns_the_format_after_the_streams_start_has_left_the_pool() {
    const RECORDS: u64 = 100_000;
    let address = unique_shm();
    let mut sender = start(&format!("send --shared --format nul --pool 64KiB --listen {address}"));
    let mut input = sender.input();
    input.write_all("early\0".repeat(RECORDS as usize).as_bytes()).unwrap();
    await_sender(&address, RECORDS, 0);
    let receiver = start(&format!("recv {address} --from record:{RECORDS}"));
    await_sender(&address, RECORDS, 1);
    input.write_all(b"late\0").unwrap();
    drop(input);
    assert_eq!(receiver.end().text(), "late\0");
    sender.end().ok();
}

#[test]
fn a_receiver_that_is_behind_skips_or_fails_as_it_has_chosen() {
    const LINES: u64 = 200_000;
    let address = unique_shm();
    let mut sender = start(&format!("send --shared --pool 64KiB --listen {address}"));
    let [skipping, failing] = ["skip", "fail"].map(|it| start(&format!("recv {address} --when-behind {it}")));
    await_sender(&address, 0, 2);
    [&skipping, &failing].into_iter().for_each(|receiver| receiver.signal(Signal::SIGSTOP));
    let mut input = sender.input();
    input.write_all("line\n".repeat(LINES as usize).as_bytes()).unwrap();
    drop(input);
    await_sender(&address, LINES, 2);
    [&skipping, &failing].into_iter().for_each(|receiver| receiver.signal(Signal::SIGCONT));

    failing.end().fails(1, "fell behind");
    let ended = skipping.end();
    let count = |line: &str| line.strip_prefix("skipped ")?.strip_suffix(" records")?.parse::<u64>().ok();
    let skipped: u64 = ended.stderr.lines().filter_map(count).sum();
    assert!(skipped > 0);
    assert_eq!(ended.text().lines().count() as u64 + skipped, LINES);
    sender.end().ok();
}

#[test]
fn a_receiver_that_waits_holds_the_sender_back_and_is_named() {
    const LINES: usize = 200_000;
    let address = unique_shm();
    let sender = start(&format!("send --shared --pool 64KiB --listen {address}"));
    let [quick, stopped] = ["", "--when-behind wait"].map(|it| start(&format!("recv {address} {it}")));
    await_sender(&address, 0, 2);
    stopped.signal(Signal::SIGSTOP);
    let sender = sender.fed("line\n".repeat(LINES));
    let series = |name: &str, pid: u32| {
        let labels = format!(r#"partition="lines",subpartition="0",subscriber="process {pid}""#);
        format!("tidegate_subscriber_{name}{{{labels}}}")
    };
    let holds = |pid, value| format!("{} {value}\n", series("holds_writer_back", pid));
    let page = eventually(|| {
        Some(run(&format!("stat {address} --prometheus")).text())
            .filter(|it| it.contains(&holds(stopped.pid(), 1)))
    });
    assert!(page.contains(&holds(quick.pid(), 0)), "{page}");
    let lag = page.lines().find_map(|line| line.strip_prefix(&series("lag_bytes", stopped.pid())));
    assert!(lag.is_some_and(|bytes| bytes != " 0"), "{page}");
    let named = format!("process {} (wait), holds the writer back", stopped.pid());
    eventually(|| run(&format!("stat {address}")).text().contains(&named).then_some(()));

    stopped.signal(Signal::SIGCONT);
    assert_eq!([quick, stopped].map(|receiver| receiver.end().text().lines().count()), [LINES; 2]);
    sender.end().ok();
}

#[test]
fn perf_measures_subscribers() {
    let text = run("perf throughput --shared --consumers 2 --transport tcp --seconds 0.05 --warmup 0").text();
    assert!(text.contains("each of 2 subscribers read"), "{text}");
    for test in ["throughput --consumers 3", "latency"] {
        let outcome = run(&format!("perf {test} --shared --seconds 0.05 --warmup 0 --json")).parse::<Value>();
        assert!(outcome["shared"] == true && outcome["records"].as_u64() > Some(0), "{outcome}");
    }
}

//! Real nodes' snapshots, with the waiting times set, drawn on a screen in memory.

use std::time::{Duration, Instant};

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use tidegate::Node;

use super::model::Model;
use super::view::View;
use super::watch::{FetchOutcome, Report, Snapshot};
use crate::node::unique_name;

fn start_node() -> Node {
    let address = format!("shm://{}", unique_name("top"));
    Node::builder().listen(address).start().unwrap()
}

/// Two snapshots a second apart, between which the writer waited for one subpartition.
fn watch(model: &mut Model, node: &Node, waited: Option<(usize, u64)>) {
    let (first, mut second) = (node.metrics(), node.metrics());
    if let Some((subpartition, milliseconds)) = waited {
        let partition = &mut second.partitions[0];
        partition.backpressured = Duration::from_millis(milliseconds);
        partition.subpartitions[subpartition].backpressured = partition.backpressured;
    }
    let now = Instant::now();
    for (taken, metrics) in [(now, first), (now + Duration::from_secs(1), second)] {
        model.update(Report {
            address: node.addresses()[0].to_string(),
            outcome: FetchOutcome::Snapshot(Snapshot::new("shm://", taken, metrics).into()),
        });
    }
}

fn screen(view: &mut View, model: &Model, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view.draw(frame, model)).unwrap();
    terminal.backend().to_string()
}

#[test]
fn blames_the_end_of_a_chain() {
    let [source, middle, sink] = [start_node(), start_node(), start_node()];
    let _raw = source.partition("raw").open().unwrap();
    let _parsed = middle.partition("parsed").subpartitions(2).open().unwrap();
    let gate = |node: &Node, name, from: &Node, partition, subpartition| {
        let gate = node.gate().name(name);
        gate.channel(&from.addresses()[0], partition, subpartition).open().unwrap()
    };
    let _gates = [
        gate(&middle, "parse", &source, "raw", 0),
        gate(&sink, "quick", &middle, "parsed", 0),
        gate(&sink, "store", &middle, "parsed", 1),
    ];
    let (mut model, mut view) = (Model::default(), View::default());
    watch(&mut model, &sink, None);
    assert!(screen(&mut view, &model, 80, 24).contains("No consumer holds"));
    watch(&mut model, &source, Some((0, 950)));
    watch(&mut model, &middle, None);
    assert!(screen(&mut view, &model, 80, 24).contains("Bottleneck: gate parse in"));
    watch(&mut model, &middle, Some((1, 600)));
    let text = screen(&mut view, &model, 80, 24);
    assert!(text.contains("Bottleneck: gate store in"), "{text}");
    assert!(text.contains("60% of the time, most at parsed[1]"), "{text}");
}

#[test]
fn shows_each_subscribers_lag_and_names_the_one_that_holds_the_writer_back() {
    let node = start_node();
    let mut feed = node.partition("feed").shared(true).pool_bytes(256 << 10).open().unwrap();
    let subscribe = |name, when_behind| {
        let gate = node.gate().name(name).channel(tidegate::Address::this_node(), "feed", 0);
        gate.starting_at(tidegate::Position::START).when_behind(when_behind).open().unwrap()
    };
    let mut gates = ["quick", "stuck", "brisk"].map(|name| subscribe(name, tidegate::WhenBehind::Wait));
    let other = start_node();
    let skipping =
        other.gate().channel(&node.addresses()[0], "feed", 0).when_behind(tidegate::WhenBehind::Skip);
    let _skipping = skipping.open().unwrap();
    while feed.metrics().subpartitions[0].subscribers.len() < 4 || feed.try_write(0, &[0; 1000]).is_ok() {}
    for index in [0, 2, 1] {
        while gates[index].metrics().channels[0].transport.is_none() {}
        while index != 1 && gates[index].try_next().is_ready() {}
    }
    let (mut model, mut view) = (Model::default(), View::default());
    watch(&mut model, &node, Some((0, 900)));
    let text = screen(&mut view, &model, 120, 30);
    let lags = Vec::from_iter(text.lines().filter(|line| line.contains("this node (wait)")));
    assert!(lags.len() == 3 && lags[0].contains("KiB") && lags[2].contains("0B"), "{text}");
    assert!(text.contains("(skip)") && text.contains("Bottleneck: gate stuck in"), "{text}");
}

#[test]
fn a_gate_keeps_its_own_rate_when_another_of_its_name_closes() {
    let (node, mut model, now) = (start_node(), Model::default(), Instant::now());
    let [first, _second] = ["a", "b"].map(|p| node.gate().name("g").unknown_channel(p, 0).open().unwrap());
    let mut before = node.metrics();
    drop(first);
    let mut after = node.metrics();
    (before.gates[1].channels[0].records, after.gates[0].channels[0].records) = (1000, 1005);
    for (taken, metrics) in [(now, before), (now + Duration::from_secs(1), after)] {
        let outcome = FetchOutcome::Snapshot(Snapshot::new("shm://", taken, metrics).into());
        model.update(Report { address: "node".into(), outcome });
    }
    assert_eq!(model.watched().next().unwrap().groups[0].flow.rates.unwrap().records, 5.0);
}

#[test]
fn names_the_channel_that_a_checkpoint_waits_for() {
    let node = start_node();
    let [mut early, _late] = ["early", "late"].map(|name| node.partition(name).open().unwrap());
    let here = tidegate::Address::this_node();
    let gate = node.gate().channel(&here, "early", 0).channel(&here, "late", 0).open().unwrap();
    let mut input = tidegate::Input::builder(gate).open().unwrap();
    early.emit(&tidegate::Event::Barrier(tidegate::Barrier::new(7, 0))).unwrap();
    while !input.is_aligning(0) {
        assert!(input.next_timeout(Duration::from_millis(1)).is_pending());
    }
    let mut model = Model::default();
    watch(&mut model, &node, None);
    let screen = screen(&mut View::default(), &model, 100, 24);
    let line = screen.lines().find(|line| line.contains("checkpoint 7 has waited")).expect(&screen);
    assert!(line.contains("s for channel 1, late[0]  "), "{line}");
}

#[test]
fn a_thousand_channels_fold_with_the_worst_on_top() {
    let node = start_node();
    let _wide = node.partition("wi\x1bde").subpartitions(1000).open().unwrap();
    let (mut model, mut view) = (Model::default(), View::default());
    watch(&mut model, &node, Some((777, 900)));
    let mut press = |key: KeyCode| {
        assert!(view.press(key.into()).is_continue());
        screen(&mut view, &model, 80, 24)
    };
    let folded = press(KeyCode::Down);
    assert!(folded.lines().nth(5).unwrap().contains("[777]"), "{folded}");
    assert!(folded.contains("994 more") && folded.contains(r"wi\u{1b}de"));
    assert!(press(KeyCode::Enter).contains("line 2 of 1002"));
    assert!(press(KeyCode::End).contains("[999]"));
    assert!(press(KeyCode::Enter).contains("line 2 of 9"));
    for (width, height) in [(1, 1), (20, 5), (300, 100)] {
        screen(&mut view, &model, width, height);
    }
}

#[test]
fn names_a_finished_partition_and_the_consumer_that_keeps_its_memory() {
    let node = start_node();
    let mut partition = node.partition("rows").open().unwrap();
    partition.write(0, b"kept").unwrap();
    let finish = partition.finish();
    let mut gate = node.gate().channel(tidegate::Address::this_node(), "rows", 0).open().unwrap();
    let kept = gate.next_message().unwrap();
    while gate.next().unwrap().is_some() {}
    finish.wait().unwrap();

    let (mut model, mut view) = (Model::default(), View::default());
    watch(&mut model, &node, None);
    let text = screen(&mut view, &model, 160, 24);
    for words in ["in finished partitions", "out rows (finished, ", "(keeps records)"] {
        assert!(text.contains(words), "{text}");
    }
    drop(kept);
    watch(&mut model, &node, None);
    assert!(!screen(&mut view, &model, 160, 24).contains("out rows"));
}

#[test]
fn names_the_gate_that_holds_the_most_credit() {
    let node = start_node();
    let gate = |name| node.gate().name(name).unknown_channel("rows", 0).open().unwrap();
    let _gates = [gate("quick"), gate("stuck")];
    let mut metrics = node.metrics();
    for (gate, bytes) in metrics.gates.iter_mut().zip([1 << 20, 3 << 20]) {
        gate.channels[0].borrowed_bytes = bytes;
    }
    let (mut model, mut view) = (Model::default(), View::default());
    model.update(Report {
        address: "node".into(),
        outcome: FetchOutcome::Snapshot(Snapshot::new("node", Instant::now(), metrics).into()),
    });
    screen(&mut view, &model, 160, 24);
    assert!(view.press(KeyCode::Down.into()).is_continue());
    let text = screen(&mut view, &model, 160, 24);
    let [one, four] = [1 << 20, 4 << 20].map(|bytes| crate::units::bytes(f64::from(bytes)));
    assert!(text.contains(&format!("credit {four}, most in gate stuck")), "{text}");
    assert!(text.contains(&format!("Gate quick. Channels: 1. Holds {one} of credit.")), "{text}");
}

#[test]
fn follows_backpressure_through_a_pipe() {
    let [source, reader, writer, sink] = ["source", "reader", "writer", "sink"].map(|name| {
        Node::builder().name(name).listen(format!("shm://{}", unique_name("top"))).start().unwrap()
    });
    let _partitions = [&source, &writer].map(|node| node.partition("lines").open().unwrap());
    let _gates = [(&reader, &source), (&sink, &writer)]
        .map(|(node, from)| node.gate().channel(&from.addresses()[0], "lines", 0).open().unwrap());
    let (mut model, mut view) = (Model::default(), View::default());
    for (node, waited) in
        [(&source, Some((0, 990))), (&reader, None), (&writer, Some((0, 900))), (&sink, None)]
    {
        watch(&mut model, node, waited);
    }
    assert!(screen(&mut view, &model, 80, 24).contains("Bottleneck: gate lines in reader"));
    for node in model.nodes.values_mut().flatten().map(|node| &mut node.snapshot) {
        node.local_pid = Some(if node.name == "writer" { 7 } else { 8 });
        node.downstream = if node.name == "reader" { vec![7] } else { vec![] };
    }
    assert!(screen(&mut view, &model, 80, 24).contains("Bottleneck: gate lines in sink"));
}

#[test]
fn shows_tls_compression_and_stored_partitions_and_totals_on_a_wide_screen() {
    let secure = || Node::builder().secret("a long enough secret").encrypt(true);
    let (node, folder) =
        (secure().listen("tcp://127.0.0.1:0").start().unwrap(), tempfile::tempdir().unwrap());
    let mut live = node.partition("live").compression(tidegate::Compression::Lz4).open().unwrap();
    live.write(0, b"tide").unwrap();
    node.partition("kept").store(folder.path()).open().unwrap().finish().wait().unwrap();
    let consumer = secure().start().unwrap();
    let mut gate = consumer.gate().channel(&node.addresses()[0], "live", 0).open().unwrap();
    assert!(gate.next_timeout(Duration::from_secs(60)).is_ready());

    let (mut model, mut view) = (Model::default(), View::default());
    watch(&mut model, &node, None);
    let [narrow, wide] = [80, 160].map(|width| screen(&mut view, &model, width, 24));
    for words in ["TLS", "tls+lz4", "stored kept: complete"] {
        assert!(narrow.contains(words), "{narrow}");
    }
    assert!(wide.contains("RECORDS") && !narrow.contains("RECORDS"), "{wide}");
}

//! One exchange between a worker and a coordinator: its flow control, errors and clean-up.

mod rig;
mod tls;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::arrow::error::ArrowError;
use datafusion::error::{DataFusionError, Result};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion_distributed::Worker;
use futures::{StreamExt, TryStreamExt, stream};
use tidegate::Node;
use tidegate_datafusion::TidegateService;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use rig::{BATCH_BYTES, BATCH_ROWS, Batches, Plan, Rig, Setup, batch, on_each_transport, schema};

fn keys(batches: &[RecordBatch]) -> impl Iterator<Item = i64> {
    let columns = batches.iter().map(|batch| batch.column(0).as_primitive::<Int64Type>());
    columns.flat_map(|column| column.values().iter().copied())
}

fn numbered(numbers: std::ops::Range<i64>) -> Batches {
    stream::iter(numbers).map(|number| Ok(batch(number))).boxed()
}

/// An output without an end, which counts its batches. It holds `count` until it is dropped.
fn endless(count: &Arc<AtomicI64>) -> Batches {
    let count = Arc::clone(count);
    stream::repeat_with(move || Ok(batch(count.fetch_add(1, Relaxed)))).boxed()
}

fn coalesced(rig: &Rig) -> Plan {
    Arc::new(CoalescePartitionsExec::new(Arc::clone(&rig.outputs)))
}

fn merged(rig: &Rig) -> Plan {
    let order = [PhysicalSortExpr::new_default(col("key", &schema()).unwrap())];
    Arc::new(SortPreservingMergeExec::new(order.into(), Arc::clone(&rig.outputs)))
}

async fn collect(rig: &Rig, plan: fn(&Rig) -> Plan) -> Result<Vec<RecordBatch>> {
    rig.execute(plan(rig)).0.try_collect().await
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

async fn until_all_is_freed(rig: &Rig, outputs: &Arc<AtomicI64>) {
    until(|| Arc::strong_count(outputs) == 1).await;
    until(|| rig.memory.reserved() == 0).await;
    for node in &rig.nodes {
        until(|| node.metrics().partitions.is_empty() && node.metrics().gates.is_empty()).await;
    }
    // A TCP connection keeps its buffers for the next query. A pool would be as much again.
    until(|| rig.nodes[0].metrics().used_bytes < 8 * BATCH_BYTES as u64).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn outputs_arrive_in_order_whether_long_short_or_empty() {
    on_each_transport(async |setup| {
        let no_rows = stream::iter([Ok(batch(0).slice(0, 0))]).boxed();
        let rig = Rig::start(setup, vec![numbered(1..200), no_rows, numbered(0..1), numbered(0..0)]);
        assert!(keys(&collect(&rig, merged).await.unwrap()).eq(0..200 * BATCH_ROWS));
    })
    .await;
}

#[tokio::test]
async fn many_outputs_share_a_small_budget_on_one_thread() {
    on_each_transport(async |setup| {
        let outputs = (0..64).map(|output| numbered(output..output + 1));
        // At their full size the pools alone would take all of it.
        let rig = Rig::start(Setup { budget_bytes: 32 << 20, ..setup }, outputs.collect());
        assert!(keys(&collect(&rig, merged).await.unwrap()).eq(0..64 * BATCH_ROWS));
    })
    .await;
}

/// Far more than a channel's pool and credit.
const HELD_BATCHES: i64 = 512;

/// A task whose one operator gives all of output 1 before any of output 0, and has no queue of its
/// own. The merge reads no more of output 1 until it has seen output 0.
///
/// The future feeds them, and gives the memory that was reserved when output 1 was complete.
fn entangled(setup: Setup) -> (Rig, impl Future<Output = Option<usize>>) {
    let ((first, firsts), (second, seconds)) = (mpsc::channel(1), mpsc::channel(1));
    let outputs = [firsts, seconds].map(|output| ReceiverStream::new(output).boxed());
    let rig = Rig::start(setup, outputs.into());
    let memory = Arc::clone(&rig.memory);
    let feed = async move {
        for number in 1..=HELD_BATCHES {
            second.send(Ok(batch(number))).await.ok()?;
        }
        let reserved_bytes = memory.reserved();
        first.send(Ok(batch(0))).await.ok()?;
        Some(reserved_bytes)
    };
    (rig, feed)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_output_queues_in_the_memory_pool_while_its_sibling_starves() {
    on_each_transport(async |setup| {
        let (rig, feed) = entangled(setup);
        let (answer, reserved_bytes) = tokio::join!(collect(&rig, merged), feed);
        assert!(keys(&answer.unwrap()).eq(0..(HELD_BATCHES + 1) * BATCH_ROWS));
        assert!(reserved_bytes.unwrap() > HELD_BATCHES as usize / 2 * BATCH_BYTES);
        assert_eq!(rig.memory.reserved(), 0);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_that_the_memory_pool_refuses_is_an_error_and_no_deadlock() {
    on_each_transport(async |setup| {
        let (rig, feed) = entangled(Setup { memory_bytes: 16 * BATCH_BYTES, ..setup });
        // The feed outlives the query, so that output 0 neither starts nor ends.
        let _feed = tokio::spawn(feed);
        let error = collect(&rig, merged).await.unwrap_err();
        let DataFusionError::ResourcesExhausted(text) = error.find_root() else {
            panic!("{error}");
        };
        assert!(text.contains("TidegateBacklog"), "{text}");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stalled_consumer_holds_its_producer_back_and_cancelling_frees_everything() {
    on_each_transport(async |setup| {
        let count = Arc::default();
        let rig = Rig::start(setup, vec![endless(&count), endless(&count)]);
        let (mut batches, _plan) = rig.execute(coalesced(&rig));
        batches.next().await.unwrap().unwrap();
        // Ten times as long as it takes an output to count as starved.
        tokio::time::sleep(Duration::from_millis(500)).await;
        assert!(count.load(Relaxed) < HELD_BATCHES);
        assert_eq!(rig.memory.reserved(), 0);
        drop(batches);
        until_all_is_freed(&rig, &count).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_frees_everything() {
    on_each_transport(async |setup| {
        let count = Arc::default();
        let silent = stream::pending().chain(endless(&count)).boxed();
        let rig = Rig::start(setup, vec![endless(&count), endless(&count), silent]);
        let limit = GlobalLimitExec::new(coalesced(&rig), 0, Some(100_000));
        let (batches, _plan) = rig.execute(Arc::new(limit));
        assert_eq!(keys(&batches.try_collect::<Vec<_>>().await.unwrap()).count(), 100_000);
        until_all_is_freed(&rig, &count).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_output_that_the_plan_never_reads_ends_with_the_query() {
    on_each_transport(async |setup| {
        let count = Arc::default();
        let rig = Rig::start(setup, vec![numbered(0..50), endless(&count), numbered(0..1)]);
        // With nothing above the outputs, only the first is executed.
        let (batches, _plan) = rig.execute(Arc::clone(&rig.outputs));
        assert!(keys(&batches.try_collect::<Vec<_>>().await.unwrap()).eq(0..50 * BATCH_ROWS));
        until_all_is_freed(&rig, &count).await;
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_workers_error_reaches_the_query_as_that_error() {
    let errors: [fn() -> DataFusionError; 6] = [
        || DataFusionError::Execution("the tide\nturned".into()),
        || DataFusionError::ResourcesExhausted("full".into()).context("inner").context("outer"),
        || ArrowError::DivideByZero.into(),
        || ArrowError::CastError("é".repeat(20_000)).into(),
        || std::io::Error::other("no disk").into(),
        || DataFusionError::External("foreign".into()),
    ];
    on_each_transport(async |setup| {
        for (error, batches_before) in errors.into_iter().zip([0, 30].into_iter().cycle()) {
            let count = Arc::default();
            let failing = numbered(0..batches_before).chain(stream::iter([Err(error())]));
            let rig = Rig::start(setup, vec![failing.boxed(), endless(&count)]);
            let (batches, _plan) = rig.execute(coalesced(&rig));
            let received = batches.try_for_each(async |_| Ok(())).await.unwrap_err();
            assert_eq!(format!("{received:?}"), format!("{:?}", error()));
            until_all_is_freed(&rig, &count).await;
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panic_in_a_task_is_an_error_and_no_short_answer() {
    on_each_transport(async |setup| {
        let panics = stream::repeat_with(|| panic!("a bug in an operator"));
        let rig = Rig::start(setup, vec![numbered(0..3).chain(panics).boxed()]);
        let error = collect(&rig, coalesced).await.unwrap_err().to_string();
        assert!(error.contains("a task panicked: a bug in an operator"), "{error}");
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_that_is_not_set_up_is_named_as_the_cause() {
    on_each_transport(async |setup| {
        let rig = Rig::start(Setup { serves_tidegate: false, ..setup }, vec![numbered(0..1)]);
        let error = collect(&rig, coalesced).await.unwrap_err().to_string();
        assert!(error.contains("add a TidegateService"), "{error}");
    })
    .await;
    let deaf = Node::builder().start().unwrap();
    let error = TidegateService::new(&deaf, &Worker::default()).err().unwrap();
    assert!(error.to_string().contains("must listen"), "{error}");
}

//! Three worker processes on TPC-H data.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion_distributed::DistributedExt;
use futures::{StreamExt, TryStreamExt};
use tidegate_tpch::cluster::Cluster;
use tidegate_tpch::data::Data;
use tidegate_tpch::queries;
use tidegate_tpch::transport::Transport;
use tokio::process::Command;
use tokio::time::timeout;

const PROGRAM: &str = env!("CARGO_BIN_EXE_tidegate-tpch");
const DATA_DIRECTORY: &str = env!("CARGO_TARGET_TMPDIR");
const SCALE: f64 = 0.01;
const DEADLINE: Duration = Duration::from_secs(600);

static DATA: LazyLock<Data> = LazyLock::new(|| Data::open(Path::new(DATA_DIRECTORY), SCALE).unwrap());

/// Runs the command. Gives its output if it succeeds, and its complaint if not.
async fn command(arguments: &[&str]) -> Result<String, String> {
    let scale = DATA.scale().to_string();
    let mut command = Command::new(PROGRAM);
    command.args(arguments).args(["--scale", &scale, "--data", DATA_DIRECTORY]);
    let output = timeout(DEADLINE, command.kill_on_drop(true).output()).await;
    let output = output.unwrap().unwrap();
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[tokio::test]
async fn all_queries_give_the_rows_of_one_process_over_both_transports() {
    let output = command(&["check"]).await.unwrap();
    assert_eq!(output.matches("shm: query").count(), 22, "{output}");
    assert_eq!(output.matches("tcp: query").count(), 22, "{output}");
    assert!(!output.contains("(0)"), "an empty answer shows little:\n{output}");
}

#[tokio::test]
async fn the_comparison_notices_a_missing_or_different_row() {
    let context = DATA.single_process().await.unwrap();
    let rows = async |sql| context.sql(sql).await.unwrap().collect().await.unwrap();
    let expected = rows("values (1), (2)").await;
    assert_eq!(queries::compare(&expected, &expected).unwrap(), 2);
    assert!(queries::compare(&rows("values (1)").await, &expected).is_err());
    assert!(queries::compare(&rows("values (2), (1)").await, &expected).is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_take_the_transport_that_was_chosen() {
    for (transport, used, unused) in [(Transport::Shm, "local", "tcp"), (Transport::Tcp, "tcp", "local")] {
        let cluster = Cluster::start(Path::new(PROGRAM), transport, None).unwrap();
        let context = cluster.context(&DATA).await.unwrap();
        let sql = "explain analyze select l_partkey, count(*) from lineitem group by 1";
        let plan = timeout(DEADLINE, context.sql(sql).await.unwrap().collect()).await;
        let plan = pretty_format_batches(&plan.unwrap().unwrap()).unwrap().to_string();
        let shuffle = plan.lines().find(|line| line.contains("NetworkShuffleExec"));
        let shuffle = shuffle.expect(&plan);
        assert!(shuffle.contains(&format!("tidegate_{unused}_bytes=0.0 B")), "{shuffle}");
        assert!(!shuffle.contains(&format!("tidegate_{used}_bytes=0.0 B")), "{shuffle}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn killing_a_worker_mid_query_gives_an_error() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let mut cluster = Cluster::start(Path::new(PROGRAM), transport, None).unwrap();
        let context = cluster.context(&DATA).await.unwrap();
        // Some millions of rows, so that no worker can have sent all of its own.
        let sql = "select a.l_comment, b.l_comment from lineitem a \
                   join lineitem b on a.l_partkey = b.l_partkey";
        let query = context.sql(sql).await.unwrap();
        let mut batches = query.execute_stream().await.unwrap();
        timeout(DEADLINE, batches.next()).await.unwrap().unwrap().unwrap();

        cluster.kill(1).unwrap();
        let rest = timeout(DEADLINE, batches.try_for_each(async |_| Ok(()))).await;
        let error = rest.unwrap().unwrap_err().to_string();
        assert!(error.contains("reading from the worker at"), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_refuses_a_session_without_the_clusters_secret() {
    let cluster = Cluster::start(Path::new(PROGRAM), Transport::Flight, None).unwrap();
    let mut context = cluster.context(&DATA).await.unwrap();
    context.set_distributed_passthrough_headers(Default::default()).unwrap();
    let query = context.sql("select l_partkey, count(*) from lineitem group by 1").await.unwrap();
    let error = timeout(DEADLINE, query.collect()).await.unwrap().unwrap_err().to_string();
    assert!(error.contains("lacks the cluster's secret"), "{error}");
}

#[tokio::test]
async fn the_sql_command_prints_rows_or_the_workers_error() {
    let output = command(&["sql", "select count(distinct l_orderkey) from lineitem"]).await;
    assert!(output.unwrap().contains("| 15000 "));
    let output = command(&["sql", "select max(1 / (l_linenumber - 1)) from lineitem"]).await;
    assert!(output.unwrap_err().contains("Divide by zero"));
}

#[tokio::test]
async fn the_shuffle_benchmark_moves_every_row_over_every_transport() {
    let output = command(&["bench", "--suite", "shuffle", "--rounds", "1"]).await.unwrap();
    for transport in ["shm", "tcp", "flight", "flight-lz4"] {
        assert_eq!(output.matches(&format!("| {transport} |")).count(), 2, "{output}");
    }
}

//! Plans that do nothing but move `lineitem`, which the workers already hold in memory.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result as DataFusionResult;
use datafusion::execution::context::QueryPlanner;
use datafusion::functions_aggregate::{count::count_udaf, sum::sum_udaf};
use datafusion::logical_expr::LogicalPlan;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};
use datafusion::prelude::SessionContext;
use datafusion_distributed::{
    DistributedExt, NetworkBoundaryExt, NetworkCoalesceExec, NetworkShuffleExec, RouteTasksEvent,
    RouteTasksEventResponse, SessionStateBuilderExt, WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse,
    WorkerPlanRewriteHandler,
};
use tpchgen_arrow::LineItemArrow;

use crate::cluster::Cluster;
use crate::layout::{PARTITIONS, WORKERS};

/// DataFusion's default.
const BATCH_ROWS: usize = 8192;

/// How the rows move.
#[derive(Clone, Copy, Debug)]
pub enum Shuffle {
    /// Each worker sends its whole share to the next one. No operator touches the rows.
    Relay,
    /// Each worker also splits its share by the hash of `l_orderkey`, and keeps a third.
    Hash,
}

/// The number of rows and the sum of their `l_orderkey`, which show that all have arrived.
#[derive(Debug, PartialEq, Eq)]
pub struct Totals(i64, i64);

impl Totals {
    /// The totals of `lineitem`, by an ordinary query in `context`.
    pub async fn expected(context: &SessionContext) -> Result<Self> {
        let query = context.sql("select count(*), sum(l_orderkey) from lineitem");
        Ok(Self::add_up(&query.await?.collect().await?))
    }

    fn add_up(batches: &[RecordBatch]) -> Self {
        let total = |column| {
            let columns = batches.iter().map(|batch| batch.column(column));
            let values = columns.flat_map(|column| column.as_primitive::<Int64Type>());
            values.flatten().fold(0, i64::wrapping_add)
        };
        Self(total(0), total(1))
    }
}

impl Shuffle {
    /// Runs on a cluster whose workers hold `lineitem`.
    pub async fn run(self, cluster: &Cluster) -> Result<Totals> {
        let urls = cluster.urls().to_vec();
        let route = move |event: RouteTasksEvent| {
            let receives = event.plan.exists(|plan| Ok(plan.is_network_boundary()));
            Some(receives.map(|receives| {
                let mut urls = urls.clone();
                urls.rotate_left(usize::from(receives));
                RouteTasksEventResponse::new(urls)
            }))
        };
        let session = cluster.session()?.with_query_planner(Arc::new(self));
        let session = session.with_distributed_planner();
        let session = session.with_distributed_route_tasks_handler(route);
        let query = SessionContext::from(session.build()).read_empty()?;
        Ok(Totals::add_up(&query.collect().await?))
    }
}

/// Gives the shuffle's plan for any query: written as SQL, the optimiser would remove the shuffle.
#[async_trait]
impl QueryPlanner for Shuffle {
    async fn create_physical_plan(
        &self,
        _: &LogicalPlan,
        _: &dyn Session,
    ) -> DataFusionResult<Arc<dyn ExecutionPlan>> {
        let schema = LineItemArrow::schema_ref();
        let key = col("l_orderkey", &schema)?;
        let table = Arc::new(EmptyExec::new(Arc::clone(&schema)).with_partitions(PARTITIONS));
        let moved: Arc<dyn ExecutionPlan> = match self {
            Self::Relay => Arc::new(NetworkCoalesceExec::try_new(table, WORKERS, WORKERS)?),
            Self::Hash => {
                let by_key = Partitioning::Hash(vec![Arc::clone(&key)], PARTITIONS);
                let split = Arc::new(RepartitionExec::try_new(table, by_key)?);
                Arc::new(NetworkShuffleExec::try_new(split, WORKERS)?)
            }
        };
        let aggregates = [count_udaf(), sum_udaf()].into_iter().map(|function| {
            let name = function.name().to_owned();
            let aggregate = AggregateExprBuilder::new(function, vec![Arc::clone(&key)]);
            let aggregate = aggregate.schema(Arc::clone(&schema)).alias(name);
            aggregate.build().map(Arc::new)
        });
        let totals = Arc::new(AggregateExec::try_new(
            AggregateMode::Partial,
            PhysicalGroupBy::default(),
            aggregates.collect::<DataFusionResult<_>>()?,
            vec![None, None],
            moved,
            schema,
        )?);
        let gathered = Arc::new(NetworkCoalesceExec::try_new(totals, WORKERS, 1)?);
        Ok(Arc::new(CoalescePartitionsExec::new(gathered)))
    }
}

/// A worker's share of `lineitem`. It takes the place of the empty table in a shuffle's plan.
#[derive(Clone)]
pub(crate) struct Resident(Arc<Vec<Vec<RecordBatch>>>);

impl Resident {
    /// Loads each file as a partition.
    pub(crate) fn load(files: &[PathBuf]) -> Result<Option<Self>> {
        let partitions = files.iter().map(|file| {
            let batches = ParquetRecordBatchReader::try_new(File::open(file)?, BATCH_ROWS)?;
            batches.map(|batch| own_strings(&batch?)).collect()
        });
        let partitions = partitions.collect::<Result<Vec<_>>>()?;
        Ok((!files.is_empty()).then(|| Self(Arc::new(partitions))))
    }
}

/// Compacts string views. A batch from Parquet points into whole pages, and the benchmark should
/// move batches like an operator's, which hold only their own strings.
fn own_strings(batch: &RecordBatch) -> Result<RecordBatch> {
    let columns = batch.columns().iter().map(|column| match column.as_string_view_opt() {
        Some(strings) => Arc::new(strings.gc()) as ArrayRef,
        None => Arc::clone(column),
    });
    Ok(RecordBatch::try_new(LineItemArrow::schema_ref(), columns.collect())?)
}

impl WorkerPlanRewriteHandler for Resident {
    fn rewrite_worker_plan(
        &self,
        event: WorkerPlanRewriteEvent,
    ) -> DataFusionResult<WorkerPlanRewriteEventResponse> {
        let plan = event.plan.transform_up(|plan| {
            if !plan.is::<EmptyExec>() {
                return Ok(Transformed::no(plan));
            }
            let table = MemorySourceConfig::try_new_exec(&self.0, plan.schema(), None)?;
            Ok(Transformed::yes(table as _))
        })?;
        Ok(WorkerPlanRewriteEventResponse::new(plan.data))
    }
}

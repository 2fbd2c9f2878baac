//! The TPC-H tables, generated as Parquet files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use datafusion::arrow::array::RecordBatchReader;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use tpchgen::generators as rows;
use tpchgen_arrow as batches;

use crate::layout::{PARTITIONS, WORKERS};

/// A large table has a file for each partition of each worker.
const PARTS: usize = WORKERS * PARTITIONS;
/// Smaller scales leave too few suppliers to generate `partsupp`.
const SCALES: std::ops::RangeInclusive<f64> = 0.001..=1000.0;

type Generate = fn(f64, i32, i32) -> Box<dyn RecordBatchReader>;

macro_rules! generator {
    ($batches:ident, $rows:ident) => {
        |scale, part, parts| Box::new(batches::$batches::new(rows::$rows::new(scale, part, parts)))
    };
}

const TABLES: [(&str, usize, Generate); 8] = [
    ("nation", 1, generator!(NationArrow, NationGenerator)),
    ("region", 1, generator!(RegionArrow, RegionGenerator)),
    ("supplier", 1, generator!(SupplierArrow, SupplierGenerator)),
    ("part", PARTS, generator!(PartArrow, PartGenerator)),
    ("partsupp", PARTS, generator!(PartSuppArrow, PartSuppGenerator)),
    ("customer", PARTS, generator!(CustomerArrow, CustomerGenerator)),
    ("orders", PARTS, generator!(OrderArrow, OrderGenerator)),
    ("lineitem", PARTS, generator!(LineItemArrow, LineItemGenerator)),
];

/// The eight tables at one scale factor.
pub struct Data {
    directory: PathBuf,
    scale: f64,
}

impl Data {
    /// Finds the tables under `parent`, and generates them there if they are missing.
    pub fn open(parent: &Path, scale: f64) -> Result<Self> {
        ensure!(SCALES.contains(&scale), "the scale factor {scale} is not in {SCALES:?}");
        let directory = std::path::absolute(parent)?.join(format!("tpch-{scale}"));
        if !directory.exists() {
            generate(parent, &directory, scale)
                .with_context(|| format!("cannot generate {}", directory.display()))?;
        }
        Ok(Self { directory, scale })
    }

    /// The scale factor.
    pub fn scale(&self) -> f64 {
        self.scale
    }

    /// One worker's share of the `lineitem` files.
    pub fn lineitem_files(&self, worker: usize) -> impl Iterator<Item = PathBuf> {
        let parts = worker * PARTITIONS..(worker + 1) * PARTITIONS;
        parts.map(|part| part_file(&self.directory.join("lineitem"), part))
    }

    /// Registers every table in `context`.
    pub async fn register(&self, context: &SessionContext) -> Result<()> {
        for (table, ..) in TABLES {
            let url = url::Url::from_directory_path(self.directory.join(table));
            let url = url.expect("the directory is absolute");
            let options = ParquetReadOptions::default();
            context.register_parquet(table, url, options).await?;
        }
        Ok(())
    }

    /// Plain DataFusion in this process, which gives the rows to expect.
    pub async fn single_process(&self) -> Result<SessionContext> {
        let context = SessionContext::new_with_config(session_config());
        self.register(&context).await?;
        Ok(context)
    }
}

/// With decimal literals every sum is exact, so answers do not depend on the order of rows.
pub fn session_config() -> SessionConfig {
    SessionConfig::new()
        .with_target_partitions(PARTITIONS)
        .set_bool("datafusion.sql_parser.parse_float_as_decimal", true)
}

/// The directory appears only once it is complete.
fn generate(parent: &Path, directory: &Path, scale: f64) -> Result<()> {
    fs::create_dir_all(parent)?;
    let draft = tempfile::tempdir_in(parent)?;
    for (table, parts, generate) in TABLES {
        let table = draft.path().join(table);
        fs::create_dir(&table)?;
        std::thread::scope(|scope| {
            let write = |part| {
                let file = part_file(&table, part);
                scope.spawn(move || write_file(&file, generate(scale, part as i32 + 1, parts as i32)))
            };
            let writers: Vec<_> = (0..parts).map(write).collect();
            (writers.into_iter()).try_for_each(|writer| writer.join().expect("a generator panicked"))
        })?;
    }
    match fs::rename(draft.path(), directory) {
        // Another process has generated the same tables meanwhile.
        Err(_) if directory.is_dir() => Ok(()),
        renamed => Ok(renamed?),
    }
}

fn write_file(path: &Path, batches: Box<dyn RecordBatchReader>) -> Result<()> {
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
    let file = File::create(path)?;
    let mut writer = ArrowWriter::try_new(file, batches.schema(), Some(properties.build()))?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(())
}

fn part_file(table: &Path, part: usize) -> PathBuf {
    table.join(format!("{part}.parquet"))
}

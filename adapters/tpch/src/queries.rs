//! The 22 queries: the generator's templates, filled with the specification's validation values.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::prelude::SessionContext;

/// The queries' numbers.
pub const NUMBERS: RangeInclusive<usize> = 1..=22;

/// Each query's parameters, separated by `|`, and what follows its `order by`.
const FILLINGS: [(&str, &str); 22] = [
    ("90", ""),
    ("15|BRASS|EUROPE", " limit 100"),
    ("BUILDING|1995-03-15", " limit 10"),
    ("1993-07-01", ""),
    ("ASIA|1994-01-01", ""),
    ("1994-01-01|0.06|24", ""),
    ("FRANCE|GERMANY", ""),
    ("BRAZIL|AMERICA|ECONOMY ANODIZED STEEL", ""),
    ("green", ""),
    ("1993-10-01", " limit 20"),
    // Values tie in this query. The second key gives its rows one order to compare.
    ("GERMANY|{fraction}", ", ps_partkey"),
    ("MAIL|SHIP|1994-01-01", ""),
    ("special|requests", ""),
    ("1995-09-01", ""),
    ("1996-01-01", ""),
    ("Brand#45|MEDIUM POLISHED|49|14|23|45|19|3|36|9", ""),
    ("Brand#23|MED BOX", ""),
    ("300", " limit 100"),
    ("Brand#12|Brand#23|Brand#34|1|10|20", ""),
    ("forest|1994-01-01|CANADA", ""),
    ("SAUDI ARABIA", " limit 100"),
    ("13|31|23|29|30|18|17", ""),
];

/// Runs one of the [`NUMBERS`].
pub async fn run(context: &SessionContext, number: usize, scale: f64) -> Result<Vec<RecordBatch>> {
    let mut answer = Vec::new();
    // Query 15 is three statements, of which only the second has rows.
    for statement in text(number, scale)?.split(';') {
        let batches = async { context.sql(statement).await?.collect().await };
        answer.extend(batches.await.with_context(|| format!("query {number} failed"))?);
    }
    Ok(answer)
}

fn text(number: usize, scale: f64) -> Result<String> {
    ensure!(NUMBERS.contains(&number), "there is no query {number}");
    let template = tpchgen::q_and_a::queries::query(number as i32).context("no template")?;
    let (parameters, tail) = FILLINGS[number - 1];
    let parameters = parameters.replace("{fraction}", &format!("{:.10}", 0.0001 / scale));
    let parameters: Vec<_> = parameters.split('|').collect();
    // DataFusion takes no precision on an interval.
    let mut text = template.replace("day (3)", "day").replace(":s", "0");
    // Replace the highest numbers first, or `:1` would match the start of `:10`.
    for (index, parameter) in parameters.iter().enumerate().rev() {
        text = text.replace(&format!(":{}", index + 1), parameter);
    }
    Ok(format!("{}{tail}", text.trim_end().trim_end_matches(';')))
}

/// Fails unless both have the same rows in the same order. Returns how many there are.
pub fn compare(answer: &[RecordBatch], expected: &[RecordBatch]) -> Result<usize> {
    let (answer, expected) = (rows(answer)?, rows(expected)?);
    let (count, expected_count) = (answer.len(), expected.len());
    ensure!(count == expected_count, "{count} rows, but one process gives {expected_count}");
    for (index, (row, expected)) in answer.iter().zip(&expected).enumerate() {
        if row != expected {
            bail!("row {index} is {row:?}, but one process gives {expected:?}");
        }
    }
    Ok(count)
}

fn rows(batches: &[RecordBatch]) -> Result<Vec<Vec<String>>> {
    let rows = batches.iter().flat_map(|batch| {
        (0..batch.num_rows()).map(move |row| {
            let values = batch.columns().iter();
            values.map(|column| Ok(array_value_to_string(column, row)?)).collect()
        })
    });
    rows.collect()
}

//! Results on standard output.

use std::io::{self, Write};

use anyhow::{Context, Result};

pub const WRITE_FAILED: &str = "cannot write to standard output";

/// Unlike `print!`, this does not panic when the reader has gone.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).context(WRITE_FAILED)
}

/// Text from elsewhere, with whatever a terminal would act on spelled out.
pub fn printable(text: &str) -> String {
    tidegate::Escaped(text).to_string()
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| printable(&value.to_string()))
}

/// Lines up `rows` under `header`: the first `text_columns` to the left, the rest to the right.
pub fn render<const N: usize>(
    header: [&str; N],
    text_columns: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut lines = vec![header.map(String::from)];
    lines.extend(rows);
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = lines.iter().map(|line| line[column].chars().count());
        widths.max().unwrap_or(0)
    });
    let mut text = String::new();
    for line in &lines {
        for (column, (cell, width)) in line.iter().zip(widths).enumerate() {
            text += &if column < text_columns {
                format!("{cell:<width$}  ")
            } else {
                format!("{cell:>width$}  ")
            };
        }
        text.truncate(text.trim_end().len());
        text.push('\n');
    }
    text
}

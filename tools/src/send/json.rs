//! Finds the key of a JSON line.

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use crate::failure::listed;
use crate::units::without_bom;

/// A member's name, or a JSON pointer if it starts with a slash. `None` takes the whole value.
pub struct JsonKey(Option<String>);

impl JsonKey {
    pub fn new(member: Option<String>) -> Self {
        Self(member)
    }

    /// Equal values give equal keys, however they are spelled.
    pub fn of(&self, line: &[u8]) -> Result<String> {
        let line = without_bom(line).trim_ascii();
        if line.is_empty() {
            return Ok(String::new());
        }
        let text = str::from_utf8(line).context("JSON must be UTF-8; convert the input with iconv")?;
        let value: Value = serde_json::from_str(text).map_err(|error| {
            let (whole, column) = (error.to_string(), error.column());
            let cause = whole.split(" at line ").next().unwrap_or_default();
            anyhow!("not one JSON value ({cause} at column {column}); `jq -c` puts each on a line of its own")
        })?;
        let Some(member) = &self.0 else { return Ok(key_text(&value)) };
        let key = if member.starts_with('/') { value.pointer(member) } else { value.get(member) };
        key.map(key_text).ok_or_else(|| match &value {
            Value::Object(members) => {
                let names = listed(members.keys());
                anyhow!(
                    "no member {member:?}, only {names:?}; name a nested one by a pointer such as /user/id"
                )
            }
            _ => anyhow!("no member {member:?}, as this is no object; `jq -c '.[]'` makes lines of an array"),
        })
    }
}

fn key_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        // This prints 7.0 and 7e0 as 7, and the sum turns a negative zero into zero.
        Value::Number(number) if number.is_f64() => (number.as_f64().unwrap_or_default() + 0.0).to_string(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(key_text)).join(",")),
        Value::Object(members) => {
            let mut parts =
                Vec::from_iter(members.iter().map(|(name, it)| format!("{name}:{}", key_text(it))));
            parts.sort_unstable();
            format!("{{{}}}", parts.join(","))
        }
        other => other.to_string(),
    }
}

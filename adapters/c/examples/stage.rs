//! The Rust stage of `tests/test_languages.py`. It checks that C sent each key where Rust would have,
//! and passes records and barriers on by key.
//!
//! Usage: `stage SOURCE_ADDRESS LISTEN_ADDRESS`. It prints where it listens.

use std::error::Error;

use tidegate::{Input, InputItem, KeyGroups, Node};

const SOURCE_SUBPARTITIONS: usize = 2;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, source, listen] = &Vec::from_iter(std::env::args())[..] else {
        return Err("two addresses".into());
    };
    let node = Node::builder().listen(listen.as_str()).start()?;
    println!("{}", node.addresses()[0]);
    let gate = (0..SOURCE_SUBPARTITIONS)
        .fold(node.gate(), |gate, index| gate.channel(source.as_str(), "source", index));
    let mut input = Input::builder(gate.open()?).open()?;
    let mut out = node.partition("stage").subpartitions(3).open()?;
    let source_groups = KeyGroups::new(SOURCE_SUBPARTITIONS)?;
    while let Some(item) = input.next()? {
        match item {
            InputItem::Records(records) => {
                for record in &records {
                    let key = i64::from_le_bytes(record.try_into()?);
                    assert_eq!(source_groups.subpartition(key), records.channel());
                    out.write_keyed(key, record)?;
                }
            }
            InputItem::Event(event) => event.downstream().map_or(Ok(()), |event| out.emit(&event))?,
        }
    }
    Ok(out.finish().wait()?)
}

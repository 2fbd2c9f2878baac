//! The same program on plain sockets: each record follows its length, through the standard library's
//! buffers. All channels share one connection and have no flow control of their own.

use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use tidegate::KeyGroups;

use crate::Options;
use crate::work::{self, KEYED_CHANNELS};

/// As large as one of Tidegate's buffers.
const BUFFER_BYTES: usize = 128 << 10;

fn stream(options: &Options, to: impl Write + Send, from: impl Read) -> Result<(u64, f64)> {
    let groups = KeyGroups::new(KEYED_CHANNELS)?;
    work::run(
        options,
        |source| {
            let mut to = BufWriter::with_capacity(BUFFER_BYTES, to);
            while let Some((number, record)) = source.next() {
                let channel = if options.keyed { groups.subpartition(number) } else { 0 };
                to.write_all(&((record.len() * KEYED_CHANNELS + channel) as u32).to_le_bytes())?;
                to.write_all(record)?;
                if options.keyed {
                    to.write_all(&number.to_le_bytes())?;
                }
            }
            Ok(to.flush()?)
        },
        |sink| {
            let (mut from, mut header, mut body) =
                (BufReader::with_capacity(BUFFER_BYTES, from), [0; 4], Vec::new());
            while !from.fill_buf()?.is_empty() {
                from.read_exact(&mut header)?;
                let header = u32::from_le_bytes(header) as usize;
                let len = header / KEYED_CHANNELS;
                let framed_len = len + if options.keyed { 8 } else { 0 };
                body.resize(body.len().max(framed_len), 0);
                from.read_exact(&mut body[..framed_len])?;
                sink.check(header % KEYED_CHANNELS, &body[..len])?;
            }
            Ok(())
        },
    )
}

pub fn measure(options: &Options) -> Result<(u64, f64)> {
    if options.shm {
        let (to, from) = UnixStream::pair()?;
        return stream(options, to, from);
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let to = TcpStream::connect(listener.local_addr()?)?;
    stream(options, to, listener.accept()?.0)
}

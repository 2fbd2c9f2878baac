//! Carries packets between two tun devices, and holds each one back for half of a round trip.
//!
//! `relay MILLISECONDS` takes the devices as its standard input and output, which `harness/` opens
//! without blocking. It runs until it is killed, and loses no packet.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::unistd::{read, write};

/// The largest IP packet, and room for the device's header.
const PACKET_BYTES: usize = (64 << 10) + 64;
/// Packets on their way in one direction. More wait in the device's own queue.
const MOST_PACKETS: usize = 8192;
/// Packets read at once, before those that are due get their turn.
const BURST_PACKETS: usize = 8;

struct Direction<'a> {
    from: BorrowedFd<'a>,
    to: BorrowedFd<'a>,
    /// When each packet is due, its buffer and its length.
    packets: VecDeque<(Instant, Vec<u8>, usize)>,
    spare: Vec<Vec<u8>>,
}

impl<'a> Direction<'a> {
    fn new(from: BorrowedFd<'a>, to: BorrowedFd<'a>) -> Self {
        Self { from, to, packets: VecDeque::new(), spare: Vec::new() }
    }

    fn interest(&self) -> PollFd<'a> {
        let has_room = self.packets.len() < MOST_PACKETS;
        PollFd::new(self.from, if has_room { PollFlags::POLLIN } else { PollFlags::empty() })
    }

    fn take(&mut self, delay: Duration) -> Result<()> {
        for _ in 0..BURST_PACKETS.min(MOST_PACKETS - self.packets.len()) {
            let mut buffer = self.spare.pop().unwrap_or_else(|| vec![0; PACKET_BYTES]);
            match read(self.from, &mut buffer) {
                Ok(len) => self.packets.push_back((Instant::now() + delay, buffer, len)),
                Err(Errno::EAGAIN) => {
                    self.spare.push(buffer);
                    break;
                }
                Err(error) => return Err(error).context("cannot read a packet"),
            }
        }
        Ok(())
    }

    /// Passes on what is due, and says when more will be.
    fn deliver(&mut self) -> Result<Option<Instant>> {
        let now = Instant::now();
        while let Some((_, buffer, len)) = self.packets.pop_front_if(|(due, ..)| *due <= now) {
            write(self.to, &buffer[..len]).context("cannot write a packet")?;
            self.spare.push(buffer);
        }
        Ok(self.packets.front().map(|(due, ..)| *due))
    }
}

fn main() -> Result<()> {
    let milliseconds: f64 =
        std::env::args().nth(1).context("give the round trip in milliseconds")?.parse()?;
    let delay = Duration::try_from_secs_f64(milliseconds / 2000.0)?;
    nix::sys::prctl::set_timerslack(1)?;
    let (near, far) = (std::io::stdin(), std::io::stdout());
    let mut ways = [Direction::new(near.as_fd(), far.as_fd()), Direction::new(far.as_fd(), near.as_fd())];
    loop {
        let due = [ways[0].deliver()?, ways[1].deliver()?].into_iter().flatten().min();
        let wait = due.map(|due| due.saturating_duration_since(Instant::now()).into());
        let mut devices = ways.each_ref().map(Direction::interest);
        ppoll(&mut devices, wait, None)?;
        for (way, device) in ways.iter_mut().zip(devices) {
            if device.any() == Some(true) {
                way.take(delay)?;
            }
        }
    }
}

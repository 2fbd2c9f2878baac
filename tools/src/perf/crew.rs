//! Starts the workers of one test, sends them requests and collects their replies.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail};
use tidegate::Node;

use super::protocol::{Introduction, Reply, Request};
use super::remote::{Server, Visit};

/// Longer than the library's own timeouts, so that its errors come first.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

enum Worker {
    Process(Child),
    Remote(Visit),
}

/// The workers of one test. Dropping it kills the local ones.
pub struct Crew {
    workers: Vec<Worker>,
    sender: Sender<(usize, Reply)>,
    replies: Receiver<(usize, Reply)>,
}

impl Crew {
    pub fn new() -> Self {
        let (sender, replies) = mpsc::channel();
        Self { workers: Vec::new(), sender, replies }
    }

    /// A callback that queues replies under the number of the next worker to be added.
    fn inbox(&self) -> impl Fn(Reply) + Send + 'static {
        let (index, sender) = (self.workers.len(), self.sender.clone());
        move |reply| _ = sender.send((index, reply))
    }

    pub fn add_process(&mut self) -> Result<()> {
        let mut child = Command::new(env::current_exe()?)
            .args(["perf", "worker", "--log"])
            .arg(tracing_subscriber::filter::LevelFilter::current().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start a worker process")?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        let (inbox, pid) = (self.inbox(), child.id());
        self.workers.push(Worker::Process(child));
        thread::Builder::new().spawn(move || {
            output.lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()).for_each(&inbox);
            inbox(Reply::Failed(format!("worker process {pid} died")));
        })?;
        Ok(())
    }

    pub fn add_server(&mut self, node: &Node, server: &Server, introduction: Introduction) -> Result<()> {
        let visit = Visit::begin(node, server, introduction, self.inbox())?;
        self.workers.push(Worker::Remote(visit));
        Ok(())
    }

    pub fn tell(&mut self, worker: usize, request: &Request) -> Result<()> {
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        let sent = match &mut self.workers[worker] {
            Worker::Process(child) => {
                let input = child.stdin.as_mut().expect("it is piped");
                input.write_all(&line).map_err(Into::into)
            }
            Worker::Remote(visit) => visit.send(&line),
        };
        // If the send fails, the worker has ended. Its last reply says why, so prefer that error.
        sent.or_else(|error| self.watch(REPLY_TIMEOUT).and(Err(error)))
    }

    pub fn tell_all(&mut self, request: &Request) -> Result<()> {
        (0..self.workers.len()).try_for_each(|worker| self.tell(worker, request))
    }

    /// Awaits `count` replies that `pick` accepts, and returns them in the order of their workers.
    pub fn gather<T>(&self, count: usize, pick: impl Fn(Reply) -> Option<T>) -> Result<Vec<T>> {
        let mut picked = Vec::new();
        while picked.len() < count {
            match self.replies.recv_timeout(REPLY_TIMEOUT) {
                Ok((_, Reply::Failed(cause))) => return Err(failure(&cause)),
                Ok((worker, reply)) => picked.push((worker, pick(reply).context(OUT_OF_TURN)?)),
                Err(_) => bail!("a worker has not answered for {REPLY_TIMEOUT:?}"),
            }
        }
        picked.sort_by_key(|(worker, _)| *worker);
        Ok(picked.into_iter().map(|(_, value)| value).collect())
    }

    /// Sends `request` to every worker and gathers one reply from each.
    pub fn ask<T>(&mut self, request: &Request, pick: impl Fn(Reply) -> Option<T>) -> Result<Vec<T>> {
        self.tell_all(request)?;
        self.gather(self.workers.len(), pick)
    }

    /// Waits for `time`, and returns early with an error if a worker fails.
    pub fn watch(&self, time: Duration) -> Result<()> {
        match self.replies.recv_timeout(time) {
            Ok((_, Reply::Failed(cause))) => Err(failure(&cause)),
            Ok(_) => bail!(OUT_OF_TURN),
            Err(_) => Ok(()),
        }
    }

    /// Asks the workers to close and waits for them, so that a server is free for the next test.
    pub fn dismiss(mut self) -> Result<()> {
        self.tell_all(&Request::Close)?;
        for worker in &mut self.workers {
            match worker {
                Worker::Process(child) => _ = child.wait()?,
                Worker::Remote(visit) => visit.await_end(),
            }
        }
        Ok(())
    }
}

const OUT_OF_TURN: &str = "a worker answered out of turn; run the same version at both ends";

/// Escapes a worker's error text, as it may come from another host.
fn failure(cause: &str) -> anyhow::Error {
    anyhow!(crate::table::printable(cause))
}

impl Drop for Crew {
    fn drop(&mut self) {
        for worker in &mut self.workers {
            if let Worker::Process(child) = worker {
                let _ = child.kill();
                let _ = child.wait();
            }
        }
    }
}

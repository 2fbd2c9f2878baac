//! Exactly-once counts across crashes.
//!
//! Three producer processes send keyed events. A consumer process counts them in windows of event
//! time, appends each closed window to a file, and snapshots at each checkpoint. The job runs once
//! undisturbed. Then it runs again while its consumer is killed, over and over, and all processes
//! restart from the last checkpoint. Both runs must write the same file.
//!
//! ```text
//! cargo run --release --example exactly_once
//! ```

mod consumer;
mod job;
mod producer;
mod worker;

use std::process::Command;

fn main() -> worker::Result<()> {
    if let Some(role) = worker::role() {
        return job::work(&role);
    }
    let program = std::env::current_exe()?;
    let undisturbed = job::run(&|| Command::new(&program), 0)?;
    let disturbed = job::run(&|| Command::new(&program), 5)?;
    println!("restarted from checkpoints {:?}", disturbed.restarts);
    if disturbed.counts != undisturbed.counts {
        return Err("the counts differ".into());
    }
    println!("all {} windowed counts equal the undisturbed run's", disturbed.counts.lines().count());
    Ok(())
}

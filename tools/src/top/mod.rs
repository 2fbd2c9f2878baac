//! `tidegate top`: a live view of running nodes.

mod bottleneck;
mod cells;
mod model;
mod rows;
#[cfg(test)]
mod tests;
mod view;
mod watch;

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tidegate::Address;

use crate::{node, units};
use model::Model;
use view::View;
use watch::Report;

#[derive(clap::Args)]
pub struct TopArgs {
    /// The nodes to watch [default: this user's nodes on this host]
    #[arg(value_name = "ADDRESS")]
    addresses: Vec<Address>,
    /// The time between two snapshots
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = units::parse_positive_duration)]
    interval: Duration,
}

enum ScreenEvent {
    Terminal(io::Result<Event>),
    Report(Report),
}

pub fn run(args: TopArgs, settings: &node::Settings) -> Result<()> {
    ensure!(io::stdout().is_terminal(), "top needs a terminal; in a script, use `tidegate stat ADDRESS`");
    let node = settings.observer()?;
    let (sender, inputs) = mpsc::channel();
    let reports = sender.clone();
    watch::start(node, args.addresses, args.interval, move |report| {
        _ = reports.send(ScreenEvent::Report(report));
    });
    let mut terminal = ratatui::try_init().context("cannot set up the terminal")?;
    thread::spawn(move || while sender.send(ScreenEvent::Terminal(event::read())).is_ok() {});
    let shown = show(&mut terminal, &inputs);
    ratatui::try_restore()?;
    shown
}

fn show(terminal: &mut DefaultTerminal, inputs: &Receiver<ScreenEvent>) -> Result<()> {
    let (mut model, mut view) = (Model::default(), View::default());
    loop {
        terminal.draw(|frame| view.draw(frame, &model))?;
        for input in [inputs.recv()?].into_iter().chain(inputs.try_iter()) {
            match input {
                ScreenEvent::Report(report) => model.update(report),
                ScreenEvent::Terminal(event) => {
                    if let Event::Key(key) = event.context("cannot read the terminal")?
                        && view.press(key).is_break()
                    {
                        return Ok(());
                    }
                    // Redraw after each key, so that the next key acts on what the user sees.
                    break;
                }
            }
        }
    }
}

//! `tidegate perf`: a coordinator divides each case among worker processes and samples them.

mod args;
mod chart;
mod crew;
mod hdr;
mod layout;
mod machine;
mod measure;
mod memory;
mod outcome;
mod payload;
mod protocol;
mod remote;
mod report;
mod roles;
mod server;
mod text;
mod worker;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ArgMatches;

use crate::{node, progress, units};
use args::Mode;
pub use args::PerfArgs;
use measure::{Interval, Observer};
use outcome::Outcome;

pub fn run(args: &PerfArgs, settings: &node::Settings, matches: &ArgMatches) -> Result<()> {
    if args.tuning.huge_pages && crate::doctor::allocate_huge_page().is_err() {
        progress::message(format_args!(
            "tidegate: this host has no huge page free, so --huge-pages is only a hint; see `tidegate doctor`"
        ));
    }
    match &args.mode {
        Some(Mode::Worker) => worker::run(),
        Some(Mode::Serve { listen }) => {
            args::refuse_test_options(matches.subcommand_matches("serve").expect("it was parsed"))?;
            server::serve(listen.as_ref(), &args.tuning, settings)
        }
        _ => run_cases(args, settings),
    }
}

/// Result files are created first, so that a wrong path does not cost a whole run.
fn create(path: Option<&PathBuf>) -> Result<Option<File>> {
    let create = |path| File::create(path).with_context(|| format!("cannot create {path:?}"));
    path.map(create).transpose()
}

fn run_cases(args: &PerfArgs, settings: &node::Settings) -> Result<()> {
    const HDR_FAILED: &str = "cannot write the --hdr file";
    let cases = args.cases()?;
    let limit_bytes = settings.max_record_bytes;
    ensure!(
        cases.iter().all(|case| case.size_bytes <= limit_bytes),
        "--size is over the record limit of {limit_bytes} bytes; raise --max-record"
    );
    let report = create(args.options.report.as_ref())?;
    let mut hdr = match create(args.pace().and_then(|pace| pace.hdr.as_ref()))? {
        Some(mut file) => {
            let log = hdr::Log::begin(&mut file, cases.len() > 1).context(HDR_FAILED)?;
            Some((log, file))
        }
        None => None,
    };
    let live = args.interval().is_some();
    let step = args.interval().or(hdr.is_some().then_some(measure::INTERVAL));

    let mut outcomes = Vec::new();
    for (case, number) in cases.iter().zip(1..) {
        let mut seconds = 0.0;
        let mut each_interval = |interval: &Interval| {
            seconds += interval.seconds;
            if live {
                let line = text::live(case, interval);
                match cases.len() {
                    1 => progress::message(format_args!("{seconds:5.1} s  {line}")),
                    all if progress::on_terminal() => {
                        progress::draw(format_args!("case {number} of {all}: {line}"))
                    }
                    all => progress::message(format_args!("case {number} of {all}: {line}")),
                }
            }
            match &mut hdr {
                Some((log, file)) => log.append(file, case, interval).context(HDR_FAILED),
                None => Ok(()),
            }
        };
        let observer: Observer<'_> = step.map(|step| (step, &mut each_interval as _));
        let measured = measure::run(case, args, settings, args.seconds(cases.len()), observer)?;
        let outcome = Outcome::new(case, &args.options, measured)?;
        warn_if_behind(&outcome);
        if args.options.json {
            progress::erase();
            crate::stdio::print(&(serde_json::to_string(&outcome)? + "\n"))?;
        }
        outcomes.push(outcome);
    }
    progress::erase();
    if !args.options.json {
        crate::stdio::print(&text::summary(&outcomes))?;
    }
    if let Some(mut file) = report {
        file.write_all(report::page(&outcomes).as_bytes()).context("cannot write the --report file")?;
    }
    Ok(())
}

/// Warns if a paced test fell behind its rate, as the percentiles leave unanswered records out.
fn warn_if_behind(outcome: &Outcome) {
    if let Some(rate) = outcome.latency.as_ref().and_then(|latency| latency.rate)
        && outcome.records as f64 + 2.0 < 0.97 * rate * outcome.seconds
    {
        progress::message(format_args!(
            "tidegate: only {} of {} records a second were answered, so the times grow with the run",
            units::count(outcome.records_per_second),
            units::count(rate),
        ));
    }
}

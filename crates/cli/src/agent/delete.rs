use std::time::{Duration, SystemTime};

use anyhow::Result;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use pavio_agent::Store;

use crate::config::DataDir;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    what: What,
    #[command(flatten)]
    data_dir: DataDir,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct What {
    /// These runs
    #[arg(hide_env = true, value_name = "RUN")]
    runs: Vec<String>,
    /// The runs and sessions that were last written before this day
    #[arg(long, hide_env = true, value_name = "YYYY-MM-DD")]
    before: Option<Date>,
    /// This session's memory, and its runs
    #[arg(long, hide_env = true, value_name = "KEY")]
    session: Option<String>,
    /// Every run and session of this person
    #[arg(long, hide_env = true)]
    subject: Option<String>,
    /// Every run and session
    #[arg(long, hide_env = true)]
    all: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let store = Store::new(args.data_dir.path()?);
    let erased = match &args.what {
        What { session: Some(key), .. } => Some(store.erase_session(key)?),
        What { subject: Some(subject), .. } => Some(store.erase_subject(subject)?),
        What { before: Some(day), .. } => Some(store.erase_before(midnight(*day)?)?),
        What { all: true, .. } => Some(store.erase_all()?),
        _ => None,
    };
    let (mut runs, sessions) = erased.map_or((0, 0), |erased| (erased.runs, erased.sessions));
    for id in &args.what.runs {
        store.delete_run(id)?;
        runs += 1;
    }
    Ok(output::print(&format!("deleted runs: {runs}, sessions: {sessions}\n"))?)
}

fn midnight(day: Date) -> Result<SystemTime> {
    let seconds = TimeZone::system().to_timestamp(day.at(0, 0, 0, 0))?.as_second();
    Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.try_into().unwrap_or(0)))
}

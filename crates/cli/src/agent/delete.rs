use anyhow::Result;
use jiff::civil::Date;
use pavio_agent::Store;

use super::{runs, terminal};
use crate::config::DataDir;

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
    /// The runs that started before this day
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
        What { all: true, .. } => Some(store.erase_all()?),
        _ => None,
    };
    let (mut runs, sessions) = erased.map_or((0, 0), |erased| (erased.runs, erased.sessions));
    let mut ids = args.what.runs.clone();
    if let Some(day) = args.what.before {
        ids.extend(
            runs::records(&store)?.filter(|record| runs::day_of(record) < day).map(|record| record.run_id),
        );
    }
    for id in ids {
        store.delete_run(&id)?;
        runs += 1;
    }
    Ok(terminal::print(&format!("deleted runs: {runs}, sessions: {sessions}\n"))?)
}

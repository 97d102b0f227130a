//! `pavio agent eval`

mod attempt;
mod case;
mod report;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use pavio_agent::{Budget, Decimal};
use pavio_ledger::json_line;
use serde_json::json;
use sha2::{Digest, Sha256};

use self::attempt::{Attempt, Subject};
use self::case::Case;
use self::report::{BASELINE_VERSION, Baseline, CaseResult, Report, percent};
use super::setup::{Flags, amount};
use super::{DEFAULT_CONCURRENCY, DEFAULT_MAX_TOTAL_COST};
use crate::config::Config;
use crate::output::{note, print, private_file_beside};
use crate::values;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines of {"question": …, "expect": {"contains": …}}
    #[arg(hide_env = true)]
    file: PathBuf,
    /// The share of attempts that must pass, as 0.9 or 90%
    #[arg(long, value_name = "SHARE", default_value = "0.9", value_parser = values::percent)]
    min_score: Decimal,
    /// Attempts at each case
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=1000))]
    repeat: u16,
    /// Also run the cases on this model, and compare with that [default: compare with the last run of the file]
    #[arg(long, hide_env = true, value_name = "MODEL")]
    against: Option<String>,
    /// Attempts at a time
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CONCURRENCY, value_parser = clap::value_parser!(u16).range(1..=512))]
    concurrency: u16,
    /// Money for all attempts together [default: 10.00]
    #[arg(long, value_name = "AMOUNT", value_parser = amount)]
    max_total_cost: Option<Decimal>,
    /// Print the report as JSON, with every attempt
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub async fn run(args: Args, config: &Config) -> Result<ExitCode> {
    let (cases, mut setup) = (case::read(&args.file)?, args.flags.setup(config)?);
    let budget = Budget::new(args.max_total_cost.unwrap_or(DEFAULT_MAX_TOTAL_COST));
    let requires_prices = args.max_total_cost.is_some() || setup.options.max_cost.is_some();
    let subject = Subject::new(setup.clone(), &args.flags, &budget, requires_prices).await?;
    let changes_files = subject.agent.tools().iter().any(|tool| super::CHANGING_TOOLS.contains(&tool.name()));
    if let Some(case) =
        cases.iter().find(|case| case.folder.is_none() && changes_files && !setup.options.dry_run)
    {
        anyhow::bail!(
            "{} has no `folder`, so its attempts would change each other's files; give it one, or add --dry-run",
            case.name()
        );
    }
    if cases.iter().any(|case| case.expect.command.is_some()) {
        setup.shell(&args.flags.access).await.context("a case's `command` needs the sandbox")?;
    }
    let mut rival = None;
    if args.against.is_some() {
        setup.options.model.clone_from(&args.against);
        rival = Some(Subject::new(setup, &args.flags, &budget, requires_prices).await?);
    }

    let report = score(&subject, &cases, &args).await?;
    let kept = baseline_path(&args)?;
    let rival = match rival {
        Some(rival) => Some(score(&rival, &cases, &args).await?),
        None => None,
    };
    let comparison = match &rival {
        Some(rival) => report.compare(&rival.baseline(), "other model"),
        None => read_baseline(&kept).and_then(|last| report.compare(&last, "last run")),
    };
    let Report { total, .. } = &report;
    let is_met = Decimal::from(100 * total.passed) >= args.min_score * Decimal::from(total.attempts);
    let text = if args.json {
        let mut whole = json!(report);
        (whole["ok"], whole["comparison"], whole["against"]) =
            (is_met.into(), json!(comparison), json!(rival));
        json_line(&whole)
    } else {
        let parts = [
            Some(report.failures()),
            Some(report.summary()),
            rival.map(|it| it.summary()),
            comparison.map(|it| it.summary()),
        ];
        Vec::from_iter(parts.into_iter().flatten().filter(|part| !part.is_empty())).join("\n")
    };
    // A reader that has left must not turn a failure into a success.
    let printed = print(&text);
    if report.is_cut_short() {
        note("some attempts failed or ran out of money, so the next run is not compared with this one");
    } else {
        write_baseline(&kept, &report.baseline())?;
    }
    ensure!(is_met, "the score of {} is below --min-score {}%", percent(total.score), args.min_score);
    Ok(printed.map(|()| ExitCode::SUCCESS)?)
}

async fn score(subject: &Subject<'_>, cases: &[Case], args: &Args) -> Result<Report> {
    let (began, repeat) = (Instant::now(), usize::from(args.repeat));
    let bar = ProgressBar::new((cases.len() * repeat) as u64);
    let work = (0..cases.len() * repeat)
        .map(|place| async move { Ok((place, subject.attempt(&cases[place / repeat]).await?)) });
    let running =
        stream::iter(work).buffer_unordered(args.concurrency.into()).inspect(|_: &Result<_>| bar.inc(1));
    let mut attempts: Vec<(usize, Attempt)> = running.try_collect().await?;
    bar.finish_and_clear();
    attempts.sort_by_key(|(place, _)| *place);
    let mut attempts = attempts.into_iter().map(|(_, attempt)| attempt);
    let results = cases.iter().map(|case| CaseResult::new(case, attempts.by_ref().take(repeat).collect()));
    Ok(Report::new(subject.agent.model().await?, results.collect(), began.elapsed().as_secs_f64()))
}

fn baseline_path(args: &Args) -> Result<PathBuf> {
    let digest = Sha256::digest(args.file.canonicalize()?.as_os_str().as_encoded_bytes());
    let name = hex::encode(&digest[..16]);
    Ok(args.flags.access.data_dir.path()?.join("evals").join(name + ".json"))
}

fn read_baseline(path: &Path) -> Option<Baseline> {
    let baseline = serde_json::from_slice::<Baseline>(&std::fs::read(path).ok()?)
        .ok()
        .filter(|it| it.version == BASELINE_VERSION);
    if baseline.is_none() {
        note(&format!("{} cannot be read, so there is no last run to compare with", path.display()));
    }
    baseline
}

fn write_baseline(path: &Path, baseline: &Baseline) -> Result<()> {
    path.parent()
        .map(std::fs::create_dir_all)
        .transpose()
        .with_context(|| format!("cannot write {}", path.display()))?;
    let draft = private_file_beside(path)?;
    serde_json::to_writer(draft.as_file(), baseline)?;
    draft.persist(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}

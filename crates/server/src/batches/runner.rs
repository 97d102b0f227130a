//! Takes up the batches that no living server has, one of each key at a time, and works through them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use pavio_ledger::{Change, Ending, Secret, Timestamp, Unfinished};
use serde_json::json;
use tokio::task::{AbortHandle, JoinSet};

use super::batch::Batch;
use super::line::Running;
use crate::app::App;
use crate::error::ApiError;
use crate::files;

/// Between two looks at the ledger, for a new batch or a cancelled one.
const POLL_PERIOD: Duration = Duration::from_millis(500);
/// The lines that are asked about at once.
const PAGE_LINES: i64 = 1024;

/// Returns when the server stops. The lines that were running are then dropped, and another server answers them.
pub async fn run_all(app: Arc<App>) {
    let (mut is_stopping, mut runs) = (app.is_stopping.subscribe(), JoinSet::new());
    tokio::select! {
        _ = is_stopping.wait_for(|&is_stopping| is_stopping) => {}
        () = keep_starting(&app, &mut runs) => {}
    }
    runs.shutdown().await;
}

/// A batch that this server has taken up.
struct Taken {
    key: String,
    task: AbortHandle,
}

async fn keep_starting(app: &Arc<App>, runs: &mut JoinSet<()>) {
    let mut taken = HashMap::new();
    loop {
        while runs.try_join_next().is_some() {}
        taken.retain(|_, Taken { task, .. }| !task.is_finished());
        // A ledger that cannot be read cannot be written either, which the recorder reports.
        for Unfinished { id, key, .. } in startable(app, &taken).await.unwrap_or_default() {
            taken.insert(id.clone(), Taken { key, task: runs.spawn(run_and_report(app.clone(), id)) });
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
}

/// A cancelled batch has only to be ended, so it does not wait for its key's earlier ones.
async fn startable(app: &App, taken: &HashMap<String, Taken>) -> Result<Vec<Unfinished>, ApiError> {
    let own_id = app.governance.recorder.server_id();
    let mut unfinished = app.governance.ledger.unfinished_batches().await?;
    let mut busy_keys: HashSet<_> = taken.values().map(|batch| batch.key.clone()).collect();
    unfinished.retain(|batch| {
        let is_free =
            !taken.contains_key(&batch.id) && batch.server.as_ref().is_none_or(|server| server == own_id);
        is_free && (batch.is_cancelled || busy_keys.insert(batch.key.clone()))
    });
    Ok(unfinished)
}

async fn run_and_report(app: Arc<App>, id: String) {
    if let Err(error) = run(&app, &id).await {
        tracing::warn!(batch = id, error = error.code, "a batch was interrupted, and will be taken up again");
        tokio::time::sleep(10 * POLL_PERIOD).await;
    }
}

async fn run(app: &Arc<App>, id: &str) -> Result<(), ApiError> {
    let (ledger, recorder) = (&app.governance.ledger, &app.governance.recorder);
    if !ledger.claim_batch(id, recorder.server_id()).await? {
        return Ok(());
    }
    let Some(running) =
        ledger.open_batch(id).await?.map(Batch::new).transpose()?.and_then(|batch| open(app, batch))
    else {
        // It was erased.
        return Ok(recorder.remove(vec![Change::End(id.to_owned(), Ending::Expired)]).await?);
    };
    let ending = tokio::select! {
        biased;
        ending = interruption(&running) => ending?,
        answered = answer_all(&running, false) => answered.map(|()| Some(Ending::Completed))?,
    };
    let Some(ending) = ending else { return Ok(()) };
    if ending == Ending::Expired {
        answer_all(&running, true).await?;
    }
    end(&running, ending).await
}

fn open(app: &Arc<App>, batch: Batch) -> Option<Running> {
    let secret = batch.object.opened.as_ref()?.0.clone();
    let input_secret = Secret::split(&batch.head.as_ref()?.input_file_id).1?;
    Some(Running { app: app.clone(), batch, secret, input_secret })
}

/// Waits for a reason to stop early. `None` if another server took this one for dead, and has the batch now.
async fn interruption(Running { app, batch, .. }: &Running) -> Result<Option<Ending>, ApiError> {
    loop {
        let progress = app.governance.ledger.batch_progress(&batch.object.id).await?;
        if progress.server.as_deref() != Some(app.governance.recorder.server_id()) {
            return Ok(None);
        } else if progress.cancelled.is_some() {
            return Ok(Some(Ending::Cancelled));
        } else if Timestamp::now() >= batch.deadline() {
            return Ok(Some(Ending::Expired));
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
}

/// An erasure may drop the result of a line that is running, so this goes over them until none is left.
async fn answer_all(running: &Running, is_too_late: bool) -> Result<(), ApiError> {
    let Running { app, batch: Batch { object, details, .. }, .. } = running;
    let ledger = &app.governance.ledger;
    loop {
        // Lines that were dropped may have queued their results.
        app.governance.recorder.change(Vec::new()).await?;
        let progress = ledger.batch_progress(&object.id).await?;
        if progress.completed + progress.failed >= details.lines {
            return Ok(());
        }
        let pages = stream::iter((0..details.lines).step_by(PAGE_LINES as usize))
            .then(|first| ledger.unanswered_lines(&object.id, first..details.lines.min(first + PAGE_LINES)));
        let places =
            pages.map_ok(|places| stream::iter(places).map(Ok)).map_err(ApiError::from).try_flatten().boxed();
        places
            .try_for_each_concurrent(app.runtime.background_capacity(), |place| {
                running.answer(place, is_too_late)
            })
            .await?;
    }
}

/// Shows its files, and forgets its secret.
async fn end(
    Running { app, batch: Batch { object, details, .. }, .. }: &Running,
    ending: Ending,
) -> Result<(), ApiError> {
    let (ledger, recorder) = (&app.governance.ledger, &app.governance.recorder);
    // As above.
    recorder.change(Vec::new()).await?;
    let progress = ledger.batch_progress(&object.id).await?;
    let expires = details.output_seconds.map(|seconds| Timestamp::now() + Duration::from_secs(seconds));
    let mut changes = vec![Change::End(object.id.clone(), ending)];
    for (id, lines) in [(&details.output_file, progress.completed), (&details.error_file, progress.failed)] {
        let file =
            files::Details { purpose: "batch_output".to_owned(), bytes: ledger.file_size(id).await?, lines };
        changes.push(match lines {
            0 => Change::Withdraw(id.clone()),
            _ => Change::Complete { id: id.clone(), details: json!(file).to_string(), expires },
        });
    }
    Ok(recorder.remove(changes).await?)
}

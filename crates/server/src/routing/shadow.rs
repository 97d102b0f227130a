//! Runs a copy of a request on a candidate, in the background, for its record alone. Nothing that becomes of it reaches
//! the request.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::Target;
use crate::adapters;
use crate::app::App;
use crate::body::{Body, Retained};
use crate::dialects::{self, Sender};
use crate::error::ApiError;
use crate::governance::Call;
use crate::upstream::Wire;

/// Dropping it lets the shadow run.
pub struct Start {
    _signal: oneshot::Sender<()>,
}

pub fn prepare(app: &Arc<App>, call: &Call, body: &Body, wire: Wire, target: Target) -> Option<Start> {
    let room = app.shadows.clone().try_acquire_owned().ok();
    let Some((room, retained)) = room.and_then(|room| Some((room, body.retain(app, call).ok()?))) else {
        app.metrics.dropped_shadows.inc();
        return None;
    };
    let (app, shadow, (_signal, start)) = (app.clone(), call.shadow(), oneshot::channel());
    let (alias, version) = call.note(|record| (record.alias.clone(), record.alias_version));
    shadow.note(|record| (record.alias, record.alias_version) = (alias, version));
    tokio::spawn(async move {
        let (_room, mut is_stopping) = (room, app.is_stopping.subscribe());
        tokio::select! {
            outcome = run(&app, &shadow, retained, wire, &target, start) => drop(shadow.settle_as(&outcome).await),
            () = async { drop(is_stopping.wait_for(|&it| it).await) } => {}
        }
    });
    Some(Start { _signal })
}

async fn run(
    app: &Arc<App>,
    shadow: &Call,
    retained: Retained,
    wire: Wire,
    target: &Target,
    start: oneshot::Receiver<()>,
) -> Result<(), ApiError> {
    let dialect = dialects::at(wire.route()).expect("embeddings have no shadow");
    // At once, since the reply will add to a stored conversation.
    let mut order =
        (dialect.read)(app, shadow, Sender::Client, retained.revive(app, shadow).await?).await?.order;
    // What it was given for parsing is its key's, whose other requests would wait for it.
    order.body_memory = Arc::default();
    let _ = start.await;
    adapters::catch_up(app, &app.deployment.last(), target.name()).await?;
    let mut generation = super::generate(app, shadow, order, target).await?;
    while generation.source.next().await?.is_some() {}
    Ok(())
}

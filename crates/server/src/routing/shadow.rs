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
use crate::governance::{Call, Order};
use crate::upstream::Wire;

/// If it is dropped before it starts, it leaves no record.
pub struct Prepared(oneshot::Sender<()>);

impl Prepared {
    pub fn start(self) {
        let _ = self.0.send(());
    }
}

pub fn prepare(app: &Arc<App>, call: &Call, body: &Body, wire: Wire, target: Target) -> Option<Prepared> {
    let room = app.shadows.clone().try_acquire_owned().ok();
    let Some((room, retained)) = room.and_then(|room| Some((room, body.retain(app, call).ok()?))) else {
        app.metrics.dropped_shadows.inc();
        return None;
    };
    let (app, shadow, (signal, start)) = (app.clone(), call.shadow(), oneshot::channel());
    let (alias, version) = call.note(|record| (record.alias.clone(), record.alias_version));
    shadow.note(|record| (record.alias, record.alias_version) = (alias, version));
    tokio::spawn(async move {
        let _room = room;
        // At once, since the reply will add to a stored conversation.
        let order = read(&app, &shadow, retained, wire).await;
        if start.await.is_err() {
            return shadow.abandon();
        }
        tokio::select! {
            outcome = async { run(&app, &shadow, order?, &target).await } => drop(shadow.settle_as(&outcome).await),
            () = app.stopping() => {}
        }
    });
    Some(Prepared(signal))
}

async fn read(app: &App, shadow: &Call, retained: Retained, wire: Wire) -> Result<Order, ApiError> {
    let dialect = dialects::at(wire.route()).expect("embeddings have no shadow");
    let read = (dialect.read)(app, shadow, Sender::Client, retained.revive(app, shadow).await?).await?;
    // What it was given for parsing is its key's, whose other requests would wait for it.
    Ok(Order { body_memory: Arc::default(), ..read.order })
}

async fn run(app: &Arc<App>, shadow: &Call, order: Order, target: &Target) -> Result<(), ApiError> {
    adapters::catch_up(app, &app.deployment.last(), target.name()).await?;
    let mut generation = super::generate(app, shadow, order, target).await?;
    while generation.source.next().await?.is_some() {}
    Ok(())
}

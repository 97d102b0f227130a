//! The APIs that generate text. Each is a folder with two conversions: `request` makes its request a job, and `reply`
//! makes the job's events its reply. All that lies between is the same for every dialect.
//!
//! `conversation`, `sampling`, `guided` and `hosted` read the fields that several have in common. `counting` serves the
//! routes that only count tokens.

mod chat;
mod completions;
pub mod conversation;
pub mod counting;
mod guided;
pub mod hosted;
pub mod messages;
pub mod responses;
pub mod sampling;

use axum::response::Response;
use futures::FutureExt;
use futures::future::BoxFuture;
use pavio_api::Usage;
use pavio_runtime::Event;
use serde::Serialize;

use crate::app::{App, unix_time};
use crate::body::{self, Body};
use crate::error::ApiError;
use crate::governance::{Call, Metered, Order};
use crate::sse::{self, Framing};

pub const DIALECTS: [Listing; 4] = [
    Listing::of::<chat::Chat>(),
    Listing::of::<completions::Completions>(),
    Listing::of::<responses::Responses>(),
    Listing::of::<messages::Messages>(),
];

pub fn at(route: &str) -> Option<&'static Listing> {
    DIALECTS.iter().find(|dialect| dialect.route == route)
}

/// A body as its route reads it, with no server and nothing stored.
pub fn read_alone(route: &str, body: Body) -> Result<Order, ApiError> {
    match route {
        messages::ROUTE => messages::request::read(&body).map(|(order, _)| order),
        responses::Responses::ROUTE => responses::read_alone(&body),
        completions::Completions::ROUTE => completions::request::read(body).map(|(order, _)| order),
        _ => chat::request::read(body).map(|(order, _)| order),
    }
}

/// Whose request a body is, which decides the stored responses that it may build on.
#[derive(Clone, Copy)]
pub enum Sender<'a> {
    /// The call's own key, with ids that have their secrets.
    Client,
    /// This key, in a logged body, whose ids have none.
    Replay { key: &'a str },
}

trait Dialect: 'static {
    const ROUTE: &str;
    /// How the id of a reply starts, and so that of its audit record.
    const ID_PREFIX: &str;
    /// What the reply needs to know of its request.
    type Options: Send + 'static;
    type Reply: Reply;

    fn read(
        app: &App,
        call: &Call,
        sender: Sender,
        body: Body,
    ) -> impl Future<Output = Result<(Order, Self::Options), ApiError>> + Send;

    /// Gives a refusal of the job, which names fields as Chat Completions does, this dialect's name for its field.
    fn rename_param(_options: &Self::Options, error: ApiError) -> ApiError {
        error
    }

    fn reply(options: Self::Options, identity: Identity, generation: &Metered) -> Self::Reply;
}

/// Writes a stream as a [`Framing`], or else collects the events and writes them whole.
trait Reply: Framing {
    fn is_streamed(&self) -> bool;

    fn collect(&mut self, event: Event);

    fn whole(self, usage: Usage) -> impl Serialize;
}

/// What every reply says of itself.
#[derive(Clone)]
pub struct Identity {
    /// The audit record's too.
    pub id: String,
    pub created: u64,
    /// The name that was asked for: clients look prices up by it.
    pub model: String,
}

/// A request as a job, and what will make that job's events its reply.
pub struct Read {
    pub order: Order,
    pub responder: Box<dyn Responder>,
}

pub trait Responder: Send {
    /// Replies with what `started` gives, or with its refusal in the dialect's own terms.
    fn respond<'a>(
        self: Box<Self>,
        app: &'a App,
        started: Result<Metered, ApiError>,
    ) -> BoxFuture<'a, Result<Response, ApiError>>;
}

type ReadBody = for<'a> fn(&'a App, &'a Call, Sender<'a>, Body) -> BoxFuture<'a, Result<Read, ApiError>>;

/// A dialect as the routes, a batch and a replay need it.
pub struct Listing {
    pub route: &'static str,
    pub id_prefix: &'static str,
    pub read: ReadBody,
}

impl Listing {
    const fn of<D: Dialect>() -> Self {
        Self {
            route: D::ROUTE,
            id_prefix: D::ID_PREFIX,
            read: |app, call, sender, body| read::<D>(app, call, sender, body).boxed(),
        }
    }
}

async fn read<D: Dialect>(app: &App, call: &Call, sender: Sender<'_>, body: Body) -> Result<Read, ApiError> {
    let (mut order, options) = D::read(app, call, sender, body).await?;
    let identity =
        Identity { id: call.id().to_owned(), created: unix_time(), model: order.job.model.clone() };
    let omitted_tools = std::mem::take(&mut order.omitted_tools);
    Ok(Read { order, responder: Box::new(Pending::<D> { options, identity, omitted_tools }) })
}

struct Pending<D: Dialect> {
    options: D::Options,
    identity: Identity,
    omitted_tools: hosted::Omitted,
}

impl<D: Dialect> Responder for Pending<D> {
    fn respond<'a>(
        self: Box<Self>,
        app: &'a App,
        started: Result<Metered, ApiError>,
    ) -> BoxFuture<'a, Result<Response, ApiError>> {
        let Self { options, identity, omitted_tools } = *self;
        async move {
            let generation = started.map_err(|error| D::rename_param(&options, error))?;
            let reply = D::reply(options, identity, &generation);
            let mut response = match reply.is_streamed() {
                true => sse::respond(generation, reply),
                false => collect(app, generation, reply).await?,
            };
            omitted_tools.report(response.headers_mut());
            Ok(response)
        }
        .boxed()
    }
}

async fn collect(app: &App, mut generation: Metered, mut reply: impl Reply) -> Result<Response, ApiError> {
    while let Some(event) = generation.source.next().await? {
        reply.collect(event);
    }
    let Metered { call, is_large, memory, source, .. } = generation;
    let usage = source.usage();
    let write = move || Ok(body::reply(&reply.whole(usage), memory));
    if is_large { app.text_workers.run_for(call.scope(), |_| write()).await } else { write() }
}

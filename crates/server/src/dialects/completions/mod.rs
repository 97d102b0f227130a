//! `POST /v1/completions`

mod reply;
pub(super) mod request;

use self::reply::Writer;
use self::request::Options;
use super::{Dialect, Identity, Sender};
use crate::app::App;
use crate::body::Body;
use crate::error::ApiError;
use crate::governance::{Call, Metered, Order};

pub struct Completions;

impl Dialect for Completions {
    const ROUTE: &str = "/v1/completions";
    const ID_PREFIX: &str = "cmpl-";
    type Options = Options;
    type Reply = Writer;

    async fn read(app: &App, call: &Call, _: Sender<'_>, body: Body) -> Result<(Order, Options), ApiError> {
        app.text_workers.run_for(call.scope(), |_| request::read(body)).await
    }

    fn reply(options: Options, identity: Identity, _: &Metered) -> Writer {
        Writer::new(identity, options)
    }
}

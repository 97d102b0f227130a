//! Sends a body as it is, and gives the reply as it comes, for a server that stands between a client and a provider.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::redirect::Policy;

use crate::{Client, Failure, Frame, frames, is_stream, read_json_text};

/// Shorter keys are placeholders, such as `none`, and may well be words of a reply.
const MIN_SECRET_BYTES: usize = 8;

/// How a provider takes its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    OpenAi,
    Anthropic,
}

/// It follows no redirect, which would take the prompt and the key to a host that nobody named. Nothing that it returns
/// holds the key.
#[derive(Clone)]
pub struct Gateway {
    client: Client,
    secret: Option<Arc<str>>,
}

pub enum Received {
    Whole(String),
    Stream(BoxStream<'static, Result<Frame, Failure>>),
}

impl Gateway {
    pub fn new(
        base_url: &str,
        provider: Provider,
        api_key: Option<&str>,
        user_agent: &str,
    ) -> Result<Self, String> {
        let http = reqwest::Client::builder().user_agent(user_agent).redirect(Policy::none());
        let secret = api_key.map(str::trim).filter(|key| key.len() >= MIN_SECRET_BYTES).map(Into::into);
        Ok(Self { client: Client::build(http, base_url, provider, api_key)?, secret })
    }

    /// `body` is JSON.
    pub async fn post(&self, route: &str, headers: HeaderMap, body: String) -> Result<Received, Failure> {
        let request = self.client.http.post(self.client.url(route)).headers(headers);
        let sent = self.client.send(request.header(CONTENT_TYPE, "application/json").body(body)).await;
        let response = sent.map_err(|failure| self.conceal_in(failure))?;
        if !is_stream(&response) {
            return read_json_text(response)
                .await
                .map(|text| Received::Whole(self.conceal(text)))
                .map_err(Failure::Lost);
        }
        let this = self.clone();
        let concealed =
            frames(response).map_ok(move |frame| Frame { data: this.conceal(frame.data), ..frame });
        Ok(Received::Stream(concealed.boxed()))
    }

    fn conceal(&self, text: String) -> String {
        match self.secret.as_deref().filter(|secret| text.contains(secret)) {
            Some(secret) => text.replace(secret, "[the upstream's key]"),
            None => text,
        }
    }

    fn conceal_in(&self, mut failure: Failure) -> Failure {
        if let Failure::Refused { detail, .. } = &mut failure {
            let texts = [&mut detail.message, &mut detail.kind]
                .into_iter()
                .chain(&mut detail.code)
                .chain(&mut detail.param);
            texts.for_each(|text| *text = self.conceal(std::mem::take(text)));
        }
        failure
    }
}

//! One timed, streamed request to any OpenAI-compatible server.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use rand::seq::IndexedRandom;
use reqwest::{RequestBuilder, Response, StatusCode};
use serde_json::{Value, json};
use sse_stream::SseStream;

/// Each is one token in common vocabularies. Drawn at random, they make prompts that no cache has seen.
const WORDS: [&str; 32] = [
    "time", "year", "people", "way", "day", "man", "thing", "woman", "life", "child", "world", "school",
    "state", "family", "group", "country", "problem", "hand", "part", "place", "case", "week", "company",
    "system", "water", "room", "money", "story", "book", "job", "word", "house",
];

const SILENCE_LIMIT: Duration = Duration::from_secs(600);

/// A prompt of about this many tokens.
pub fn random_prompt(num_tokens: usize) -> String {
    let words = std::iter::repeat_with(|| *WORDS.choose(&mut rand::rng()).expect("there are words"));
    words.take(num_tokens).collect::<Vec<_>>().join(" ")
}

pub struct Timing {
    pub sent: Instant,
    pub to_first_token: Duration,
    /// When each chunk of output arrived. There is at least one.
    pub arrivals: Vec<Instant>,
    /// Prompt tokens that the server did not have in its cache.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub text: String,
}

pub struct Client {
    http: reqwest::Client,
    base_url: String,
    api_key: Option<String>,
    use_chat: bool,
    pub model: String,
    /// Whether the server takes `ignore_eos`, which is not in OpenAI's API.
    pub ignores_eos: bool,
}

impl Client {
    /// Finds the model, and warms the server up with a short request.
    pub async fn connect(args: &super::Args) -> Result<Self> {
        let url = &args.base_url;
        ensure!(
            url.starts_with("http://") || url.starts_with("https://"),
            "--base-url must start with http:// or https://"
        );
        let mut client = Self {
            http: reqwest::Client::builder().read_timeout(SILENCE_LIMIT).build()?,
            base_url: args.base_url.trim_end_matches('/').to_owned(),
            api_key: args.api_key.clone().or_else(|| std::env::var("OPENAI_API_KEY").ok()),
            use_chat: args.chat,
            model: String::new(),
            ignores_eos: true,
        };
        client.model = match &args.model {
            Some(model) => model.clone(),
            None => client.first_model().await?,
        };
        let warm_up = client.send(client.completion(&random_prompt(8), 2)).await?;
        client.ignores_eos =
            ![StatusCode::BAD_REQUEST, StatusCode::UNPROCESSABLE_ENTITY].contains(&warm_up.status());
        warm_up.bytes().await?;
        Ok(client)
    }

    async fn first_model(&self) -> Result<String> {
        let request = self.http.get(format!("{}/models", self.base_url));
        let list: Value = successful(self.send(request).await?).await?.json().await?;
        Ok(list["data"][0]["id"].as_str().context("the server lists no model; pass --model")?.to_owned())
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let request = match &self.api_key {
            Some(key) => request.bearer_auth(key),
            None => request,
        };
        request
            .send()
            .await
            .with_context(|| format!("no answer from {}; start a server or pass --base-url", self.base_url))
    }

    fn completion(&self, prompt: &str, output_tokens: usize) -> RequestBuilder {
        let mut body = json!({"max_tokens": output_tokens, "temperature": 1});
        if self.ignores_eos {
            body["ignore_eos"] = true.into();
        }
        let (route, field, value) = match self.use_chat {
            true => ("chat/completions", "messages", json!([{"role": "user", "content": prompt}])),
            false => ("completions", "prompt", prompt.into()),
        };
        body[field] = value;
        self.streamed(route, body)
    }

    fn streamed(&self, route: &str, mut body: Value) -> RequestBuilder {
        body["model"] = self.model.as_str().into();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        self.http.post(format!("{}/{route}", self.base_url)).json(&body)
    }

    /// Samples `output_tokens` after a prompt.
    pub async fn time_completion(&self, prompt: &str, output_tokens: usize) -> Result<Timing> {
        self.time(self.completion(prompt, output_tokens)).await
    }

    /// `body` lacks only the model and the fields that ask for a stream.
    pub async fn time_chat(&self, body: Value) -> Result<Timing> {
        self.time(self.streamed("chat/completions", body)).await
    }

    async fn time(&self, request: RequestBuilder) -> Result<Timing> {
        let sent = Instant::now();
        let mut events =
            SseStream::from_bytes_stream(successful(self.send(request).await?).await?.bytes_stream());
        let (mut arrivals, mut text, mut usage) = (Vec::new(), String::new(), Value::Null);
        while let Some(event) = events.next().await {
            let Some(data) = event.context("the stream broke")?.data.filter(|data| data != "[DONE]") else {
                continue;
            };
            let mut chunk: Value =
                serde_json::from_str(&data).context("the stream holds something that is not JSON")?;
            if !chunk["error"].is_null() {
                bail!("the server failed: {}", chunk["error"]);
            }
            let (choice, delta) = (&chunk["choices"][0], &chunk["choices"][0]["delta"]);
            let texts =
                [&choice["text"], &delta["content"], &delta["reasoning_content"], &delta["reasoning"]];
            let has_text = texts.iter().any(|text| text.as_str().is_some_and(|text| !text.is_empty()));
            text.extend(delta["content"].as_str());
            // A token may have no text of its own, and then only the reply's end shows when it came.
            if has_text || (arrivals.is_empty() && choice["finish_reason"].is_string()) {
                arrivals.push(Instant::now());
            }
            if chunk["usage"].is_object() {
                usage = chunk["usage"].take();
            }
        }
        let (Some(prompt_tokens), Some(output_tokens), false) =
            (usage["prompt_tokens"].as_u64(), usage["completion_tokens"].as_u64(), arrivals.is_empty())
        else {
            bail!("the server streamed no output or no usage; it must support stream_options.include_usage");
        };
        let cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0);
        let (to_first_token, input_tokens) =
            (arrivals[0] - sent, prompt_tokens.saturating_sub(cached_tokens));
        Ok(Timing { sent, to_first_token, arrivals, input_tokens, cached_tokens, output_tokens, text })
    }
}

async fn successful(response: Response) -> Result<Response> {
    if response.status().is_success() {
        return Ok(response);
    }
    let remedy = if response.status() == StatusCode::UNAUTHORIZED { " (see --api-key)" } else { "" };
    bail!("{} answered {}{remedy}: {}", response.url().clone(), response.status(), response.text().await?)
}

//! A `pavio serve` process of the check's own.

use std::{
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use serde_json::Value;
use sse_stream::SseStream;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use super::checkpoint::END;

const SILENCE_LIMIT: Duration = Duration::from_secs(300);

/// The process ends with this.
pub struct Server {
    process: Child,
    http: reqwest::Client,
    base_url: String,
}

/// The moments of one streamed reply.
pub struct Timing {
    pub sent: Instant,
    pub first_token: Instant,
    pub end: Instant,
}

impl Server {
    /// Serves `model`, and keeps its records and caches in `home`.
    pub async fn start(model: &Path, home: &Path, flags: &[String]) -> Result<Self> {
        let (model, home) = (std::path::absolute(model)?, std::path::absolute(home)?);
        std::fs::create_dir_all(&home)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("serve").arg(&model).args(["--name=random", "--port=0", "--data-dir=data"]).args(flags);
        // The user's settings are for another server.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PAVIO_"))
        {
            command.env_remove(name);
        }
        command.arg("--cache-dir").arg(home.join("cache")).current_dir(&home);
        let mut process = command.stdin(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;

        let mut lines = BufReader::new(process.stderr.take().context("the server has no output")?).lines();
        let mut log = String::new();
        let base_url = loop {
            let Some(line) = lines.next_line().await? else { bail!("the server did not start:{log}") };
            match line.strip_prefix("base URL") {
                Some(url) => break url.trim().to_owned(),
                None => log += &format!("\n    {line}"),
            }
        };
        // A warning, such as that of a graph that was not captured, explains the figures.
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                if line.contains("WARN") || line.contains("ERROR") {
                    eprintln!("  the server says: {line}");
                }
            }
        });
        let http = reqwest::Client::builder().no_proxy().read_timeout(SILENCE_LIMIT).build()?;
        Ok(Self { process, http, base_url })
    }

    /// Waits for the process to end, which frees its memory on the card.
    pub async fn stop(mut self) -> Result<()> {
        Ok(self.process.kill().await?)
    }

    /// Asks for a completion that runs to its `max_tokens`, from the base model unless the body names another.
    pub async fn complete(&self, mut body: Value) -> Result<reqwest::Response> {
        if body["model"].is_null() {
            body["model"] = "random".into();
        }
        body["logit_bias"][END.to_string()] = (-100).into();
        let response = self.http.post(format!("{}/completions", self.base_url)).json(&body).send().await?;
        ensure!(
            response.status().is_success(),
            "the server answered {}: {}",
            response.status(),
            response.text().await?
        );
        Ok(response)
    }

    /// `body` has the prompt, and any other fields of the request.
    pub async fn stream(&self, body: &Value, num_tokens: usize) -> Result<Timing> {
        let mut body = body.clone();
        (body["max_tokens"], body["temperature"], body["stream"]) =
            (num_tokens.into(), 1.into(), true.into());
        let sent = Instant::now();
        let mut events = SseStream::from_bytes_stream(self.complete(body).await?.bytes_stream());
        let (mut arrivals, mut count) = (Vec::new(), 0);
        while let Some(event) = events.next().await {
            let Some(data) = event?.data.filter(|data| data != "[DONE]") else { continue };
            let chunk: Value = serde_json::from_str(&data)?;
            ensure!(chunk["error"].is_null(), "the server failed: {}", chunk["error"]);
            let num_new = chunk["choices"][0]["text"].as_str().unwrap_or_default().matches(' ').count();
            arrivals.extend((num_new > 0).then(Instant::now));
            count += num_new;
        }
        match (arrivals.first(), arrivals.last()) {
            (Some(&first_token), Some(&end)) if count == num_tokens => Ok(Timing { sent, first_token, end }),
            _ => bail!("the server streamed {count} tokens, not {num_tokens}"),
        }
    }
}

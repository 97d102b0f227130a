//! A `pavio serve` process of the check's own.

use std::{
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use serde_json::{Value, json};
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
    /// Serves `model`, and keeps its records and caches there too.
    pub async fn start(model: &Path, flags: &[String]) -> Result<Self> {
        let model = std::path::absolute(model)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("serve").arg(&model).args(["--name=random", "--port=0", "--data-dir=data"]).args(flags);
        // The user's settings are for another server.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PAVIO_"))
        {
            command.env_remove(name);
        }
        command.current_dir(&model).env("XDG_CACHE_HOME", model.join("cache"));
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

    /// Asks for a completion that runs to its `max_tokens`.
    pub async fn complete(&self, mut body: Value) -> Result<reqwest::Response> {
        body["model"] = "random".into();
        body["logit_bias"] = json!({END.to_string(): -100});
        let response = self.http.post(format!("{}/completions", self.base_url)).json(&body).send().await?;
        ensure!(
            response.status().is_success(),
            "the server answered {}: {}",
            response.status(),
            response.text().await?
        );
        Ok(response)
    }

    pub async fn stream(&self, prompt: &[u32], num_tokens: usize) -> Result<Timing> {
        let body = json!({"prompt": prompt, "max_tokens": num_tokens, "temperature": 1, "stream": true});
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

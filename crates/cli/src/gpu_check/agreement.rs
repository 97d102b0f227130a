//! A small model served from the card in bf16, against the same model served from the CPU in f32.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Bench, SMALL, checkpoint, server::Server};

/// The most that a logprob may differ.
const TOLERANCE: f32 = 0.15;
/// One decodes from its first token, and one has contexts to split.
const PROMPT_LENS: [usize; 3] = [1, 30, 150];
const REPLY_LEN: usize = 16;

#[derive(Deserialize)]
struct Scored {
    tokens: Vec<String>,
    /// The first token has none.
    token_logprobs: Vec<Option<f32>>,
}

async fn continue_and_score(server: &Server, prompt: &[u32], num_tokens: usize) -> Result<Scored> {
    let body = json!({"prompt": prompt, "max_tokens": num_tokens, "echo": true, "logprobs": 0, "seed": 1});
    let mut reply: Value = server.complete(body).await?.json().await?;
    Ok(serde_json::from_value(reply["choices"][0]["logprobs"].take())?)
}

/// The card writes the texts, together and through its graphs, and the CPU then scores them. Gives the number of
/// logprobs, and the largest error as a share of the tolerance.
pub async fn check(bench: &Bench<'_>) -> Result<(usize, f32)> {
    let model = bench.folder.join("small");
    checkpoint::write(&model, SMALL.shape)?;
    let small_cache = "--kv-memory=16MiB".to_owned();

    let server =
        Server::start(&model, &[&bench.flags[..], std::slice::from_ref(&small_cache)].concat()).await?;
    let prompts = PROMPT_LENS.map(|len| Vec::from_iter((0..len as u32).map(|at| 1 + at * at % 499)));
    let texts =
        try_join_all(prompts.iter().map(|prompt| continue_and_score(&server, prompt, REPLY_LEN))).await?;
    server.stop().await?;

    let server = Server::start(&model, &["--device=cpu".into(), "--dtype=f32".into(), small_cache]).await?;
    let (mut count, mut largest) = (0, 0.0_f32);
    for (got, prompt) in texts.iter().zip(prompts) {
        let ids = got.tokens.iter().map(|text| text.trim().parse()).collect::<Result<Vec<u32>, _>>()?;
        let expected = continue_and_score(&server, &ids, 0).await?;
        let lens = [got.token_logprobs.len(), expected.token_logprobs.len()];
        ensure!(
            lens == [prompt.len() + REPLY_LEN; 2],
            "a text of {} tokens got {lens:?} logprobs",
            ids.len()
        );
        for (position, (got, expected)) in
            got.token_logprobs.iter().zip(expected.token_logprobs).enumerate().skip(1)
        {
            let (got, expected) =
                got.zip(expected).with_context(|| format!("token {position} has no logprob"))?;
            let error = (got - expected).abs();
            ensure!(
                error <= TOLERANCE,
                "the logprob of token {position} is {got}, and {expected} on the CPU"
            );
            (count, largest) = (count + 1, largest.max(error / TOLERANCE));
        }
    }
    server.stop().await?;
    Ok((count, largest))
}

//! Models served from the card in bf16, against the same models served from the CPU, which computes in f32.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use futures::future::try_join_all;
use pavio_kernels::{Backend, DeviceChoice};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Bench, checkpoint,
    report::Entry,
    server::Server,
    size::{SMALL, Weights, step_bytes},
};

/// The most that a logprob may differ.
const TOLERANCE: f32 = 0.15;
/// One decodes from its first token, and one has contexts to split. The adapter continues the last.
const PROMPT_LENS: [usize; 4] = [1, 30, 150, 30];
const REPLY_LEN: usize = 16;
/// What a server on the CPU needs beside the matrices that it multiplies.
const CPU_RESERVE_BYTES: u64 = 3 << 30;

#[derive(Deserialize)]
struct Scored {
    tokens: Vec<String>,
    /// The first token has none.
    token_logprobs: Vec<Option<f32>>,
}

pub async fn check(bench: &Bench) -> Result<()> {
    let small = bench.folder.join("small");
    checkpoint::write(&small, SMALL.shape)?;
    bench.report.result("a small model and its adapter", compare(bench, &small).await);
    if bench.is_small {
        return Ok(());
    }

    let shape = bench.write_model()?;
    let name = format!("{} layers of the 8B model and its adapter", shape.num_layers);
    let needed = step_bytes(shape, Weights::Bf16, 0) as u64 + CPU_RESERVE_BYTES;
    let free = Backend::open(DeviceChoice::Cpu, Some(1))?.free_memory()?;
    if needed > free {
        let cause = format!("the CPU needs {} for it and has {}", ByteSize(needed), ByteSize(free));
        bench.report.add(Entry::Skipped { name, cause });
    } else {
        bench.report.result(&name, compare(bench, &bench.model_folder).await);
    }
    Ok(())
}

async fn continue_and_score(server: &Server, text: usize, prompt: &[u32], len: usize) -> Result<Scored> {
    let adapter = (text + 1 == PROMPT_LENS.len()).then(|| checkpoint::adapter_name(0));
    let body = json!({"model": adapter, "prompt": prompt, "max_tokens": len, "echo": true, "logprobs": 0, "seed": 1});
    let mut reply: Value = server.complete(body).await?.json().await?;
    Ok(serde_json::from_value(reply["choices"][0]["logprobs"].take())?)
}

/// The card writes the texts, together and through its graphs, and the CPU then scores them. Gives the number of
/// logprobs, and the largest error as a share of the tolerance.
async fn compare(bench: &Bench, model: &Path) -> Result<(usize, f32)> {
    let mut flags = checkpoint::adapter_flags(model, 1);
    flags.push("--kv-memory=128MiB".to_owned());
    let server = bench.serve(model, &flags).await?;
    let prompts = PROMPT_LENS.map(|len| Vec::from_iter((0..len as u32).map(|at| 1 + at * at % 499)));
    let texts = prompts.iter().enumerate();
    let texts = texts.map(|(text, prompt)| continue_and_score(&server, text, prompt, REPLY_LEN));
    let texts = try_join_all(texts).await?;
    server.stop().await?;

    flags.push("--device=cpu".to_owned());
    // In f32 a CPU is exact, whatever its instructions. The large model would not fit so.
    flags.extend((model != bench.model_folder).then(|| "--dtype=f32".to_owned()));
    let server = Server::start(model, &bench.folder, &flags).await?;
    let mut errors = Vec::new();
    for (text, (got, prompt)) in texts.iter().zip(prompts).enumerate() {
        let ids = got.tokens.iter().map(|text| text.trim().parse()).collect::<Result<Vec<u32>, _>>()?;
        let expected = continue_and_score(&server, text, &ids, 0).await?;
        let lens = [got.token_logprobs.len(), expected.token_logprobs.len()];
        ensure!(
            lens == [prompt.len() + REPLY_LEN; 2],
            "a text of {} tokens got {lens:?} logprobs",
            ids.len()
        );
        let pairs = got.token_logprobs.iter().zip(expected.token_logprobs);
        for (position, (got, expected)) in pairs.enumerate().skip(1) {
            let (got, expected) =
                got.zip(expected).with_context(|| format!("token {position} has no logprob"))?;
            let error = (got - expected).abs();
            ensure!(
                error <= TOLERANCE,
                "the logprob of token {position} of text {text} is {got}, and {expected} on the CPU"
            );
            errors.push(error);
        }
    }
    server.stop().await?;
    Ok((errors.len(), errors.into_iter().fold(0.0, f32::max) / TOLERANCE))
}

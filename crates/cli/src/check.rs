//! `pavio check`: whether a model and its adapters would be served as they were trained.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use pavio_chat::{Finding, Level};
use pavio_runtime::{
    TokenId,
    check::{Case, CaseInput, Check, Reference},
};
use serde::Deserialize;
use serde_json::Value;

use crate::serve::args::{ModelFlags, NamedAdapter};

const REFERENCE_VERSION: u64 = 1;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A catalog name, a Hugging Face id, a model's or an adapter's folder, or a GGUF file
    model: String,
    /// Also check a PEFT adapter; repeat it for more
    #[arg(long, value_name = "PATH")]
    lora: Vec<String>,
    /// Compare prompts and logprobs with the trainer's, from the file that scripts/reference/trainer.py writes
    #[arg(long, value_name = "FILE", hide_env = true)]
    reference: Option<PathBuf>,
    /// How far logprobs may be from the trainer's on average [default: by the number formats]
    #[arg(long, value_name = "NATS", requires = "reference")]
    tolerance: Option<f32>,
    /// Plan for a GPU with this much free memory, such as 23GiB, in place of this machine's device
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<ByteSize>,
    #[command(flatten)]
    settings: ModelFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let read = |path: &Path| {
        read_reference(path, args.tolerance)
            .with_context(|| format!("cannot use the reference {}", path.display()))
    };
    let check = Check {
        reference: args.reference.as_deref().map(read).transpose()?,
        model: args.model,
        adapters: args.lora.into_iter().map(with_place).collect(),
        gpu_bytes: args.gpu_memory.map(|size| size.as_u64()),
    };
    let mut num_mismatches = 0;
    check.run(&args.settings.settings(), &mut |finding| {
        num_mismatches += usize::from(finding.level == Level::Mismatch);
        print(finding);
    })?;
    match num_mismatches {
        0 => return Ok(ExitCode::SUCCESS),
        1 => eprintln!("error: 1 mismatch"),
        count => eprintln!("error: {count} mismatches"),
    }
    Ok(ExitCode::FAILURE)
}

/// `pavio serve`'s NAME=PATH works too, since both read PAVIO_LORA.
fn with_place(typed: String) -> (String, String) {
    let named = typed.parse::<NamedAdapter>().ok().filter(|_| !Path::new(&typed).exists());
    let place = named.map_or_else(|| typed.clone(), |named| named.place);
    (typed, place)
}

fn print(Finding { topic, level, text }: Finding) {
    let mark = match level {
        Level::Fine => "ok",
        Level::Note => "note",
        Level::Mismatch => "MISMATCH",
    };
    // The exit status is the verdict, even if the reader has left.
    let _ = writeln!(io::stdout(), "{mark:<9}{topic:<13}{text}");
}

/// What `scripts/reference/trainer.py` writes.
#[derive(Deserialize)]
struct ReferenceFile {
    dtype: String,
    quantized: bool,
    cases: Vec<WrittenCase>,
}

#[derive(Deserialize)]
struct WrittenCase {
    input: WrittenInput,
    prompt: Vec<TokenId>,
    reply: Vec<TokenId>,
    logprobs: Vec<f32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum WrittenInput {
    /// The body of a Chat Completions request.
    Chat(Box<pavio_api::ChatRequest>),
    Text(String),
}

fn read_reference(path: &Path, tolerance: Option<f32>) -> Result<Reference> {
    let json: Value = serde_json::from_str(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?;
    let version =
        json["pavio_reference"].as_u64().context("scripts/reference/trainer.py did not write it")?;
    ensure!(
        version == REFERENCE_VERSION,
        "it has version {version}, and this Pavio reads {REFERENCE_VERSION}"
    );
    let ReferenceFile { dtype, quantized, cases } = serde_json::from_value(json)?;
    ensure!(!cases.is_empty(), "it has no cases");
    Ok(Reference {
        dtype,
        quantized,
        cases: cases.into_iter().map(read_case).collect::<Result<_>>()?,
        tolerance,
    })
}

fn read_case(WrittenCase { input, prompt, reply, logprobs }: WrittenCase) -> Result<Case> {
    let is_whole = !logprobs.is_empty() && logprobs.len() + 1 == prompt.len() + reply.len();
    ensure!(is_whole, "a case lacks a logprob for each token but its first");
    let input = match input {
        WrittenInput::Chat(request) => {
            CaseInput::Chat(pavio_server::read_conversation(*request).map_err(|error| anyhow!(error))?.into())
        }
        WrittenInput::Text(text) => CaseInput::Text(text),
    };
    Ok(Case { input, prompt, reply, logprobs })
}

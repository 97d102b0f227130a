//! The flags of `pavio serve`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{ValueEnum, builder::RangedU64ValueParser};
use pavio_chat::ToolFormat;
use pavio_kernels::DeviceChoice;

#[derive(clap::Args)]
pub struct Args {
    /// A catalog name, a Hugging Face id or a folder [default: smollm2-1.7b on a CPU, qwen3-8b on a GPU that holds it]
    pub model: Option<String>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// A name that requests may give as `model`; repeat it for more [default: MODEL]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub name: Vec<String>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// The number format of weights and KV cache; auto is f16 for a model saved in it, else bf16
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    pub dtype: Dtype,
    /// Convert the weights as they load: q8_0 halves their memory and speeds up decoding
    #[arg(long, value_enum, ignore_case = true, default_value = "none")]
    pub quantize: Quantize,
    /// The most tokens in a prompt and its reply together [default: the model's own, or what the KV cache holds]
    #[arg(long, value_name = "TOKENS", value_parser = within(2, 1 << 24))]
    pub max_context: Option<usize>,
    /// The size of the KV cache, such as 512MiB or 4GiB [default: the free memory on a GPU, at most 2GiB on a CPU]
    #[arg(long, value_name = "SIZE")]
    pub kv_memory: Option<ByteSize>,
    /// Compute threads on the CPU [default: the physical cores that the process may use]
    #[arg(long, value_name = "N", value_parser = within(1, 1024))]
    pub threads: Option<usize>,
    /// The most requests that may wait for the engine; more are refused at once
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = within(1, 1 << 20))]
    pub max_queue: usize,
    /// Do not guess tokens from the prompt and earlier replies; this changes only speed
    #[arg(long)]
    pub no_speculation: bool,
    /// A Jinja file that replaces the model's chat template
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// hermes, qwen-xml, llama3, mistral, smollm2 or generic [default: from the catalog or the template]
    #[arg(long, value_name = "FORMAT")]
    pub tool_format: Option<ToolFormat>,
    /// A BERT model for /v1/embeddings, as a Hugging Face id or a folder
    #[arg(long, value_name = "MODEL")]
    pub embedding_model: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Dtype {
    Auto,
    F32,
    Bf16,
    F16,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Quantize {
    None,
    #[value(name = "q8_0")]
    Q8_0,
}

fn within(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

//! The chat crate, tested through its public face with SmolLM2-135M's tokenizer.

mod calls;
mod cases;
mod fine_tunes;
mod forced;
mod gguf;
mod loading;
mod model;
mod prompts;
mod reasoning;
mod schemas;
mod text;

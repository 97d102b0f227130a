//! The chat crate, tested through its public face with SmolLM2-135M's tokenizer.

mod aid;
mod calls;
mod cases;
mod channels;
mod dialects;
mod exact;
mod fine_tunes;
mod forced;
mod gguf;
mod grammars;
mod loading;
mod model;
mod prompts;
mod reasoning;
mod results;
mod sampling;
mod schemas;
mod text;

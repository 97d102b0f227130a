//! Tokenizes texts for `scripts/check_gguf_tokenizers.py`.
//!
//! It reads a JSON list of a GGUF file's metadata and some texts, and prints the tokens of each text.

use std::error::Error;
use std::path::Path;

use pavio_chat::{Chat, Options};
use serde_json::{Map, Value, json};

fn main() -> Result<(), Box<dyn Error>> {
    let input = std::io::read_to_string(std::io::stdin())?;
    let (metadata, texts): (Map<String, Value>, Vec<String>) = serde_json::from_str(&input)?;
    let chat = Chat::from_gguf(Path::new("the file"), &metadata, &Options::default())?;
    let tokens: Vec<_> = texts.iter().map(|text| chat.encode(text, false)).collect::<Result<_, _>>()?;
    println!("{}", json!(tokens));
    Ok(())
}

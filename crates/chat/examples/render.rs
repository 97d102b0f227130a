//! Renders conversations for `scripts/check_chat_templates.py`.
//!
//! `render MODEL_FOLDER TEMPLATE` reads a JSON list of template variables, and prints for each what the template
//! alone gives, and the text and tokens of the prompt that a request with those messages and tools gets.

#[path = "../tests/chat/cases.rs"]
mod cases;

use std::error::Error;
use std::path::Path;

use pavio_chat::{Chat, Options, Template};
use serde_json::{Map, Value, json};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, folder, path] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: render MODEL_FOLDER TEMPLATE < CASES.json".into());
    };
    let chat = Chat::load(Path::new(folder), &Options { template: Some(path.into()), tool_format: None })?;
    let template = Template::new(&std::fs::read_to_string(path)?, &Map::new())?;
    let mut results = Vec::new();
    for variables in serde_json::from_reader::<_, Vec<Map<String, Value>>>(std::io::stdin())? {
        let tokens = chat.prepare(&cases::request(&variables)).ok().map(|prepared| prepared.prompt);
        let prompt = tokens.as_ref().map(|tokens| chat.decode(tokens)).transpose()?;
        results
            .push(json!({"rendered": template.render(variables).ok(), "prompt": prompt, "tokens": tokens}));
    }
    println!(
        "{}",
        json!({"format": chat.tool_format().map(|format| format.to_string()), "results": results})
    );
    Ok(())
}

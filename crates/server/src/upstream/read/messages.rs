//! Reads one of Anthropic's messages, or an event of its stream.

use pavio_api::FinishReason;
use serde_json::Value;

use super::{Progress, count, items, text_of};

pub fn read_whole(progress: &mut Progress, message: &Value) {
    read_input(progress, &message["usage"]);
    for (place, block) in items(&message["content"]) {
        read_block(progress, place, block);
        progress.arguments(0, place, &block["input"]);
    }
    finish(progress, message, &message["usage"]);
}

pub fn read_event(progress: &mut Progress, event: &Value) {
    let (place, delta) = (count(&event["index"]).unwrap_or(0), &event["delta"]);
    match text_of(&event["type"]) {
        "message_start" => {
            read_input(progress, &event["message"]["usage"]);
            progress.open(0);
        }
        "content_block_start" => read_block(progress, place, &event["content_block"]),
        "content_block_delta" => {
            progress.reasoning(0, &delta["thinking"]);
            progress.text(0, &delta["text"]);
            progress.arguments(0, place, &delta["partial_json"]);
        }
        "content_block_stop" => progress.end_call(0),
        "message_delta" => {
            read_input(progress, &event["usage"]);
            finish(progress, delta, &event["usage"]);
        }
        _ => {}
    }
}

fn read_block(progress: &mut Progress, place: u64, block: &Value) {
    progress.reasoning(0, &block["thinking"]);
    progress.text(0, &block["text"]);
    if block["type"] == "tool_use" {
        progress.start_call(0, place, text_of(&block["id"]), text_of(&block["name"]));
    }
}

/// Its `input_tokens` leaves out what was read from the cache, and what was written to it.
fn read_input(progress: &mut Progress, usage: &Value) {
    let [fresh, read, written] = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"]
        .map(|it| count(&usage[it]).unwrap_or(0));
    if fresh + read + written > progress.counts.input.unwrap_or(0) {
        (progress.counts.input, progress.counts.cached) = (Some(fresh + read + written), read);
    }
}

fn finish(progress: &mut Progress, ending: &Value, usage: &Value) {
    progress.counts.output = count(&usage["output_tokens"]);
    let reason = match text_of(&ending["stop_reason"]) {
        "max_tokens" | "model_context_window_exceeded" => FinishReason::Length,
        "refusal" => FinishReason::ContentFilter,
        _ => FinishReason::Stop,
    };
    progress.finish(0, reason, ending["stop_sequence"].as_str().map(str::to_owned));
}

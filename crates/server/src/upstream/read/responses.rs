//! Reads a response, or an event of its stream. These are only ever relayed, so a call is read once it is whole.

use pavio_api::FinishReason;
use serde_json::Value;

use super::{Counts, Progress, count, items, text_of};
use crate::dialects::responses::read_call;

pub fn read_whole(progress: &mut Progress, response: &Value) {
    for (place, item) in items(&response["output"]) {
        for (_, part) in items(&item["summary"]).chain(items(&item["content"])) {
            match item["type"] == "reasoning" {
                true => progress.reasoning(0, &part["text"]),
                false => progress.text(0, part.get("text").unwrap_or(&part["refusal"])),
            }
        }
        read_if_call(progress, place, item);
    }
    finish(progress, response);
}

pub fn read_event(progress: &mut Progress, event: &Value) {
    match text_of(&event["type"]).trim_start_matches("response.") {
        "created" => _ = progress.open(0),
        "output_text.delta" | "refusal.delta" => progress.text(0, &event["delta"]),
        "reasoning_text.delta" | "reasoning_summary_text.delta" => progress.reasoning(0, &event["delta"]),
        "output_item.done" => {
            read_if_call(progress, count(&event["output_index"]).unwrap_or(0), &event["item"])
        }
        "completed" | "incomplete" if progress.num_bytes == 0 => read_whole(progress, &event["response"]),
        "completed" | "incomplete" => finish(progress, &event["response"]),
        _ => {}
    }
}

fn read_if_call(progress: &mut Progress, place: u64, item: &Value) {
    if let kind @ ("function_call" | "custom_tool_call" | "tool_search_call") = text_of(&item["type"])
        && let Ok(call) = read_call("", kind, item)
    {
        progress.start_call(0, place, &call.id, &call.name);
        progress.arguments(0, place, &call.arguments.into());
    }
}

fn finish(progress: &mut Progress, response: &Value) {
    let usage = &response["usage"];
    if let Some(input) = count(&usage["input_tokens"]).filter(|count| *count > 0) {
        progress.counts = Counts {
            input: Some(input),
            cached: count(&usage["input_tokens_details"]["cached_tokens"]).unwrap_or(0).min(input),
            output: count(&usage["output_tokens"]),
            reasoning: count(&usage["output_tokens_details"]["reasoning_tokens"]).unwrap_or(0),
        };
    }
    let reason = match text_of(&response["incomplete_details"]["reason"]) {
        "" => FinishReason::Stop,
        "content_filter" => FinishReason::ContentFilter,
        _ => FinishReason::Length,
    };
    progress.finish(0, reason, None);
}

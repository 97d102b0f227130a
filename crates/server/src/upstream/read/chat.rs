//! Reads a completion of either kind, or one of its chunks.

use pavio_api::FinishReason;
use serde_json::Value;

use super::{Counts, Progress, count, items, text_of};

pub fn read(progress: &mut Progress, reply: &Value) {
    read_usage(progress, &reply["usage"]);
    for (place, choice) in items(&reply["choices"]) {
        let index = count(&choice["index"]).unwrap_or(place) as usize;
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        progress.open(index);
        let reasoning = message.get("reasoning_content").filter(|it| it.is_string());
        progress.reasoning(index, reasoning.unwrap_or(&message["reasoning"]));
        let parts = items(&message["content"]).map(|(_, part)| &part["text"]);
        for text in [&choice["text"], &message["content"], &message["refusal"]].into_iter().chain(parts) {
            progress.text(index, text);
        }
        for (place, call) in items(&message["tool_calls"]) {
            read_call(
                progress,
                index,
                count(&call["index"]).unwrap_or(place),
                text_of(&call["id"]),
                &call["function"],
            );
        }
        read_call(progress, index, 0, "", &message["function_call"]);
        let reason = match text_of(&choice["finish_reason"]) {
            "" => continue,
            "length" => FinishReason::Length,
            "content_filter" => FinishReason::ContentFilter,
            "stop" | "tool_calls" | "function_call" | "eos" => FinishReason::Stop,
            other => FinishReason::Other(other.to_owned()),
        };
        progress.finish(index, reason, None);
    }
}

fn read_call(progress: &mut Progress, choice: usize, place: u64, id: &str, function: &Value) {
    let name = text_of(&function["name"]);
    let calls = progress.choices.get(&choice).map_or(&[][..], |it| &it.calls);
    if !name.is_empty()
        && calls.last().is_some_and(|last| last.place != place || !id.is_empty() && last.id != id)
    {
        progress.end_call(choice);
    }
    progress.start_call(choice, place, id, name);
    progress.arguments(choice, place, &function["arguments"]);
}

fn read_usage(progress: &mut Progress, usage: &Value) {
    // Some gateways send zeros for what they do not know.
    let Some(input) = count(&usage["prompt_tokens"]).filter(|count| *count > 0) else { return };
    // Some count reasoning only in the total.
    let rest_of_total = count(&usage["total_tokens"]).and_then(|total| total.checked_sub(input));
    progress.counts = Counts {
        input: Some(input),
        cached: count(&usage["prompt_tokens_details"]["cached_tokens"]).unwrap_or(0).min(input),
        output: count(&usage["completion_tokens"]).max(rest_of_total),
        reasoning: count(&usage["completion_tokens_details"]["reasoning_tokens"]).unwrap_or(0),
    };
}

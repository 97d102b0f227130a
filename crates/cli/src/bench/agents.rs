//! The agent workload: support agents that share a system prompt, each working on a ticket of its own.
//!
//! A conversation holds the model's real replies, but its tool results follow a script, so that every server gets
//! the same work. Names and numbers are drawn afresh, so that no server has seen a conversation before.
//! The prompt holds no sample reply, which a small model would repeat word for word, flattering speculation.

use anyhow::Result;
use rand::seq::IndexedRandom;
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::{Client, Timing};

const TOOLS: [&str; 7] =
    ["get_order", "track_shipment", "get_customer", "issue_refund", "resend_order", "escalate", "send_reply"];

/// Above what the schema allows a reply in practice.
const MAX_REPLY_TOKENS: usize = 128;

#[derive(Deserialize)]
#[expect(dead_code, reason = "replies are only checked")]
struct Reply {
    reason: String,
    tool: String,
    id: String,
}

/// It starts with a random number, so that no cache holds it yet.
pub fn new_system_prompt() -> String {
    format!("Desk {}.\n{}", number(), include_str!("agents_prompt.txt"))
}

/// Has the server read the system prompt, as it would have for an earlier ticket.
pub async fn warm_up(client: &Client, system_prompt: &str) -> Result<Timing> {
    client.time_chat(request(&opening(system_prompt, &script()[0]), 1)).await
}

/// One agent's turns, one after another.
pub async fn converse(client: &Client, system_prompt: &str, num_turns: usize) -> Result<Vec<Timing>> {
    let mut script = std::iter::repeat_with(script).flatten();
    let (mut messages, mut timings) =
        (opening(system_prompt, &script.next().unwrap_or_default()), Vec::new());
    for next_message in script.take(num_turns) {
        let timing = client.time_chat(request(&messages, MAX_REPLY_TOKENS)).await?;
        messages.push(json!({"role": "assistant", "content": timing.text}));
        messages.push(json!({"role": "user", "content": next_message}));
        timings.push(timing);
    }
    Ok(timings)
}

pub fn follows_schema(reply: &str) -> bool {
    serde_json::from_str::<Reply>(reply).is_ok()
}

fn opening(system_prompt: &str, ticket: &str) -> Vec<Value> {
    vec![json!({"role": "system", "content": system_prompt}), json!({"role": "user", "content": ticket})]
}

fn request(messages: &[Value], max_tokens: usize) -> Value {
    let schema = json!({
        "type": "object",
        "properties": {
            "reason": {"type": "string", "maxLength": 160},
            "tool": {"type": "string", "enum": TOOLS},
            "id": {"type": "string", "maxLength": 16},
        },
        "required": ["reason", "tool", "id"],
        "additionalProperties": false,
    });
    json!({
        "messages": messages,
        "max_tokens": max_tokens,
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "step", "strict": true, "schema": schema}},
    })
}

/// A ticket, and the results that an agent meets while working on it.
fn script() -> [String; 4] {
    let [ticket, order, shipment, customer] =
        ["TK", "OR", "SH", "CU"].map(|kind| format!("{kind}-{}", number()));
    let item =
        one_of(&["cast-iron pan", "garden hose", "coffee grinder", "set of pruning shears", "rice cooker"]);
    let complaint = one_of(&[
        "It should have come last week and I have heard nothing. Where is it?",
        "The tracking page has not changed for days. I would like my money back.",
        "It is a present and I need it by Friday. Can you send another one?",
    ]);
    let order_record = json!({
        "order": order,
        "customer": customer,
        "item": item,
        "total": format!("{}.90", rand::random_range(20..400)),
        "payment": one_of(&["card", "bank transfer", "gift voucher"]),
        "shipment": shipment,
    });
    let shipment_record = json!({
        "shipment": shipment,
        "status": one_of(&["in transit", "lost", "damaged", "held at the depot"]),
        "last_seen": one_of(&["Campinas", "Recife", "Curitiba", "Porto", "Leeds"]),
        "days_late": rand::random_range(1..15),
    });
    let customer_record = json!({
        "customer": customer,
        "tier": one_of(&["standard", "silver", "gold"]),
        "past_orders": rand::random_range(1..40),
        "refunds_in_12_months": rand::random_range(0..4),
    });
    [
        format!("Ticket {ticket} from customer {customer}: I bought a {item} in order {order}. {complaint}"),
        format!("Result of get_order: {order_record}"),
        format!("Result of track_shipment: {shipment_record}"),
        format!("Result of get_customer: {customer_record}"),
    ]
}

fn number() -> u32 {
    rand::random_range(100_000..1_000_000)
}

fn one_of(options: &[&'static str]) -> &'static str {
    options.choose(&mut rand::rng()).expect("there are options")
}

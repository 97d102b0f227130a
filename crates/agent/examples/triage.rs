//! When one call beats an agent: no tools, a typed answer, and many messages at once under one budget.
//!
//! Start `pavio serve`, or set OPENAI_BASE_URL, then `cargo run -p pavio-agent --example triage`.

use std::env;

use pavio_agent::{Agent, Budget, Decimal};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Topic {
    Delivery,
    Billing,
    Other,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Ticket {
    topic: Topic,
    order_number: u32,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let agent =
        Agent::builder(env::var("OPENAI_BASE_URL").unwrap_or_else(|_| "http://127.0.0.1:8000/v1".into()))
            .api_key(env::var("OPENAI_API_KEY").unwrap_or_default())
            .system("Classify the customer's message.")
            .answer_type::<Ticket>()
            // A budget needs a price to count with. This one stands for what your server costs per million tokens.
            .default_price("0.10,0.40".parse()?)
            .budget(Budget::new(Decimal::ONE))
            .build()?;

    let messages = ["My card was billed twice for order 1042.", "A entrega do pedido 1043 está atrasada."];
    for run in futures::future::try_join_all(messages.map(|message| agent.run(message))).await? {
        match run.answer_as::<Ticket>() {
            Ok(ticket) => println!("order {}: {:?}", ticket.order_number, ticket.topic),
            Err(error) => eprintln!("{}", run.record().error.unwrap_or_else(|| error.to_string())),
        }
    }
    Ok(())
}

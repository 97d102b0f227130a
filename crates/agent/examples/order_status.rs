//! A shop's support agent: it reads orders, calculates, and refunds only with your approval.
//!
//! Start `pavio serve`, or set OPENAI_BASE_URL, then:
//!
//! ```text
//! cargo run -p pavio-agent --example order_status -- "What is the status of order 1042?"
//! cargo run -p pavio-agent --example order_status -- "Refund 49.90 of order 1042."
//! ```

use std::env;

use pavio_agent::{Agent, Decision, Event, Outcome, Tool, ToolError, tools};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize)]
struct Order {
    number: u32,
    status: &'static str,
    total: f64,
}

const ORDERS: [Order; 2] = [
    Order { number: 1042, status: "delivered damaged", total: 249.50 },
    Order { number: 1043, status: "in transit", total: 80.00 },
];

#[derive(Deserialize, JsonSchema)]
struct Lookup {
    order_number: u32,
}

#[derive(Deserialize, JsonSchema)]
struct Refund {
    order_number: u32,
    /// In BRL
    amount: f64,
}

fn find(number: u32) -> Result<Order, ToolError> {
    let order = ORDERS.into_iter().find(|order| order.number == number);
    order.ok_or_else(|| format!("There is no order {number}. Ask the customer to check the number.").into())
}

async fn get_order(lookup: Lookup) -> Result<Order, ToolError> {
    find(lookup.order_number)
}

async fn refund(Refund { order_number, amount }: Refund) -> Result<String, ToolError> {
    let total = find(order_number)?.total;
    if amount <= 0.0 || amount > total {
        return Err(format!("The amount must be above 0 and at most {total:.2}.").into());
    }
    Ok(format!("Refunded {amount:.2} BRL of order {order_number}."))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let question = env::args().nth(1).unwrap_or_else(|| "What is the status of order 1042?".into());
    let agent =
        Agent::builder(env::var("OPENAI_BASE_URL").unwrap_or_else(|_| "http://127.0.0.1:8000/v1".into()))
            .api_key(env::var("OPENAI_API_KEY").unwrap_or_default())
            .tool(
                Tool::new(
                    "get_order",
                    "Get an order's status and total. Call it for any question on an order.",
                    get_order,
                )
                .read_only(),
            )
            .tool(Tool::new("refund", "Refund money. Call it only when asked for a refund.", refund))
            .tool(tools::calculate())
            .on_event(|event| {
                if let Event::Turn { number, summary, .. } = event {
                    eprintln!("turn {number}: {summary}");
                }
            })
            .build()?;

    let mut run = agent.run(question).await?;
    // A parked run is plain data. A service would store it, and decide when a person has answered.
    while run.outcome() == Some(Outcome::AwaitingApproval) {
        let call = run.pending().remove(0);
        eprint!("Allow {}({})? [y/N] ", call.tool, call.arguments);
        let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
        let decision = if answer.trim() == "y" { Decision::Approve } else { Decision::Deny };
        run = agent.decide(run, &call.id, decision).await?;
    }
    println!("{}", run.answer().ok_or_else(|| run.record().error.unwrap_or_default())?);
    Ok(())
}

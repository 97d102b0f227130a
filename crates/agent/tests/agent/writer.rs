use serde_json::json;

use crate::server::*;

#[tokio::test]
async fn a_typed_answer_is_checked_and_rewritten_until_it_fits() {
    #[derive(Debug, PartialEq, serde::Deserialize, schemars::JsonSchema)]
    struct Total {
        total: u32,
    }
    let script =
        [computes("1+1"), says("It is 2."), says(r#"{"total": "2"}"#), says("```json\n{\"total\": 2}\n```")];
    let server = Server::script(script).await;
    let run = server.agent().answer_type::<Total>().build().unwrap().run("Go").await.unwrap();
    assert_eq!(run.answer_as::<Total>().unwrap(), Total { total: 2 });
    assert_eq!(run.record().answer, Some(json!({"total": 2})));
    assert_eq!(
        server.requests()[2]["response_format"]["json_schema"]["schema"]["required"],
        json!(["total"])
    );
    assert_has(server.last_text(3), r#"total: "2" is not of type "integer""#);
}

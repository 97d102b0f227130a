use axum::Router;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::Redirect;
use axum::routing::get;
use pavio_agent::tools::{CommandTool, HttpTool};
use pavio_agent::{Error, Tool};
use serde_json::{Value, json};

use crate::server::*;

pub fn http(mut definition: Value) -> Result<Tool, Error> {
    definition["description"] = json!("For tests.");
    serde_json::from_value::<HttpTool>(definition).unwrap().build("api")
}

pub fn command(mut definition: Value, folder: &std::path::Path) -> Result<Tool, Error> {
    definition["description"] = json!("For tests.");
    serde_json::from_value::<CommandTool>(definition).unwrap().build("run", folder)
}

pub fn echo() -> Router {
    Router::new().fallback(async |method: Method, uri: Uri, body: String| format!("{method} {uri} {body}"))
}

#[tokio::test]
async fn http_parameters_stay_text() {
    let host = listen(echo()).await;
    let parameters = json!({"id": "Any text", "note": {"optional": true}});
    let get = http(json!({"url": format!("{host}/orders/{{id}}?v=1"), "parameters": parameters})).unwrap();
    let reply = get.call(json!({"id": "../a b?c#ã", "note": "x&v=2"})).await;
    assert_eq!(reply.unwrap(), "GET /orders/..%2Fa%20b%3Fc%23%C3%A3?v=1&note=x%26v%3D2 ");
    for id in ["..", ".", ""] {
        assert_has(get.call(json!({"id": id})).await.unwrap_err(), "cannot be empty");
    }
    assert_has(get.call(json!({"id": "1", "admin": true})).await.unwrap_err(), "Bad arguments");

    let post =
        http(json!({"url": format!("{host}/{{id}}"), "method": "post", "parameters": parameters})).unwrap();
    assert_eq!(post.call(json!({"id": "7", "note": "a\"b"})).await.unwrap(), r#"POST /7 {"note":"a\"b"}"#);
}

#[test]
fn an_http_tools_host_is_fixed_and_its_variables_are_set() {
    for (url, fault) in [
        ("http://{id}/orders", "host must be fixed"),
        ("http://shop.example{id}", "host must be fixed"),
        ("http://shop.example:{id}/", "host must be fixed"),
        ("http:///{id}", "host must be fixed"),
        ("{id}", "must start with http"),
        ("http://shop.example/{typo}", "{typo} is not one of its parameters"),
        ("http://shop.example/?key=${PAVIO_TEST_UNSET}", "set the environment variable PAVIO_TEST_UNSET"),
    ] {
        assert_has(http(json!({"url": url, "parameters": {"id": "Any"}})).unwrap_err().to_string(), fault);
    }
}

#[tokio::test]
async fn an_http_tool_sends_its_secret_to_its_own_host_alone() {
    let visits = Log::default();
    let log = visits.clone();
    let other = listen(Router::new().fallback(async move || log.push(()))).await;
    let tell =
        async |headers: HeaderMap| (StatusCode::FORBIDDEN, format!("bad {:?}", headers["authorization"]));
    let routes = Router::new()
        .route("/away", get(Redirect::temporary(&other)))
        .route("/moved", get(Redirect::temporary("/tell")))
        .route("/tell", get(tell));
    // Cargo sets this variable for every test.
    let headers = json!({"Authorization": "Bearer ${CARGO_PKG_NAME}"});
    let url = format!("{}/{{route}}", listen(routes).await);
    let tool = http(json!({"url": url, "headers": headers, "parameters": {"route": "Any"}})).unwrap();

    assert_has(tool.call(json!({"route": "away"})).await.unwrap_err(), "refused a redirect to another host");
    assert!(visits.all().is_empty());
    assert_eq!(
        tool.call(json!({"route": "moved"})).await.unwrap_err(),
        "HTTP 403 Forbidden bad \"Bearer [secret]\""
    );
}

#[cfg(unix)]
#[tokio::test]
async fn a_commands_values_are_single_arguments_and_never_options() {
    let folder = tempfile::tempdir().unwrap();
    let build = |arguments: Value| {
        command(
            json!({"command": arguments, "parameters": {"a": "Any", "b": {"optional": true}}}),
            folder.path(),
        )
    };
    let tool = build(json!(["printf", "<%s>", "{a}", "--b={b}", "{{a}} {x y}"])).unwrap();
    let text = "$(echo x); `id` * ${HOME} {b}";
    assert_eq!(tool.call(json!({"a": text})).await.unwrap(), format!("<{text}><{{a}} {{x y}}>"));
    assert_eq!(tool.call(json!({"a": "", "b": "-1"})).await.unwrap(), "<><--b=-1><{a} {x y}>");
    assert_has(tool.call(json!({"a": "--help"})).await.unwrap_err(), "would be read as an option");

    let after_dashes = build(json!(["cat", "--", "{a}", "{b}"])).unwrap();
    let failure = after_dashes.call(json!({"a": "--help"})).await.unwrap_err();
    assert!(failure.contains("exit status: 1") && failure.contains("--help"), "{failure}");
    assert_has(build(json!(["{a}", "{b}"])).unwrap_err().to_string(), "the program must be fixed");
    assert_has(build(json!(["cat", "{a}"])).unwrap_err().to_string(), "no argument of command holds {b}");
}

#[cfg(unix)]
#[tokio::test]
async fn a_command_is_ended_with_its_children_when_it_takes_or_writes_too_much() {
    use std::io::Read;

    let folder = tempfile::tempdir().unwrap();
    let run = async |definition| command(definition, folder.path()).unwrap().call(json!({})).await;
    assert_has(run(json!({"command": ["yes"]})).await.unwrap_err(), "was stopped");

    // The pipe stays open for as long as the grandchild lives, and it writes only if it outlives the time-out.
    run(json!({"command": ["mkfifo", "pipe"]})).await.unwrap();
    let path = folder.path().join("pipe");
    let reader =
        std::thread::spawn(|| std::fs::File::open(path).unwrap().read_to_end(&mut Vec::new()).unwrap());
    let slow = json!({"command": ["sh", "-c", "(sleep 20; echo alive) > pipe & wait"], "timeout": 2});
    assert_has(run(slow).await.unwrap_err(), "timed out");
    assert_eq!(reader.join().unwrap(), 0);
}

//! Asks a server that runs on this machine, for what only one with the model loaded can do or check.

use anyhow::{Context, Result, anyhow, bail};
use pavio_ledger::{Ledger, RunningServer};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

/// `None` if no server answered. `request` gets the URL of `path`.
pub async fn ask(
    ledger: &Ledger,
    path: &[&str],
    request: impl Fn(&Client, Url) -> RequestBuilder,
) -> Result<Option<Response>> {
    ask_among(ledger, path, |_| true, request).await
}

/// Several servers may share the ledger, each with other models, and one may just have died.
pub async fn ask_among(
    ledger: &Ledger,
    path: &[&str],
    is_wanted: impl Fn(&Url) -> bool,
    request: impl Fn(&Client, Url) -> RequestBuilder,
) -> Result<Option<Response>> {
    let (client, mut lacking) = (Client::builder().no_proxy().build()?, None);
    for RunningServer { url, token } in ledger.running_servers().await? {
        let Some(route) = Some(with_path(&url, path)?).filter(&is_wanted) else { continue };
        let response = match request(&client, route).bearer_auth(token).send().await {
            Ok(response) => response,
            Err(error) if error.is_connect() => continue,
            Err(error) => return Err(error).with_context(|| format!("the server at {url} gave no answer")),
        };
        match response.status() {
            status if status.is_success() => return Ok(Some(response)),
            // Replicas on other machines have the same loopback address, and each takes only its own token.
            StatusCode::UNAUTHORIZED => continue,
            _ => match refusal(response).await {
                (code, message) if code == "model_not_found" => lacking = Some(anyhow!(message)),
                (_, message) => bail!(message),
            },
        }
    }
    lacking.map_or(Ok(None), Err)
}

pub fn with_path(root: &str, path: &[&str]) -> Result<Url> {
    let mut url = Url::parse(root)
        .ok()
        .with_context(|| format!("`{root}` should look like http://127.0.0.1:8000/v1"))?;
    url.path_segments_mut().ok().context("it is no address of a server")?.pop_if_empty().extend(path);
    Ok(url)
}

/// Its code and its message.
pub async fn refusal(response: Response) -> (String, String) {
    let (status, reply) = (response.status(), response.json::<Value>().await.unwrap_or_default());
    let text = |field: &str| reply["error"][field].as_str().map(str::to_owned);
    (text("code").unwrap_or_default(), text("message").unwrap_or(format!("the server answered {status}")))
}

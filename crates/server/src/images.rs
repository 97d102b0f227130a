//! Reads the images that a conversation names: from data URLs, from the key's files, and from hosts that the operator lists.

use std::str::FromStr;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use pavio_chat::{Conversation, ImageSource, MAX_IMAGES};
use pavio_ledger::Part;
use pavio_runtime::{Portion, ServedModel};
use reqwest::Url;
use reqwest::redirect::{Attempt, Policy};

use crate::app::App;
use crate::error::ApiError;
use crate::files::File;
use crate::governance::Call;
use crate::limits::{MAX_FETCH_TIME, MAX_IMAGE_BYTES, MAX_IMAGES_BYTES};

const MAX_REDIRECTS: usize = 5;

/// A host that images may be fetched from. Without a port, only on the usual one of HTTP or HTTPS.
#[derive(Clone, Debug)]
pub struct ImageHost {
    name: String,
    port: Option<u16>,
}

impl FromStr for ImageHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "it takes a host, such as images.example.com or 10.0.0.5:9000";
        let url = Url::parse(&format!("http://{text}"))
            .ok()
            .filter(|_| !text.contains(['/', '@', '?', '#', '*', ',']));
        let name = url.as_ref().and_then(Url::host_str).ok_or(EXPECTED)?.to_owned();
        Ok(Self { name, port: text.rsplit_once(':').and_then(|(_, port)| port.parse().ok()) })
    }
}

impl ImageHost {
    fn serves(&self, url: &Url) -> bool {
        let has_port =
            self.port.map_or(url.port().is_none(), |port| url.port_or_known_default() == Some(port));
        matches!(url.scheme(), "http" | "https") && url.host_str() == Some(&self.name) && has_port
    }
}

pub struct Fetcher {
    hosts: Arc<[ImageHost]>,
    /// `None` without hosts.
    client: Option<reqwest::Client>,
}

impl Fetcher {
    pub fn new(hosts: &[ImageHost]) -> Result<Self, reqwest::Error> {
        let hosts: Arc<[ImageHost]> = hosts.into();
        let listed = hosts.clone();
        let follow = move |attempt: Attempt| {
            let is_allowed = attempt.previous().len() <= MAX_REDIRECTS
                && listed.iter().any(|host| host.serves(attempt.url()));
            if is_allowed {
                attempt.follow()
            } else {
                attempt.error("it leads to a host that is not listed, or on and on")
            }
        };
        let builder =
            reqwest::Client::builder().redirect(Policy::custom(follow)).referer(false).user_agent("pavio");
        Ok(Self { client: (!hosts.is_empty()).then(|| builder.build()).transpose()?, hosts })
    }

    /// It stops once it has more than `limit` bytes.
    async fn fetch(&self, url: &str, limit: usize) -> Result<Vec<u8>, String> {
        let url = Url::parse(url).map_err(|_| "it is neither a data URL nor a web address")?;
        let Some(client) = self.client.as_ref().filter(|_| self.hosts.iter().any(|host| host.serves(&url)))
        else {
            return Err(
                "this server fetches only from the hosts of its --image-host; send a data URL or a file's id"
                    .into(),
            );
        };
        let failed = |error: reqwest::Error| match std::error::Error::source(&error) {
            Some(cause) => format!("it cannot be fetched: {cause}"),
            None => format!("it cannot be fetched: {}", error.without_url()),
        };
        let mut reply =
            client.get(url).send().await.and_then(reqwest::Response::error_for_status).map_err(failed)?;
        let mut bytes = Vec::new();
        while bytes.len() <= limit
            && let Some(chunk) = reply.chunk().await.map_err(failed)?
        {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}

/// The bytes of a data URL in base64, or any other URL as it is.
pub fn source_of_url(param: &str, url: &str) -> Result<ImageSource, ApiError> {
    let Some(data) = url.get(..5).filter(|scheme| scheme.eq_ignore_ascii_case("data:")).map(|_| &url[5..])
    else {
        return Ok(ImageSource::Url(url.to_owned()));
    };
    let expected = || ApiError::invalid(param, "expected a data URL such as data:image/png;base64,iVBOR…");
    source_of_base64(param, data.split_once(";base64,").ok_or_else(expected)?.1)
}

/// The `base64` command breaks its lines.
pub fn source_of_base64(param: &str, text: &str) -> Result<ImageSource, ApiError> {
    let bytes = STANDARD.decode(String::from_iter(text.split_ascii_whitespace()));
    Ok(ImageSource::Bytes(
        bytes.map_err(|error| ApiError::invalid(param, format!("it is not base64: {error}")))?.into(),
    ))
}

/// Gives every image of the conversation its bytes, and the memory that those hold.
pub async fn read_all(
    app: &App,
    call: &Call,
    model: &ServedModel,
    conversation: &mut Conversation,
) -> Result<Vec<Portion>, ApiError> {
    model.vision_for(conversation)?;
    read_where(app, call, conversation, |_| true).await
}

/// Reads only those that are this server's files. An upstream fetches URLs itself.
pub async fn read_files(
    app: &App,
    call: &Call,
    conversation: &mut Conversation,
) -> Result<Vec<Portion>, ApiError> {
    if let Some(extra) = conversation.images().nth(MAX_IMAGES) {
        return Err(ApiError::invalid(
            &extra.param,
            format!("a request may have {MAX_IMAGES} images; send fewer"),
        ));
    }
    read_where(app, call, conversation, |source| matches!(source, ImageSource::File(_))).await
}

async fn read_where(
    app: &App,
    call: &Call,
    conversation: &mut Conversation,
    is_wanted: fn(&ImageSource) -> bool,
) -> Result<Vec<Portion>, ApiError> {
    // Earlier turns may have brought more files, and more subjects.
    let files = conversation.images().filter_map(|image| match &image.source {
        ImageSource::File(id) => Some(id.clone()),
        _ => None,
    });
    call.tie_to_subjects(&Vec::from_iter(files)).await?;
    let (mut memory, mut num_bytes) = (Vec::new(), 0);
    let deadline = tokio::time::Instant::now() + MAX_FETCH_TIME;
    for image in Vec::from_iter(conversation.images_mut().filter(|image| is_wanted(&image.source))) {
        let (param, limit) = (&image.param, MAX_IMAGE_BYTES.min(MAX_IMAGES_BYTES - num_bytes));
        let bytes: Arc<[u8]> = match &image.source {
            ImageSource::Bytes(bytes) => bytes.clone(),
            ImageSource::File(id) => read_file(app, call, param, id, limit).await?.into(),
            ImageSource::Url(url) => {
                let _arriving = app.memory.kept.take_now(call.scope(), limit)?;
                let too_slow =
                    |_| Err(format!("a request's images must arrive within {} s", MAX_FETCH_TIME.as_secs()));
                let fetched = tokio::time::timeout_at(deadline, app.image_fetcher.fetch(url, limit)).await;
                fetched.unwrap_or_else(too_slow).map_err(|reason| ApiError::invalid(param, reason))?.into()
            }
        };
        if bytes.len() > limit {
            return Err(too_large(param));
        }
        num_bytes += bytes.len();
        memory.push(app.memory.kept.take_now(call.scope(), bytes.len())?);
        image.source = ImageSource::Bytes(bytes);
    }
    Ok(memory)
}

fn too_large(param: &str) -> ApiError {
    let (each, all) = (MAX_IMAGE_BYTES >> 20, MAX_IMAGES_BYTES >> 20);
    ApiError::invalid(
        param,
        format!("an image may take {each} MiB, and a request's {all} MiB in all; compress it"),
    )
}

async fn read_file(app: &App, call: &Call, param: &str, id: &str, limit: usize) -> Result<Vec<u8>, ApiError> {
    let file = File::find(app, call, param, id).await?;
    if file.details.bytes > limit as u64 {
        return Err(too_large(param));
    }
    let (id, secret) = (&file.object.id, file.secret(param)?);
    let parts = app.governance.ledger.parts(id, secret, 0..i64::MAX).await?;
    Ok(Vec::from_iter(parts.into_iter().map(|Part { bytes, .. }| bytes)).concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_serves_only_its_own_name_and_port() {
        let serves = |host: &str, url: &str| host.parse::<ImageHost>().unwrap().serves(&url.parse().unwrap());
        for (host, url) in [
            ("Img.example", "https://img.EXAMPLE:443/a"),
            ("img.example:80", "http://img.example/"),
            ("[::1]:9", "http://[::1]:9/"),
        ] {
            assert!(serves(host, url), "{url}");
        }
        for url in [
            "http://img.example:81/",
            "http://img.example.other/",
            "http://img.example@other/",
            "ftp://img.example/",
            "http://a.img.example/",
        ] {
            assert!(!serves("img.example", url), "{url}");
        }
        assert!(
            ["", "https://img.example", "*.example", "a,b"]
                .iter()
                .all(|text| text.parse::<ImageHost>().is_err())
        );
    }
}

//! The hub's HTTP API, for one repository. It reads the same variables as `huggingface_hub`.

use crate::progress::progress_bar;
use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    sync::OnceLock,
    thread,
    time::Duration,
};

use indicatif::ProgressBar;
use reqwest::{
    Method, StatusCode, Url,
    blocking::{self, Response},
    header,
    redirect::Policy,
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    DEFAULT_BRANCH,
    cache::{Blob, is_commit},
    failure::Failure,
    home, variable,
};

/// The longest silence, unless `HF_HUB_DOWNLOAD_TIMEOUT` is set. A mirror may need longer to fill its cache.
const TIMEOUT: Duration = Duration::from_secs(30);
/// For a whole answer about a repository.
const API_TIMEOUT: Duration = Duration::from_secs(15);
/// Before each repeat of a request that failed.
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
/// A revision's own list of files may be cut short when it is this long.
const MAX_SIBLINGS: usize = 1000;
/// Each lists 1,000 files.
const MAX_PAGES: usize = 1000;
/// Smaller files get no progress bar.
const MIN_SHOWN_BYTES: u64 = 1 << 20;

/// The digest of a file, on a redirect to wherever it is stored. That place has an ETag of its own.
const LINKED_ETAG: &str = "x-linked-etag";

pub struct RemoteCommit {
    pub id: String,
    pub file_names: Vec<String>,
}

pub struct RemoteFile {
    pub etag: String,
    pub size: Option<u64>,
}

pub struct Client {
    id: String,
    endpoint: Url,
    timeout: Duration,
    /// Made at the first request, which a start from the cache never makes.
    http: OnceLock<reqwest::Result<blocking::Client>>,
}

impl Client {
    pub fn new(id: &str) -> Result<Self, Failure> {
        let endpoint = Url::parse(variable("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co"));
        let endpoint = endpoint.ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or(Failure::Setting("HF_ENDPOINT is not an http or https URL".into()))?;
        let timeout = match variable("HF_HUB_DOWNLOAD_TIMEOUT").map(|text| text.parse::<u32>()) {
            None => TIMEOUT,
            Some(Ok(seconds @ 1..)) => Duration::from_secs(seconds.into()),
            Some(_) => {
                return Err(Failure::Setting("HF_HUB_DOWNLOAD_TIMEOUT is not a count of seconds".into()));
            }
        };
        Ok(Self { id: id.to_owned(), endpoint, timeout, http: OnceLock::new() })
    }

    /// What a revision stands for now.
    pub fn commit(&self, revision: &str) -> Result<RemoteCommit, Failure> {
        self.resolve(revision, &PAUSES)
    }

    /// The files of a commit that `revision` once stood for. A list that is not `needed` is asked for only once, so as
    /// not to hold up a start that can do without it.
    pub fn file_names(&self, commit: &str, revision: &str, needed: bool) -> Result<Vec<String>, Failure> {
        let pauses: &[_] = if needed { &PAUSES } else { &[] };
        let found = match self.resolve(commit, pauses) {
            // Some mirrors describe only branches.
            Err(failure @ Failure::Status { status: StatusCode::NOT_FOUND, .. }) => {
                let branch = if is_commit(revision) { DEFAULT_BRANCH } else { revision };
                self.resolve(branch, pauses).ok().filter(|newest| newest.id == commit).ok_or(failure)
            }
            found => found,
        };
        Ok(found?.file_names)
    }

    fn resolve(&self, revision: &str, pauses: &[Duration]) -> Result<RemoteCommit, Failure> {
        #[derive(Deserialize)]
        struct About {
            sha: String,
            #[serde(default)]
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = self.url(&["api", "models"], ["revision", revision]);
        let (About { sha, siblings }, _) = retry(pauses, || self.ask(&url))?;
        if !is_commit(&sha) {
            return Err(Failure::Foreign(format!("{sha:.80?} is no commit")));
        }
        let file_names = match siblings.len() {
            1..MAX_SIBLINGS => siblings.into_iter().map(|sibling| sibling.rfilename).collect(),
            _ => self.walk_tree(&sha, pauses)?,
        };
        Ok(RemoteCommit { id: sha, file_names })
    }

    fn walk_tree(&self, commit: &str, pauses: &[Duration]) -> Result<Vec<String>, Failure> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
        }
        let (mut url, mut names) = (self.url(&["api", "models"], ["tree", commit]), Vec::new());
        url.set_query(Some("recursive=true"));
        for _ in 0..MAX_PAGES {
            let (entries, next) = retry(pauses, || self.ask::<Vec<Entry>>(&url))?;
            names.extend(entries.into_iter().filter(|entry| entry.r#type == "file").map(|entry| entry.path));
            let Some(next) = next else { return Ok(names) };
            url = next;
        }
        Err(Failure::Foreign("the list of files does not end".into()))
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile, Failure> {
        let reply =
            retry(&PAUSES, || self.send(Method::HEAD, self.file_url(commit, name), |request| request))?;
        let etag = text(&reply, LINKED_ETAG).or(text(&reply, "etag"));
        let etag = etag.ok_or(Failure::Foreign("it has no ETag".into()))?;
        let own_size = text(&reply, "content-length").filter(|_| reply.status().is_success());
        Ok(RemoteFile {
            etag: etag.trim_start_matches("W/").trim_matches('"').to_owned(),
            size: text(&reply, "x-linked-size").or(own_size).and_then(|size| size.parse().ok()),
        })
    }

    /// Fills `blob`, going on from wherever an earlier try stopped.
    pub fn download(&self, commit: &str, name: &str, blob: &Blob) -> Result<(), Failure> {
        let bar = match blob.size() {
            Some(size @ MIN_SHOWN_BYTES..) => progress_bar(format!("Downloading {name}"), size),
            _ => ProgressBar::hidden(),
        };
        let download = || {
            let mut partial = blob.resume()?;
            self.append(self.file_url(commit, name), &mut partial, blob.size(), &bar)?;
            blob.finish(partial)
        };
        // A long download may break often, so it gives up only after a round of tries that got no further.
        let mut furthest = 0;
        loop {
            match retry(&PAUSES, download) {
                Err(Failure::Network(_)) if bar.position() > furthest + MIN_SHOWN_BYTES => {
                    furthest = bar.position();
                }
                result => return result,
            }
        }
    }

    fn append(&self, url: Url, file: &mut File, size: Option<u64>, bar: &ProgressBar) -> Result<(), Failure> {
        let start = Some(file.metadata()?.len()).filter(|&len| len < size.unwrap_or(0)).unwrap_or(0);
        let reply = self.send(Method::GET, url, |request| match start {
            0 => request,
            _ => request.header(header::RANGE, format!("bytes={start}-")),
        })?;
        // A server may ignore the range.
        let start = if reply.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        file.set_len(start)?;
        bar.set_position(start);
        let mut body = BufReader::with_capacity(1 << 20, reply);
        while let bytes @ [_, ..] = body.fill_buf().map_err(|error| Failure::network(&error))? {
            let num_bytes = bytes.len();
            file.write_all(bytes)?;
            body.consume(num_bytes);
            bar.inc(num_bytes as u64);
            if size.is_some_and(|size| bar.position() > size) {
                return Err(Failure::Garbled);
            }
        }
        // Behind a proxy that drops the length, a broken connection looks like the file's end.
        match size.is_some_and(|size| bar.position() < size) {
            true => Err(Failure::Network("the connection closed before the file's end".into())),
            false => Ok(()),
        }
    }

    /// Gives the address of the next page too.
    fn ask<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>), Failure> {
        let reply = self.send(Method::GET, url.clone(), |it| it.timeout(API_TIMEOUT.min(self.timeout)))?;
        let next = text(&reply, "link").unwrap_or_default().split('<').find(|it| it.contains("rel=\"next\""));
        let next = next.and_then(|link| url.join(link.split_once('>')?.0).ok());
        let body = reply.bytes().map_err(|error| Failure::network(&error))?;
        Ok((serde_json::from_slice(&body).map_err(|error| Failure::Foreign(error.to_string()))?, next))
    }

    /// Gives a success, or a redirect that describes a file. The token goes to the hub alone.
    fn send(
        &self,
        method: Method,
        mut url: Url,
        adjust: impl Fn(blocking::RequestBuilder) -> blocking::RequestBuilder,
    ) -> Result<Response, Failure> {
        let http = self.http()?;
        for _ in 0..MAX_REDIRECTS {
            let mut request = http.request(method.clone(), url.clone());
            if let Some(token) = token().filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            let request = adjust(request.header(header::ACCEPT_ENCODING, "identity"));
            let reply = request.send().map_err(|error| Failure::network(&error.without_url()))?;
            let status = reply.status();
            let location = text(&reply, "location").filter(|_| status.is_redirection());
            match location.and_then(|location| url.join(location).ok()) {
                Some(_) if method == Method::HEAD && text(&reply, LINKED_ETAG).is_some() => return Ok(reply),
                Some(next) => url = next,
                None if status.is_success() => return Ok(reply),
                None => {
                    let code = text(&reply, "x-error-code").unwrap_or_default().to_owned();
                    let seconds = text(&reply, "retry-after").and_then(|seconds| seconds.parse().ok());
                    return Err(Failure::Status {
                        status,
                        code,
                        retry_after: seconds.map(Duration::from_secs),
                    });
                }
            }
        }
        Err(Failure::Foreign("it redirects without end".into()))
    }

    fn http(&self) -> Result<&blocking::Client, Failure> {
        if is_set("HF_HUB_OFFLINE") {
            return Err(Failure::Offline);
        }
        let build = || {
            let builder =
                blocking::Client::builder().user_agent(concat!("pavio/", env!("CARGO_PKG_VERSION")));
            // The timeout holds for each read, not for a whole file. HTTP/2 would put all files on one connection.
            builder.timeout(self.timeout).redirect(Policy::none()).http1_only().build()
        };
        self.http.get_or_init(build).as_ref().map_err(|error| Failure::network(error))
    }

    fn file_url(&self, commit: &str, name: &str) -> Url {
        self.url(&[], ["resolve", commit].into_iter().chain(name.split('/')))
    }

    /// The repository's name between two runs of segments.
    fn url<'a>(&self, before: &[&str], after: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        let mut segments = url.path_segments_mut().expect("an http URL has a path");
        segments.pop_if_empty().extend(before).extend(self.id.split('/')).extend(after);
        drop(segments);
        url
    }
}

fn retry<T>(pauses: &[Duration], attempt: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
    for &pause in pauses {
        match attempt() {
            Err(Failure::Status { retry_after: Some(asked), status, .. })
                if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() =>
            {
                thread::sleep(asked.min(MAX_RETRY_AFTER));
            }
            Err(failure) if failure.is_transient() => thread::sleep(pause),
            result => return result,
        }
    }
    attempt()
}

fn text<'a>(reply: &'a Response, header: &str) -> Option<&'a str> {
    reply.headers().get(header)?.to_str().ok()
}

fn token() -> Option<String> {
    let saved =
        || fs::read_to_string(variable("HF_TOKEN_PATH").map_or(home().join("token"), Into::into)).ok();
    let token = variable("HF_TOKEN").or_else(saved).filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

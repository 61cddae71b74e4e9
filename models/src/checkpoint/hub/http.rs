//! Requests to a hub. An error of the kind `Unavailable` means that it could not be reached.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tefra::{Error, ErrorKind, Result};
use tefra_datasets::internal::client_for;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::{Agent, Body, RequestBuilder};

use super::{Hub, is_plain_name};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 5;
/// How often a request is made again, and the longest wait that a server can ask for before that: the hub
/// counts requests in windows of five minutes.
pub const RETRIES: u32 = 3;
const MAX_BACKOFF: Duration = Duration::from_secs(301);

/// The wait before a request is made again, after this many earlier retries.
pub fn backoff(retries: u32) -> Duration {
    Duration::from_millis(250 << retries)
}

/// One revision of one model, on a hub.
pub struct HubClient {
    agent: Agent,
    hub: Hub,
    /// Whether the hub has refused the token, which a public model does not need.
    is_token_stale: AtomicBool,
    model: String,
    revision: String,
}

/// What the hub says of a file.
pub struct FileMetadata {
    commit: String,
    /// A hash of the contents: SHA-256 for a large file.
    pub etag: String,
    pub size: Option<u64>,
}

enum Lookup {
    Found(FileMetadata),
    /// A mirror may not say in which commit.
    Absent {
        commit: Option<String>,
    },
}

impl HubClient {
    pub fn new(hub: &Hub, model: &str, revision: &str) -> Result<Self> {
        let agent = client_for(&hub.endpoint)?
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(hub.read_timeout))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .accept_encoding("identity")
            .build()
            .into();
        Ok(Self {
            agent,
            hub: hub.clone(),
            is_token_stale: false.into(),
            model: model.into(),
            revision: revision.into(),
        })
    }

    /// The commit that the revision stands for. A busy hub is not waited for if there is a copy to use instead.
    pub fn commit(&self, is_cached: bool) -> Result<String> {
        match self.head("config.json", if is_cached { 0 } else { RETRIES })? {
            Lookup::Found(metadata) => Ok(metadata.commit),
            Lookup::Absent { .. } => Err(self.unknown()),
        }
    }

    fn unknown(&self) -> Error {
        let Self { hub: Hub { endpoint, .. }, model, revision, .. } = self;
        let message = format!("{endpoint} has no model {model} with a config.json at {revision}; check the name");
        Error::new(ErrorKind::Io, message)
    }

    /// Puts a file among the blobs, whole and checked or not at all, and returns its name there.
    pub fn fetch(&self, file: &str, commit: &str, blobs: &Path) -> Result<Option<String>> {
        match self.head(file, RETRIES)? {
            Lookup::Absent { commit: other } if other.as_deref().is_none_or(|other| other == commit) => Ok(None),
            Lookup::Found(metadata) if metadata.commit == commit => {
                if !blobs.join(&metadata.etag).is_file() {
                    self.download(&self.url(file), &metadata, blobs)?;
                }
                Ok(Some(metadata.etag))
            }
            _ => {
                let message = format!("{} changed while it was being fetched; try again", self.model);
                Err(Error::new(ErrorKind::Io, message))
            }
        }
    }

    /// Removes a snapshot's file and its blob if the hub describes another, and then says how they differ.
    pub fn discard_if_damaged(&self, path: &Path, commit: &str, blobs: &Path) -> Option<String> {
        let file = path.file_name()?.to_str().filter(|name| is_plain_name(name))?;
        let Lookup::Found(metadata) = self.head(file, 0).ok()? else { return None };
        let why = metadata.difference(path).ok()?.filter(|_| metadata.commit == commit)?;
        drop(fs::remove_file(blobs.join(&metadata.etag)));
        fs::remove_file(path).ok().map(|()| why)
    }

    fn url(&self, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.hub.endpoint, self.model, self.revision.replace('/', "%2F"))
    }

    /// Adds the token to a request for a URL on the hub itself.
    fn authorized<B>(&self, request: RequestBuilder<B>, url: &str) -> RequestBuilder<B> {
        match &self.hub.token {
            Some(token)
                if origin(url) == origin(&self.hub.endpoint) && !self.is_token_stale.load(Ordering::Relaxed) =>
            {
                request.header("Authorization", format!("Bearer {token}"))
            }
            _ => request,
        }
    }

    /// The hub describes a large file in its redirect to the store, which is therefore not followed.
    fn head(&self, file: &str, retries: u32) -> Result<Lookup> {
        let mut url = self.url(file);
        for _ in 0..=MAX_REDIRECTS {
            let request = || self.authorized(self.agent.head(&url), &url).config().max_redirects(0).build().call();
            let mut reply = with_retries(&url, retries, request)?;
            if reply.status() == 401 && self.hub.token.is_some() && !self.is_token_stale.swap(true, Ordering::Relaxed) {
                reply = with_retries(&url, retries, request)?;
            }
            let header = |name| header(&reply, name);
            let onward = header("location").map(|location| resolve(&url, location)).filter(|target| {
                header("x-linked-etag").is_none()
                    && (origin(target) == origin(&url) || header("x-repo-commit").is_none())
            });
            match (reply.status().as_u16(), onward) {
                (404, _) if header("x-error-code").is_some_and(|code| code != "EntryNotFound") => {
                    return Err(self.unknown());
                }
                (404, _) => return Ok(Lookup::Absent { commit: header("x-repo-commit").map(String::from) }),
                (300..400, Some(target)) => url = target,
                (200..400, _) => {
                    let name = |what: &str, value: Option<&str>| {
                        let value = value.unwrap_or_default().trim_start_matches("W/").trim_matches('"');
                        let wrong = || format!("{url} gave {value:?} as its {what}; is HF_ENDPOINT a model hub?");
                        is_plain_name(value).then(|| value.to_owned()).ok_or_else(|| Error::new(ErrorKind::Io, wrong()))
                    };
                    let length = header("content-length").filter(|_| reply.status().is_success());
                    return Ok(Lookup::Found(FileMetadata {
                        commit: name("commit", header("x-repo-commit"))?,
                        etag: name("hash", header("x-linked-etag").or(header("etag")))?,
                        size: header("x-linked-size").or(length).and_then(|size| size.parse().ok()),
                    }));
                }
                _ => return Err(refusal(&url, &reply)),
            }
        }
        Err(Error::new(ErrorKind::Io, format_args!("{} redirects without end", self.url(file))))
    }

    /// A file's bytes from this offset, or from 0 if the server cannot do that; and which of the two it is.
    pub(super) fn contents_from(&self, url: &str, offset: u64) -> Result<(u64, impl Read + use<>)> {
        let request = || {
            let request = self.authorized(self.agent.get(url), url);
            if offset > 0 { request.header("Range", format!("bytes={offset}-")) } else { request }.call()
        };
        let reply = with_retries(url, RETRIES, request)?;
        let range = header(&reply, "content-range").unwrap_or_default();
        let start = match reply.status().as_u16() {
            200 => 0,
            206 if range.starts_with(&format!("bytes {offset}-")) => offset,
            206 | 416 if offset > 0 => return self.contents_from(url, 0),
            _ => return Err(refusal(url, &reply)),
        };
        Ok((start, reply.into_body().into_reader()))
    }
}

/// A header's value, if it is printable ASCII.
fn header<'a>(reply: &'a Response<Body>, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

/// A URL up to its path.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

/// Where a redirect from a URL leads.
fn resolve(url: &str, location: &str) -> String {
    let base = if location.starts_with("http://") || location.starts_with("https://") {
        ""
    } else if location.starts_with("//") {
        url.split("//").next().unwrap_or_default()
    } else if location.starts_with('/') {
        origin(url)
    } else {
        url.split('?').next().unwrap_or_default().trim_end_matches(|c| c != '/')
    };
    [base, location].concat()
}

fn is_busy(reply: &Response<Body>) -> bool {
    matches!(reply.status().as_u16(), 408 | 429 | 500..)
}

/// The wait that a reply asks for. The hub's `RateLimit: "resolvers";r=0;t=55` says that no request remains for 55 s,
/// and perhaps a fraction more.
fn retry_after(reply: &Response<Body>) -> Option<Duration> {
    let limit =
        |key| header(reply, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse().ok());
    let until_reset = limit("t=").filter(|_| limit("r=") == Some(0_u64)).map(|seconds| seconds.saturating_add(1));
    until_reset.or_else(|| header(reply, "retry-after")?.parse().ok()).map(Duration::from_secs)
}

/// Makes a request again while the server says that it is busy, or the connection fails. One that has timed out has
/// been waited for long enough.
fn with_retries(
    url: &str,
    retries: u32,
    request: impl Fn() -> Result<Response<Body>, ureq::Error>,
) -> Result<Response<Body>> {
    let unreachable = |cause| Error::new(ErrorKind::Unavailable, format_args!("{url} cannot be reached: {cause}"));
    for retry in 0..retries {
        let (trouble, asked) = match request() {
            Ok(reply) if is_busy(&reply) => (format!("answered {}", reply.status()), retry_after(&reply)),
            Err(ureq::Error::Io(cause)) => (format!("cannot be reached: {cause}"), None),
            outcome => return outcome.map_err(unreachable),
        };
        let wait = asked.unwrap_or(backoff(retry)).min(MAX_BACKOFF);
        tracing::warn!("{url} {trouble}; asking again in {wait:?}");
        std::thread::sleep(wait);
    }
    request().map_err(unreachable)
}

fn refusal(url: &str, reply: &Response<Body>) -> Error {
    let (kind, advice) = match reply.status().as_u16() {
        _ if header(reply, "x-error-code") == Some("GatedRepo") => {
            (ErrorKind::Io, "the model is gated: ask for access on its page, and set HF_TOKEN")
        }
        401 | 403 => (ErrorKind::Io, "check the name; for a private or gated model, set HF_TOKEN"),
        429 => (ErrorKind::Unavailable, "try again later, or set HF_TOKEN for a higher limit"),
        _ if is_busy(reply) => (ErrorKind::Unavailable, "try again later"),
        _ => (ErrorKind::Io, "is HF_ENDPOINT a model hub?"),
    };
    let reason = header(reply, "x-error-message").map(|reason| format!(" ({reason:.300})")).unwrap_or_default();
    Error::new(kind, format_args!("{url} answered {}{reason}; {advice}", reply.status()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_redirect_may_leave_out_the_scheme_the_host_or_the_folder() {
        let from = |location| super::resolve("https://hub.test:8/a/b?c=/d", location);
        assert_eq!(from("http://other.test/x"), "http://other.test/x");
        assert_eq!(from("//other.test/x"), "https://other.test/x");
        assert_eq!(from("/x?y=https://z"), "https://hub.test:8/x?y=https://z");
        assert_eq!(from("x"), "https://hub.test:8/a/x");
    }
}

//! Fetching a model's files from a Hugging Face hub, into the cache that the hub's own clients use.

#[cfg(feature = "hub")]
mod download;
#[cfg(feature = "hub")]
mod http;
mod repository;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, fs};

use tefra::{Error, ErrorKind, Result};

pub(crate) use repository::{Repository, is_plain_name};

const ENDPOINT: &str = "https://huggingface.co";
/// How long a server may stay silent, at least. A slow download that keeps moving is never cut off.
const READ_TIMEOUT: Duration = Duration::from_secs(120);

/// Where `hf:owner/name` comes from, and where it is kept.
///
/// Without the Cargo feature `hub`, only what is in the cache can be opened.
#[derive(Clone)]
#[must_use]
pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    offline: bool,
    read_timeout: Duration,
}

impl Hub {
    /// A hub at this URL, with no token, and the folder of its cache.
    pub fn new(endpoint: &str, cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: cache.into(),
            token: None,
            offline: false,
            read_timeout: READ_TIMEOUT,
        }
    }

    /// The hub of `HF_ENDPOINT`, `HF_HUB_CACHE`, `HF_HOME`, `HF_TOKEN`, `HF_TOKEN_PATH`, `HF_HUB_OFFLINE` and their
    /// kin, with the defaults of the hub's own clients. It fails if they leave no place for the cache, or a timeout
    /// is no number.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let path = |name| {
            let value = PathBuf::from(variable(name)?);
            Some(value.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or(value))
        };
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| in_home("hub"));
        let cache =
            cache.ok_or_else(|| Error::new(ErrorKind::Io, "there is no home folder for models; set HF_HOME"))?;

        let stored_token = || fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = variable("HF_TOKEN").or_else(stored_token).map(|token| token.trim().to_owned());
        let is_on =
            |name| variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&value.to_lowercase()[..]));
        let mut read_timeout = READ_TIMEOUT;
        for name in ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"] {
            let Some(text) = variable(name) else { continue };
            let wrong = |_| Error::new(ErrorKind::Invalid, format_args!("{name} is {text:?}; expected whole seconds"));
            read_timeout = read_timeout.max(Duration::from_secs(text.trim().parse::<u32>().map_err(wrong)?.into()));
        }
        Ok(Self {
            read_timeout,
            token: token.filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            ..Self::new(variable("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT), cache)
        })
    }

    /// The token for private and gated models. It is sent to the hub's own host, and to no other.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Whether to use only the cache.
    pub fn offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub")
            .field("endpoint", &self.endpoint)
            .field("cache", &self.cache)
            .field("has_token", &self.token.is_some())
            .field("offline", &self.offline)
            .field("read_timeout", &self.read_timeout)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hub_of(variables: &[(&str, &str)]) -> Hub {
        let variable = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1.to_owned());
        Hub::from_variables(variable).unwrap()
    }

    #[test]
    fn the_variables_mean_what_they_do_to_the_hubs_own_clients() {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().to_str().unwrap();
        let plain = hub_of(&[("XDG_CACHE_HOME", home)]);
        assert_eq!(plain.cache, folder.path().join("huggingface").join("hub"));
        assert!(plain.endpoint == ENDPOINT && plain.token.is_none() && !plain.offline);

        fs::write(folder.path().join("token"), "stored\n").unwrap();
        let at_home = hub_of(&[("HF_HOME", home), ("HF_HUB_OFFLINE", "TRUE")]);
        assert_eq!(at_home.cache, folder.path().join("hub"));
        assert!(at_home.token.as_deref() == Some("stored") && at_home.offline);

        let private =
            hub_of(&[("HF_HOME", home), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), ("TRANSFORMERS_OFFLINE", "1")]);
        assert!(private.token.is_none() && private.offline);

        assert_eq!(hub_of(&[("HF_HOME", home), ("HF_HUB_DOWNLOAD_TIMEOUT", "600")]).read_timeout.as_secs(), 600);

        let given = [("HF_HOME", home), ("HF_HUB_CACHE", "kept"), ("HF_TOKEN", "secret"), ("HF_ENDPOINT", "mirror/")];
        let given = hub_of(&given);
        assert!(given.cache.as_os_str() == "kept" && given.endpoint == "mirror");
        assert!(given.token.as_deref() == Some("secret") && !format!("{given:?}").contains("secret"));
    }
}

//! Reads tags, manifests, referrers and blobs, as the OCI distribution specification describes.
//!
//! These requests do not go through `oci_client`, which hides two headers: `Link`, which points to
//! the next page of a list, and `Retry-After`, which says how long a rate limit lasts.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Read};
use std::sync::atomic::Ordering;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::secrets::RegistryAuth;
use oci_client::{Reference, RegistryOperation};
use reqwest::header::{ACCEPT, HeaderMap, LINK, RETRY_AFTER};
use reqwest::{Certificate, Method, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_util::io::{StreamReader, SyncIoBridge};
use url::Url;

use super::{BytesTransferred, CONNECT_TIMEOUT, MAX_PAUSE, MAX_RETRIES, RegistryClient};
use crate::host::store::run_blocking;
use crate::model::{Blob, Cause, Error, Hasher, LogError, Result, Sha256};
use crate::publish::manifest::{
    Descriptor, Digest, INDEX_MEDIA_TYPE, MANIFEST_MEDIA_TYPE, OciIndex,
};
use crate::publish::registry_error::http_status;

const ACCEPTED_MEDIA_TYPES: [&str; 5] = [
    MANIFEST_MEDIA_TYPE,
    INDEX_MEDIA_TYPE,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/json",
];
/// The size limit of a manifest, of a page of a list, and of a blob that is read into memory.
const MAX_DOCUMENT_BYTES: u64 = 32 << 20;
const MAX_PAGES: usize = 10_000;

type Attempt<T> = Result<T, OciDistributionError>;

/// What the reading requests to one repository share.
pub(super) struct RegistryReader {
    http: reqwest::Client,
    /// The repository's address, as in `https://HOST/v2/NAME/`.
    base_url: Url,
    login: RegistryAuth,
    /// The bearer token, if the registry gives one for the login.
    token: Mutex<Option<String>>,
    /// The time before which the registry has asked for no more requests.
    paused_until: Mutex<Instant>,
}

impl RegistryReader {
    pub fn new(
        repository: &Reference,
        config: &ClientConfig,
        login: RegistryAuth,
    ) -> Attempt<Self> {
        let scheme = if config.protocol == ClientProtocol::Http {
            "http"
        } else {
            "https"
        };
        let host = repository.resolve_registry();
        let base_url = format!("{scheme}://{host}/v2/{}/", repository.repository())
            .parse::<Url>()
            .map_err(|error| OciDistributionError::UrlParseError(error.to_string()))?;
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("cudabox/", env!("CARGO_PKG_VERSION")))
            .referer(false)
            .connect_timeout(CONNECT_TIMEOUT);
        for certificate in &config.extra_root_certificates {
            builder = builder.tls_certs_merge([Certificate::from_pem(&certificate.data)?]);
        }
        Ok(Self {
            http: builder.build()?,
            base_url,
            login,
            token: Mutex::default(),
            paused_until: Mutex::new(Instant::now()),
        })
    }

    /// Returns how much is left of the pause that the registry has asked for.
    pub fn remaining_pause(&self) -> Option<Duration> {
        let until = (self.paused_until.lock()).unwrap_or_else(PoisonError::into_inner);
        until.checked_duration_since(Instant::now())
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}{path}", self.base_url.path()));
        url
    }

    async fn send(&self, method: &Method, url: &Url) -> Attempt<Response> {
        // One request's rate limit holds back all the others too.
        if let Some(pause) = self.remaining_pause().filter(|pause| *pause <= MAX_PAUSE) {
            tokio::time::sleep(pause).await;
        }
        let request = (self.http.request(method.clone(), url.clone()))
            .header(ACCEPT, ACCEPTED_MEDIA_TYPES.join(", "));
        let token = (self.token.lock().unwrap_or_else(PoisonError::into_inner)).clone();
        let request = match (token, &self.login) {
            (Some(token), _) => request.bearer_auth(token),
            (None, RegistryAuth::Basic(user, password)) => request.basic_auth(user, Some(password)),
            (None, _) => request,
        };
        let response = request.send().await?;
        tracing::debug!("{method} {} answered {}", url.path(), response.status());

        if matches!(response.status().as_u16(), 429 | 503)
            && let Some(pause) = retry_after(response.headers(), Timestamp::now())
            && let Some(until) = Instant::now().checked_add(pause)
        {
            *(self.paused_until.lock()).unwrap_or_else(PoisonError::into_inner) = until;
        }
        Ok(response)
    }
}

impl RegistryClient {
    pub(super) async fn log_in(&self, operation: RegistryOperation) -> Attempt<()> {
        let reader = &self.reader;
        let token = (self.client)
            .auth(&self.oci_reference, &reader.login, operation)
            .await?;
        *reader.token.lock().unwrap_or_else(PoisonError::into_inner) = token;
        Ok(())
    }

    /// Sends one request. Returns `None` if the registry answers 404.
    async fn request(&self, method: Method, url: &Url) -> Attempt<Option<Response>> {
        let mut response = self.reader.send(&method, url).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            // A token lasts for minutes, and a build may take longer.
            self.log_in(RegistryOperation::Pull).await?;
            response = self.reader.send(&method, url).await?;
        }
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status if status.is_success() => Ok(Some(response)),
            status => Err(OciDistributionError::ServerError {
                code: status.as_u16(),
                url: String::new(),
                message: String::from_utf8_lossy(&body_of(response).await?).into_owned(),
            }),
        }
    }

    /// Looks up a blob with a single request. [`Self::has_blob`] adds retries.
    pub(super) async fn blob_exists(&self, blob: &Blob) -> Attempt<bool> {
        let url = self.reader.url(&format!("blobs/{}", Digest(blob.sha256)));
        match self.request(Method::HEAD, &url).await {
            // Some registries answer 403 for a repository that the first push will create.
            Err(error) if http_status(&error) == Some(403) => Ok(false),
            result => result.map(|response| response.is_some()),
        }
    }

    /// Returns a manifest's bytes, or `None` if the registry does not have it.
    pub async fn pull_manifest(&self, tag_or_digest: &str) -> Result<Option<Vec<u8>>> {
        let url = self.reader.url(&format!("manifests/{tag_or_digest}"));
        let pull = async |_| match self.request(Method::GET, &url).await? {
            Some(response) => body_of(response).await.map(Some),
            None => Ok(None),
        };
        let bytes = self.with_retries("read", MAX_RETRIES, pull).await?;
        if let (Some(bytes), Ok(Digest(expected))) = (&bytes, tag_or_digest.parse())
            && Sha256::of(bytes) != expected
        {
            let name = format!("{}@{tag_or_digest}", self.repository);
            return Err(Error::external(
                Cause::HashMismatch,
                format!("the registry's answer for {name} has another digest"),
                "check the registry, and any proxy in front of it",
            ));
        }
        Ok(bytes)
    }

    /// Reads every page of a list. Returns `None` if the registry does not have the list, which
    /// it shows by 404 or by an error that `means_absent` accepts.
    async fn pages<T: DeserializeOwned>(
        &self,
        path: &str,
        means_absent: fn(&OciDistributionError) -> bool,
    ) -> Result<Option<Vec<T>>> {
        let mut pages = Vec::new();
        let mut visited = HashSet::new();
        let mut url = self.reader.url(path);
        loop {
            let read_page = async |_| match self.page::<T>(&url).await {
                Err(error) if means_absent(&error) => Ok(None),
                result => result,
            };
            let (page, link) = match self.with_retries("read", MAX_RETRIES, read_page).await? {
                Some(page_and_link) => page_and_link,
                None if pages.is_empty() => return Ok(None),
                None => return Err(self.bad_answer("it lacks a page of its own list")),
            };
            pages.push(page);
            let Some(link) = link else {
                return Ok(Some(pages));
            };
            // Only the link's path and query are used, so the login never goes to another host. A
            // registry behind a proxy often does not know its public address anyway.
            let Some(next) = url.join(&link).ok_or_log("read the link to the next page") else {
                return Err(self.bad_answer("its link to the next page is not a URL"));
            };
            url.set_path(next.path());
            url.set_query(next.query());
            if !visited.insert(url.clone()) || pages.len() == MAX_PAGES {
                return Err(self.bad_answer("its list has no last page"));
            }
        }
    }

    /// Reads one page of a list, and its link to the next.
    async fn page<T: DeserializeOwned>(&self, url: &Url) -> Attempt<Option<(T, Option<String>)>> {
        let Some(response) = self.request(Method::GET, url).await? else {
            return Ok(None);
        };
        let link = next_link(response.headers());
        let page = serde_json::from_slice(&body_of(response).await?)?;
        Ok(Some((page, link)))
    }

    /// Returns the error for a manifest or a blob that an image refers to, but that is gone.
    pub fn lacks(&self, part: &str) -> Error {
        Error::external(
            Cause::NotPublished,
            format!("cannot read {}: it lacks {part}", self.repository),
            "publish the image again, and check the registry's rules for deleting old images",
        )
    }

    /// Returns the error for an answer that breaks the specification.
    pub fn bad_answer(&self, reason: &str) -> Error {
        Error::external(
            Cause::Network,
            format!("cannot read {}: {reason}", self.repository),
            "check the registry, and any proxy in front of it",
        )
    }

    /// Lists the repository's tags. Returns `None` if there is no such repository.
    pub async fn tags(&self) -> Result<Option<BTreeSet<String>>> {
        #[derive(Deserialize)]
        struct TagPage {
            /// Some registries write `null` for an empty list.
            tags: Option<Vec<String>>,
        }
        let pages = self.pages::<TagPage>("tags/list", is_unsupported).await?;
        Ok(pages.map(|pages| {
            let tags = pages.into_iter().filter_map(|page| page.tags);
            tags.flatten().collect()
        }))
    }

    /// Lists the artifacts that are attached to an image: those that the referrers API gives, or
    /// else those under the image's referrers tag.
    pub async fn referrers(&self, image: Digest) -> Result<Vec<Descriptor>> {
        self.list_referrers(image, is_unsupported).await
    }

    /// Like [`Self::referrers`], but takes a referrers API that refuses the login, or that answers
    /// with no list, for a missing one. At worst, a file is then attached twice.
    pub async fn referrers_for_attaching(&self, image: Digest) -> Result<Vec<Descriptor>> {
        let is_unusable = |error: &OciDistributionError| {
            is_unsupported(error)
                || matches!(http_status(error), Some(401 | 403))
                || matches!(error, OciDistributionError::JsonError(_))
        };
        self.list_referrers(image, is_unusable).await
    }

    async fn list_referrers(
        &self,
        image: Digest,
        means_absent: fn(&OciDistributionError) -> bool,
    ) -> Result<Vec<Descriptor>> {
        let path = format!("referrers/{image}");
        let pages = self.pages::<OciIndex>(&path, means_absent).await?;
        let mut indexes = pages.unwrap_or_default();
        // A registry may have gained the API after the image was published.
        if indexes.iter().all(|index| index.manifests.is_empty())
            && let Some(bytes) = self.pull_manifest(&image.referrers_tag()).await?
        {
            indexes.extend(serde_json::from_slice(&bytes).ok_or_log("parse the referrers tag"));
        }
        Ok(indexes.iter().flat_map(OciIndex::descriptors).collect())
    }

    /// Downloads a blob and streams it to `read`, which runs again on each retry. The reader fails
    /// as soon as it has read the whole blob if its hash is wrong, and when the blob is cut short.
    pub async fn read_blob<T: Send + 'static>(
        &self,
        descriptor: &Descriptor,
        read: impl Fn(Box<dyn Read>) -> io::Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let url = self.reader.url(&format!("blobs/{}", descriptor.digest));
        let pull = async |transferred: BytesTransferred| {
            let Some(response) = self.request(Method::GET, &url).await? else {
                return Ok(None);
            };
            let bytes = response.bytes_stream().inspect_ok(move |bytes| {
                transferred.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            });
            let bytes = bytes.map_err(|error| io::Error::other(error.without_url()));
            let reader = CheckedBlobReader {
                reader: SyncIoBridge::new(StreamReader::new(Box::pin(bytes))),
                hasher: Hasher::default(),
                expected: descriptor.blob(),
            };
            let read = read.clone();
            Ok(Some(run_blocking(move || read(Box::new(reader))).await?))
        };
        let value = self.with_retries("read", MAX_RETRIES, pull).await?;
        value.ok_or_else(|| self.lacks(&format!("the blob {}", descriptor.digest)))
    }

    /// Downloads a small blob into memory, and checks its hash.
    pub async fn pull_bytes(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        if descriptor.size > MAX_DOCUMENT_BYTES {
            return Err(self.bad_answer(&format!("{} is larger than 32 MiB", descriptor.digest)));
        }
        let read = |mut reader: Box<dyn Read>| {
            let mut bytes = Vec::new();
            reader.read_to_end(&mut bytes).map(|_| bytes)
        };
        self.read_blob(descriptor, read).await
    }
}

/// A reader that fails unless its bytes are those of the expected blob.
struct CheckedBlobReader<R> {
    reader: R,
    hasher: Hasher,
    expected: Blob,
}

impl<R: Read> Read for CheckedBlobReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.hasher.update(&buffer[..count]);
        let has_ended = count == 0 && !buffer.is_empty();
        if (has_ended || self.hasher.size() >= self.expected.size)
            && self.hasher.clone().blob() != self.expected
        {
            let digest = Digest(self.expected.sha256);
            let message = format!("{digest} has another hash");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(count)
    }
}

/// The specification asks for 404 where an API is missing, but not every registry follows it.
fn is_unsupported(error: &OciDistributionError) -> bool {
    matches!(http_status(error), Some(400 | 405 | 406 | 501))
}

async fn body_of(mut response: Response) -> Attempt<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend(chunk);
        if bytes.len() as u64 > MAX_DOCUMENT_BYTES {
            let reason = "its answer is larger than 32 MiB".into();
            return Err(OciDistributionError::SpecViolationError(reason));
        }
    }
    Ok(bytes)
}

/// Returns the target of the link with the relation `next`, as in `</v2/…?last=a>; rel="next"`.
fn next_link(headers: &HeaderMap) -> Option<String> {
    let values = headers.get_all(LINK).into_iter();
    let mut links = values
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split('<'))
        .filter_map(|link| link.split_once('>'));
    let is_next = |parameter: &str| {
        parameter.split_once('=').is_some_and(|(name, relations)| {
            name.trim().eq_ignore_ascii_case("rel")
                && (relations.split(['"', ' ', ','])).any(|it| it.eq_ignore_ascii_case("next"))
        })
    };
    links
        .find(|(_, parameters)| parameters.split(';').any(is_next))
        .map(|(target, _)| target.to_owned())
}

/// Reads `Retry-After`, which is a number of seconds or a date.
fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let time = DateTimeParser::new().parse_timestamp(text).ok()?;
    Some(time.duration_since(now).try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use reqwest::header::HeaderName;

    use super::*;

    fn header(name: HeaderName, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(name, value.parse().unwrap())])
    }

    #[test]
    fn only_the_next_link_is_followed() {
        for (value, expected) in [
            (r#"</a?n=2&last=b>; rel="next""#, Some("/a?n=2&last=b")),
            ("</a>;REL=next", Some("/a")),
            (r#"</a>; rel=prev, </b,c>; rel="next last""#, Some("/b,c")),
            (r#"</next>; rel="prev"; title=next"#, None),
            ("", None),
        ] {
            assert_eq!(next_link(&header(LINK, value)).as_deref(), expected);
        }
    }

    #[test]
    fn a_pause_is_given_in_seconds_or_as_a_date() {
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        for (value, expected) in [
            ("7", Some(7)),
            ("Thu, 01 Jan 2026 00:02:00 GMT", Some(120)),
            ("Wed, 31 Dec 2025 00:00:00 GMT", Some(0)),
            ("soon", None),
        ] {
            let pause = retry_after(&header(RETRY_AFTER, value), now);
            assert_eq!(pause, expected.map(Duration::from_secs), "{value}");
        }
    }

    #[test]
    fn a_blob_that_is_short_long_or_changed_fails() {
        for (bytes, is_intact) in [
            ("abc", true),
            ("ab", false),
            ("abcd", false),
            ("abd", false),
        ] {
            let reader = CheckedBlobReader {
                reader: bytes.as_bytes(),
                hasher: Hasher::default(),
                expected: Blob::of(b"abc"),
            };
            assert_eq!(io::read_to_string(reader).is_ok(), is_intact, "{bytes}");
        }
    }
}

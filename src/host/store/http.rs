//! Sends HTTP requests, retries them, and turns each kind of failure into an error message.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use futures::future::OptionFuture;
use reqwest::header::{
    AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, RANGE, RETRY_AFTER,
};
use reqwest::{Client, Method, Response, StatusCode};
use tokio::sync::Semaphore;
use tracing::debug;

use crate::model::{Cause, Error, LogError, RedactedUrl, Result, root_cause};

/// The limit for files that are read into memory, such as apt's `InRelease`, keys and manifests.
const MAX_IN_MEMORY_BYTES: usize = 16 << 20;
/// The longest wait for a server that has stopped sending, or that asks for a pause.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(60);

/// How many requests to servers of plain HTTP may wait for an answer at once, as in browsers.
///
/// Such a server is often a small one, like Python's `http.server`. It drops the connections that it
/// cannot queue, and the client tries each again only after a second.
pub const MAX_PLAIN_HTTP_REQUESTS: usize = 6;

/// The failure of one attempt at a request, classified by whether a retry could succeed.
pub enum HttpAttemptError {
    Transient(Error),
    /// The server is overloaded, and asks for this delay before a retry.
    Busy(Error, Duration),
    Permanent(Error),
}

impl From<Error> for HttpAttemptError {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

impl HttpAttemptError {
    fn into_error(self) -> Error {
        let (Self::Transient(error) | Self::Busy(error, _) | Self::Permanent(error)) = self;
        error
    }

    fn error(&self) -> &Error {
        let (Self::Transient(error) | Self::Busy(error, _) | Self::Permanent(error)) = self;
        error
    }
}

/// Runs `attempt` up to five times, with growing delays, until it succeeds or fails permanently.
pub async fn with_retries<T, F: Future<Output = Result<T, HttpAttemptError>>>(
    attempt: impl FnMut() -> F,
) -> Result<T> {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(200))
        .with_max_times(4);
    let retry = attempt
        .retry(backoff)
        .when(|failure| !matches!(failure, HttpAttemptError::Permanent(_)));
    let retry = retry.adjust(|failure, delay| match failure {
        HttpAttemptError::Busy(_, retry_after) => delay.map(|delay| delay.max(*retry_after)),
        _ => delay,
    });
    let retry = retry.notify(|failure: &HttpAttemptError, delay| {
        debug!("retrying in {delay:?}: {}", failure.error())
    });
    retry.await.map_err(HttpAttemptError::into_error)
}

/// The HTTP client. With `--offline` it refuses every request.
#[derive(Clone)]
pub struct Http {
    offline: bool,
    pub(super) stall_timeout: Duration,
    /// The client is created on first use, because reading the system's certificates takes longer
    /// than a fully cached build.
    client: Arc<OnceLock<reqwest::Result<Client>>>,
    plain_requests: Arc<Semaphore>,
}

impl Http {
    pub fn new(offline: bool) -> Self {
        Self {
            offline,
            stall_timeout: MAX_WAIT,
            client: Arc::default(),
            plain_requests: Arc::new(Semaphore::new(MAX_PLAIN_HTTP_REQUESTS)),
        }
    }

    pub fn is_offline(&self) -> bool {
        self.offline
    }

    /// Requests the bytes from `offset` on. The server may send the whole file instead.
    pub(super) async fn send(
        &self,
        method: Method,
        address: &RedactedUrl,
        offset: u64,
    ) -> Result<Response, HttpAttemptError> {
        let range = (offset > 0).then(|| (RANGE, format!("bytes={offset}-")));
        self.send_with(method, address, range.as_slice()).await
    }

    /// Sends a request, and returns the response whatever its status.
    pub(super) async fn send_unchecked(
        &self,
        method: Method,
        address: &RedactedUrl,
        headers: &[(HeaderName, String)],
    ) -> Result<Response, HttpAttemptError> {
        if self.offline {
            debug!("{method} {address} is refused because of --offline");
            let message =
                format!("{address} is not in the cache, and --offline forbids fetching it");
            return Err(
                Error::external(Cause::Network, message, "run once without --offline").into(),
            );
        }
        let client = self.client.get_or_init(|| {
            let builder =
                Client::builder().user_agent(concat!("cudabox/", env!("CARGO_PKG_VERSION")));
            // Decompression would change the bytes, and HTTP/2 would put all downloads on one
            // connection.
            let builder = builder
                .no_gzip()
                .no_brotli()
                .no_zstd()
                .no_deflate()
                .http1_only();
            builder
                // After a redirect, `Referer` would give a token in the path to another host.
                .referer(false)
                .connect_timeout(Duration::from_secs(15))
                .read_timeout(self.stall_timeout)
                .build()
        });
        let client = client
            .as_ref()
            .map_err(|error| network_error(address, error))?;

        let shown_headers = headers.iter().filter(|(name, _)| name != AUTHORIZATION);
        debug!(headers = ?Vec::from_iter(shown_headers), "{method} {address}");
        // `expose_secret` returns the URL with its credentials, which printing `address` hides.
        let mut request = client.request(method.clone(), address.expose_secret().clone());
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let is_plain = address.expose_secret().scheme() == "http";
        let _turn = OptionFuture::from(is_plain.then(|| self.plain_requests.acquire())).await;
        let response = request
            .send()
            .await
            .map_err(|error| transient_error(address, error))?;
        let status = response.status();
        // The host differs from the requested one after a redirect.
        debug!(
            host = response.url().host_str(),
            "{method} {address} answered {status}"
        );
        Ok(response)
    }

    /// Sends a request with a range or with conditions, whose answers the caller handles.
    pub(super) async fn send_with(
        &self,
        method: Method,
        address: &RedactedUrl,
        headers: &[(HeaderName, String)],
    ) -> Result<Response, HttpAttemptError> {
        let response = self.send_unchecked(method, address, headers).await?;
        let status = response.status();
        let status_error =
            |cause, fix| Error::external(cause, format!("{address} answered {status}"), fix);
        match status {
            // The caller handles a refused range by starting again from the beginning.
            StatusCode::RANGE_NOT_SATISFIABLE | StatusCode::NOT_MODIFIED if !headers.is_empty() => {
                Ok(response)
            }
            _ if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND | StatusCode::GONE => Err(status_error(
                Cause::NotOnMirror,
                "check the mirror's address; if it has dropped a locked file, run \
                 `cudabox lock`",
            )
            .into()),
            _ if status.is_server_error()
                || matches!(
                    status,
                    StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT
                ) =>
            {
                let delay = retry_after(&response).unwrap_or_default().min(MAX_WAIT);
                Err(HttpAttemptError::Busy(
                    status_error(Cause::Network, "try again later, or use another mirror"),
                    delay,
                ))
            }
            _ => Err(
                status_error(Cause::Network, "check the mirror's address and credentials").into(),
            ),
        }
    }

    /// Downloads a small file into memory.
    pub async fn bytes(&self, address: &RedactedUrl) -> Result<Vec<u8>> {
        with_retries(|| async {
            let mut response = self.send(Method::GET, address, 0).await?;
            reject_html_page(address, &response, None)?;
            let mut bytes = Vec::new();
            while let Some(chunk) = response
                .chunk()
                .await
                .map_err(|error| transient_error(address, error))?
            {
                bytes.extend(chunk);
                if bytes.len() > MAX_IN_MEMORY_BYTES {
                    let message = format!("{address} is larger than 16 MiB");
                    return Err(Error::external(
                        Cause::Network,
                        message,
                        "check the mirror's address",
                    )
                    .into());
                }
            }
            Ok(bytes)
        })
        .await
    }

    /// Downloads a part of a file, and fails if the server sends anything else.
    pub async fn range(&self, address: &RedactedUrl, range: Range<u64>) -> Result<Vec<u8>> {
        let header = [(RANGE, format!("bytes={}-{}", range.start, range.end - 1))];
        with_retries(|| async {
            let response = self.send_with(Method::GET, address, &header).await?;
            if response.status() != StatusCode::PARTIAL_CONTENT
                || response.content_length() != Some(range.end - range.start)
            {
                let message = format!("{address} cannot be read in parts");
                return Err(Error::external(Cause::Network, message, "use another mirror").into());
            }
            let bytes = response.bytes().await;
            Ok(bytes
                .map_err(|error| transient_error(address, error))?
                .into())
        })
        .await
    }

    /// Returns a file's size, if the server reports it for a `HEAD` request.
    pub async fn size(&self, address: &RedactedUrl) -> Option<u64> {
        let response = self.send(Method::HEAD, address, 0).await;
        let response = response
            .map_err(HttpAttemptError::into_error)
            .ok_or_log("ask for a file's size")?;
        response
            .headers()
            .get(CONTENT_LENGTH)?
            .to_str()
            .ok()?
            .parse()
            .ok()
            .filter(|size| *size > 0)
    }
}

/// Returns the pause that a response asks for before the request is repeated.
pub(super) fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}

/// Fails if the response is an HTML page in place of the file, such as the login page of a proxy or
/// a captive portal. Call this before writing, so that a partial download stays intact. A response
/// of exactly `expected_size` bytes is taken to be the file.
pub(super) fn reject_html_page(
    address: &RedactedUrl,
    response: &Response,
    expected_size: Option<u64>,
) -> Result<()> {
    let is_page = response
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|content_type| content_type.as_bytes().starts_with(b"text/html"));
    let is_expected = address.file_name().contains(".htm")
        || expected_size.is_some() && response.content_length() == expected_size;
    if is_page && response.status() == StatusCode::OK && !is_expected {
        let message = format!("{address} answered with a web page, not with the file");
        return Err(Error::external(
            Cause::Network,
            message,
            "log in to the network, the proxy or the mirror",
        ));
    }
    Ok(())
}

/// Classifies a connection error as transient. It drops reqwest's URL, which may hold a token.
pub(super) fn transient_error(address: &RedactedUrl, error: reqwest::Error) -> HttpAttemptError {
    HttpAttemptError::Transient(network_error(address, &error.without_url()))
}

fn network_error(address: &RedactedUrl, error: &reqwest::Error) -> Error {
    let reason = root_cause(error);
    debug!("the request for {address} failed: {reason}");
    let fix = if reason.contains("certificate") {
        "if a private authority signed it, add that to the system's trust store, or name it in \
         SSL_CERT_FILE"
    } else {
        "check the network and proxy, or set a mirror that this machine can reach"
    };
    Error::external(
        Cause::Network,
        format!("cannot fetch {address}: {reason}"),
        fix,
    )
}

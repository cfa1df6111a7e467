//! Requests, retries, and one sentence for each way that they fail.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, RANGE, RETRY_AFTER};
use reqwest::{Client, Method, Response, StatusCode};

use crate::model::{Cause, Error, RedactedUrl, Result};

/// Indexes of indexes, keys and manifests are far smaller.
const MAX_SMALL_BYTES: usize = 16 << 20;
/// For a server that has gone quiet, or asks for a pause.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// A failure, and whether another try might go differently.
pub enum Setback {
    Passing(Error),
    /// The server has said when to come back.
    Busy(Error, Duration),
    Final(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub async fn patiently<T, F: Future<Output = Result<T, Setback>>>(attempt: impl FnMut() -> F) -> Result<T> {
    let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(4);
    let retry = attempt.retry(pauses).when(|setback| !matches!(setback, Setback::Final(_)));
    let result = retry.adjust(|setback, pause| match setback {
        Setback::Busy(_, asked) => pause.map(|pause| pause.max(*asked)),
        _ => pause,
    });
    result.await.map_err(|(Setback::Passing(error) | Setback::Busy(error, _) | Setback::Final(error))| error)
}

#[derive(Clone)]
pub struct Http {
    offline: bool,
    pub(super) longest_silence: Duration,
    /// Made on first use: reading the trust store takes longer than a build with nothing to do.
    client: Arc<OnceLock<reqwest::Result<Client>>>,
}

impl Http {
    pub fn new(offline: bool) -> Self {
        Self { offline, longest_silence: LONGEST_WAIT, client: Arc::default() }
    }

    pub fn is_offline(&self) -> bool {
        self.offline
    }

    /// Asks for the bytes from `offset` on. The server may send them all instead.
    pub(super) async fn send(&self, method: Method, address: &RedactedUrl, offset: u64) -> Result<Response, Setback> {
        if self.offline {
            let message = format!("{address} is not in the cache, and --offline forbids fetching it");
            return Err(Error::external(Cause::Network, message, "run once without --offline").into());
        }
        let client = self.client.get_or_init(|| {
            let builder = Client::builder().user_agent(concat!("cudabox/", env!("CARGO_PKG_VERSION")));
            // Decoding would change the bytes, and HTTP/2 would put all downloads on one connection.
            let builder = builder.no_gzip().no_brotli().no_zstd().no_deflate().http1_only();
            builder.connect_timeout(Duration::from_secs(15)).read_timeout(self.longest_silence).build()
        });
        let client = client.as_ref().map_err(|error| unreachable(address, error))?;
        let mut request = client.request(method, address.exposed().clone());
        if offset > 0 {
            request = request.header(RANGE, format!("bytes={offset}-"));
        }
        let response = request.send().await.map_err(|error| interrupted(address, error))?;
        let status = response.status();
        let refusal = |cause, fix| Error::external(cause, format!("{address} answered {status}"), fix);
        match status {
            _ if status.is_success() || (offset > 0 && status == StatusCode::RANGE_NOT_SATISFIABLE) => Ok(response),
            StatusCode::NOT_FOUND | StatusCode::GONE => Err(refusal(
                Cause::NotOnMirror,
                "check the mirror's address; if it has dropped a locked file, run `cudabox lock`",
            )
            .into()),
            _ if status.is_server_error()
                || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT) =>
            {
                let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                let pause = Duration::from_secs(asked.unwrap_or_default()).min(LONGEST_WAIT);
                Err(Setback::Busy(refusal(Cause::Network, "try again later, or use another mirror"), pause))
            }
            _ => Err(refusal(Cause::Network, "check the mirror's address and credentials").into()),
        }
    }

    /// A small file, whole.
    pub async fn bytes(&self, address: &RedactedUrl) -> Result<Vec<u8>> {
        patiently(|| async {
            let mut response = self.send(Method::GET, address, 0).await?;
            refuse_a_page(address, &response, None)?;
            let mut bytes = Vec::new();
            while let Some(chunk) = response.chunk().await.map_err(|error| interrupted(address, error))? {
                bytes.extend(chunk);
                if bytes.len() > MAX_SMALL_BYTES {
                    let message = format!("{address} is larger than 16 MiB");
                    return Err(Error::external(Cause::Network, message, "check the mirror's address").into());
                }
            }
            Ok(bytes)
        })
        .await
    }

    /// A file's size, if the server tells it without sending the file.
    pub async fn size(&self, address: &RedactedUrl) -> Option<u64> {
        let response = self.send(Method::HEAD, address, 0).await.ok()?;
        response.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok().filter(|size| *size > 0)
    }
}

/// A proxy or a portal may answer any request with its login page. What has arrived of the real file is still good.
pub(super) fn refuse_a_page(address: &RedactedUrl, response: &Response, size: Option<u64>) -> Result<()> {
    let is_page = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
    let is_wanted = address.file_name().contains(".htm") || size.is_some() && response.content_length() == size;
    if is_page && response.status() == StatusCode::OK && !is_wanted {
        let message = format!("{address} answered with a web page, not with the file");
        return Err(Error::external(Cause::Network, message, "log in to the network, the proxy or the mirror"));
    }
    Ok(())
}

pub(super) fn interrupted(address: &RedactedUrl, error: reqwest::Error) -> Setback {
    Setback::Passing(unreachable(address, &error.without_url()))
}

fn unreachable(address: &RedactedUrl, error: &reqwest::Error) -> Error {
    let why = crate::model::root_cause(error);
    let fix = match why.contains("certificate") {
        true => "if a private authority signed it, add that to the system's trust store, or name it in SSL_CERT_FILE",
        false => "check the network and proxy, or set a mirror that this machine can reach",
    };
    Error::external(Cause::Network, format!("cannot fetch {address}: {why}"), fix)
}

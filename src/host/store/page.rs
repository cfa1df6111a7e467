//! Reads a web page or the answer of an API, for callers that need its status and its headers.

use reqwest::header::{HeaderMap, HeaderName};
use reqwest::{Method, StatusCode};

use super::Http;
use super::http::{HttpAttemptError, MAX_WAIT, retry_after, transient_error, with_retries};
use crate::model::{Cause, Error, RedactedUrl, Result};

/// The limit for a page. A list of releases with thousands of assets is tens of megabytes.
const MAX_PAGE_BYTES: usize = 64 << 20;

/// A server's answer, which may be a refusal.
pub struct WebPage {
    /// The address after any redirects, to which the page's links are relative.
    pub address: RedactedUrl,
    pub status: StatusCode,
    pub text: String,
    headers: HeaderMap,
}

impl WebPage {
    pub fn is_success(&self) -> bool {
        self.status.is_success()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

impl Http {
    /// Requests a page, and retries if the server fails or asks for a short pause. The names of
    /// `headers` must be in lower case.
    pub async fn page(
        &self,
        address: &RedactedUrl,
        headers: &[(&'static str, String)],
    ) -> Result<WebPage> {
        let headers = Vec::from_iter(
            (headers.iter()).map(|(name, value)| (HeaderName::from_static(name), value.clone())),
        );
        let failure = |problem: String, fix| {
            Error::external(Cause::Network, format!("{address} {problem}"), fix)
        };
        with_retries(|| async {
            let mut response = self.send_unchecked(Method::GET, address, &headers).await?;
            let status = response.status();
            let pause = retry_after(&response).filter(|pause| *pause <= MAX_WAIT);
            if status.is_server_error() || (status.is_client_error() && pause.is_some()) {
                let error = failure(format!("answered {status}"), "try again later");
                return Err(HttpAttemptError::Busy(error, pause.unwrap_or_default()));
            }
            let mut bytes = Vec::new();
            while let Some(chunk) =
                (response.chunk().await).map_err(|error| transient_error(address, error))?
            {
                bytes.extend(chunk);
                if bytes.len() > MAX_PAGE_BYTES {
                    return Err(failure("is larger than 64 MiB".into(), "check the address").into());
                }
            }
            Ok(WebPage {
                address: response
                    .url()
                    .as_str()
                    .parse()
                    .unwrap_or_else(|_| address.clone()),
                status,
                text: String::from_utf8_lossy(&bytes).into_owned(),
                headers: response.headers().clone(),
            })
        })
        .await
    }
}

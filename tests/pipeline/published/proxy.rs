//! A proxy that gives Debian's `docker-registry` what hosted registries have and it lacks: tokens
//! that expire, lists in pages, rate limits and the referrers API.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::DefaultBodyLimit;
use axum::http::header::{AUTHORIZATION, LINK, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, Method, Uri};
use axum::response::Response;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::registry::Registry;

/// The header for the login `team:hunter2`.
const LOGIN: &str = "Basic dGVhbTpodW50ZXIy";

pub struct Proxy {
    /// The proxy's address, as `127.0.0.1:PORT`.
    pub host: String,
    pub state: Arc<Mutex<ProxyState>>,
    _runtime: Runtime,
}

#[derive(Default)]
pub struct ProxyState {
    /// The next request whose `METHOD PATH` contains this text starts a pause of so many seconds.
    pub rate_limit: Option<(&'static str, u64)>,
    /// The next request whose `METHOD PATH` contains this text finds that its token has expired.
    pub token_expiry: Option<&'static str>,
    /// The status with which the referrers API answers a page that is not JSON.
    pub broken_referrers: Option<u16>,
    /// Each request as `METHOD PATH`, with the status of its answer.
    pub log: Vec<(String, u16)>,
    paused_until: Option<Instant>,
    token: usize,
    /// The manifests that refer to each image.
    referrers: HashMap<String, Vec<Value>>,
}

impl Proxy {
    pub fn start(registry: &Registry) -> Self {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let state = Arc::<Mutex<ProxyState>>::default();
        let upstream = Arc::new(Upstream {
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
            host: registry.host.clone(),
            state: state.clone(),
        });
        let handler = async move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
            let line = format!("{method} {uri}");
            let refusal = upstream.state.lock().unwrap().refuse(&line, &headers);
            let response = match refusal {
                Some(response) => response,
                None => upstream.answer(method, &uri, headers, body).await,
            };
            let status = response.status().as_u16();
            upstream.state.lock().unwrap().log.push((line, status));
            response
        };
        let router = Router::new()
            .fallback(handler)
            .layer(DefaultBodyLimit::disable());
        runtime.spawn(axum::serve(listener, router).into_future());
        Self {
            host,
            state,
            _runtime: runtime,
        }
    }

    /// Returns the statuses of the logged requests that contain `part`.
    pub fn statuses(&self, part: &str) -> Vec<u16> {
        let state = self.state.lock().unwrap();
        let requests = state.log.iter().filter(|(line, _)| line.contains(part));
        requests.map(|(_, status)| *status).collect()
    }

    /// Ends any pause, and empties the log.
    pub fn reset(&self) {
        let mut state = self.state.lock().unwrap();
        state.paused_until = None;
        state.log.clear();
    }
}

impl ProxyState {
    /// Answers a request for a token, or one that may not pass.
    fn refuse(&mut self, line: &str, headers: &HeaderMap) -> Option<Response> {
        let response = Response::builder();
        let authorization = headers.get(AUTHORIZATION).map(|it| it.to_str().unwrap());
        if let Some((_, seconds)) = self.rate_limit.take_if(|(part, _)| line.contains(*part)) {
            self.paused_until = Some(Instant::now() + Duration::from_secs(seconds));
        }
        if self
            .token_expiry
            .take_if(|part| line.contains(*part))
            .is_some()
        {
            self.token += 1;
        }
        let pause = self
            .paused_until
            .and_then(|until| until.checked_duration_since(Instant::now()));
        let response = if let Some(pause) = pause {
            let errors = json!({"errors": [{"code": "TOOMANYREQUESTS", "message": "slow down"}]});
            let response = response
                .status(429)
                .header(RETRY_AFTER, pause.as_secs() + 1);
            response.body(errors.to_string().into())
        } else if line.starts_with("GET /token") && authorization == Some(LOGIN) {
            response.body(
                json!({"token": format!("token-{}", self.token)})
                    .to_string()
                    .into(),
            )
        } else if authorization != Some(&format!("Bearer token-{}", self.token)) {
            let host = headers["host"].to_str().unwrap();
            let challenge = format!(r#"Bearer realm="http://{host}/token",service="test""#);
            let response = response.status(401).header(WWW_AUTHENTICATE, challenge);
            response.body(Body::empty())
        } else if let Some(status) = self.broken_referrers
            && line.contains("/referrers/")
        {
            response.status(status).body("<html>".into())
        } else {
            return None;
        };
        Some(response.unwrap())
    }
}

struct Upstream {
    client: reqwest::Client,
    host: String,
    state: Arc<Mutex<ProxyState>>,
}

impl Upstream {
    async fn answer(
        &self,
        method: Method,
        uri: &Uri,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Response {
        if let Some((_, image)) = uri.path().split_once("/referrers/") {
            let referrers = self.state.lock().unwrap().referrers.get(image).cloned();
            return page(uri, "manifests", &referrers.unwrap_or_default());
        }
        if uri.path().contains("/manifests/")
            && let Ok(manifest) = serde_json::from_slice::<Value>(&body)
            && let Some(image) = manifest["subject"]["digest"].as_str()
        {
            let descriptor = json!({
                "mediaType": manifest["mediaType"],
                "digest": format!("sha256:{}", hex::encode(Sha256::digest(&body))),
                "size": body.len(),
                "artifactType": manifest["artifactType"],
                "annotations": manifest["annotations"],
            });
            let mut state = self.state.lock().unwrap();
            state
                .referrers
                .entry(image.into())
                .or_default()
                .push(descriptor);
        }

        headers.insert(AUTHORIZATION, LOGIN.parse().unwrap());
        let request = self
            .client
            .request(method, format!("http://{}{uri}", self.host));
        let answer = request.headers(headers).body(body).send().await.unwrap();
        let (status, headers) = (answer.status(), answer.headers().clone());
        let bytes = answer.bytes().await.unwrap();
        if uri.path().ends_with("/tags/list") && status.is_success() {
            let list: Value = serde_json::from_slice(&bytes).unwrap();
            let mut tags = list["tags"].as_array().unwrap().clone();
            tags.sort_by_key(Value::to_string);
            return page(uri, "tags", &tags);
        }
        let mut response = Response::new(Body::from(bytes));
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        response
    }
}

/// Answers with one item of a list. Only its link says how to get the next.
fn page(uri: &Uri, key: &str, items: &[Value]) -> Response {
    let position = uri.query().and_then(|query| query.strip_prefix("page="));
    let position: usize = position.map_or(0, |position| position.parse().unwrap());
    let mut response = Response::builder();
    if position + 1 < items.len() {
        let link = format!(r#"<{}?page={}>; rel="next""#, uri.path(), position + 1);
        response = response.header(LINK, link);
    }
    let body = json!({key: Vec::from_iter(items.get(position))});
    response.body(body.to_string().into()).unwrap()
}

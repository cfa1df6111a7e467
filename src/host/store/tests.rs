//! Tests the cache against a loopback server that can be told to misbehave.

use std::io;
use std::io::Write;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{
    AUTHORIZATION, CONTENT_LENGTH, CONTENT_RANGE, LOCATION, RANGE, REFERER, RETRY_AFTER,
};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use tempfile::TempDir;
use tokio::sync::Barrier;

use super::background::PARALLEL_DOWNLOADS;
use super::*;
use crate::model::{CacheKey, ExitClass};

const CONTENT: &[u8] = b"0123456789abcdefghij";

#[derive(Clone)]
struct ReceivedRequest {
    /// The number of earlier requests.
    number: usize,
    path: String,
    offset: usize,
    has_authorization: bool,
    has_referer: bool,
}

struct TestServer {
    address: RedactedUrl,
    requests: Arc<Mutex<Vec<ReceivedRequest>>>,
    cache: TempDir,
}

impl TestServer {
    async fn start(
        answer: impl Fn(ReceivedRequest) -> Response + Clone + Send + Sync + 'static,
    ) -> Self {
        let requests = Arc::<Mutex<Vec<ReceivedRequest>>>::default();
        let log = requests.clone();
        let handler = move |uri: Uri, headers: HeaderMap| {
            let range = headers
                .get(RANGE)
                .map(|range| range.to_str().unwrap().trim_start_matches("bytes="));
            let offset = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
            let mut log = log.lock().unwrap();
            let has_authorization = headers.contains_key(AUTHORIZATION);
            let request = ReceivedRequest {
                number: log.len(),
                path: uri.path()[1..].into(),
                offset,
                has_authorization,
                has_referer: headers.contains_key(REFERER),
            };
            log.push(request.clone());
            std::future::ready(answer(request))
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = RedactedUrl::from_trusted(&format!(
            "http://me:hunter2@{}?token=hunter2",
            listener.local_addr().unwrap()
        ));
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
        Self {
            address,
            requests,
            cache: TempDir::new().unwrap(),
        }
    }

    fn store(&self, offline: bool) -> Store {
        Store::new(self.cache.path(), Http::new(offline), Terminal::default())
    }

    fn download(&self) -> Download {
        Download::new(Blob::of(CONTENT), self.address.join("a.deb"))
    }

    fn leave_partial(&self, bytes: &[u8]) {
        let path = self
            .cache
            .path()
            .join(format!("store-v1/partial/{}", Sha256::of(CONTENT)));
        files::write_atomically(&path, bytes).unwrap();
    }

    fn offsets(&self) -> Vec<usize> {
        self.requests
            .lock()
            .unwrap()
            .iter()
            .map(|request| request.offset)
            .collect()
    }

    fn files_in(&self, folder: &str) -> usize {
        fs::read_dir(self.cache.path().join("store-v1").join(folder)).map_or(0, Iterator::count)
    }

    async fn assert_fetches(&self) {
        let store = self.store(false);
        store.fetch(&self.download()).await.unwrap();
        assert_eq!(fs::read(store.path(&Sha256::of(CONTENT))).unwrap(), CONTENT);
        assert_eq!(self.files_in("partial"), 0);
    }

    async fn failure(&self, offline: bool) -> Error {
        let error = self
            .store(offline)
            .fetch_all(vec![self.download()])
            .await
            .unwrap_err();
        assert_eq!(
            (
                error.exit_class,
                self.files_in("sha256"),
                self.files_in("partial")
            ),
            (ExitClass::External, 0, 0)
        );
        assert!(
            error.finding.message.contains("a.deb") && !format!("{error:?}").contains("hunter2"),
            "{error:?}"
        );
        error
    }
}

/// Responds with `content` from `offset` on, and drops the connection after `max_bytes` bytes.
fn respond(content: &'static [u8], offset: usize, max_bytes: usize) -> Response {
    let rest = &content[offset..];
    let lost = async {
        // Waiting makes the server send what it has.
        tokio::time::sleep(Duration::from_millis(30)).await;
        Err(std::io::Error::other("connection lost"))
    };
    let body = match rest.get(..max_bytes) {
        Some(sent) if max_bytes < rest.len() => {
            Body::from_stream(stream::iter([Ok(sent)]).chain(stream::once(lost)))
        }
        _ => Body::from(rest),
    };
    let mut response = Response::builder().header(CONTENT_LENGTH, rest.len());
    if offset > 0 {
        let range = format!("bytes {offset}-{}/{}", content.len() - 1, content.len());
        response = response
            .status(StatusCode::PARTIAL_CONTENT)
            .header(CONTENT_RANGE, range);
    }
    response.body(body).unwrap()
}

fn serve_content(request: ReceivedRequest) -> Response {
    respond(CONTENT, request.offset, usize::MAX)
}

#[tokio::test]
async fn a_plain_http_server_gets_few_requests_that_it_has_not_answered() {
    let [waiting, most] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let (counter, full) = (
        most.clone(),
        Arc::new(Barrier::new(MAX_PLAIN_HTTP_REQUESTS)),
    );
    let handler = async move || {
        counter.fetch_max(waiting.fetch_add(1, SeqCst) + 1, SeqCst);
        full.wait().await;
        // Any further request would arrive meanwhile.
        tokio::time::sleep(Duration::from_millis(50)).await;
        waiting.fetch_sub(1, SeqCst);
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = RedactedUrl::from_trusted(&format!("http://{}", listener.local_addr().unwrap()));
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());

    let http = Http::new(false);
    let requests = (0..3 * MAX_PLAIN_HTTP_REQUESTS).map(|_| http.bytes(&address));
    futures::future::try_join_all(requests).await.unwrap();
    assert_eq!(most.load(SeqCst), MAX_PLAIN_HTTP_REQUESTS);
}

#[test]
fn a_file_that_changes_after_this_process_wrote_it_is_found_damaged() {
    let cache = TempDir::new().unwrap();
    let store = Store::new(cache.path(), Http::new(true), Terminal::default());
    let mut writer = store.writer().unwrap();
    writer.write_all(b"sound").unwrap();
    let blob = writer.finish().unwrap();
    store.open(&blob, "it").unwrap();

    let mut file = fs::File::create(store.path(&blob.sha256)).unwrap();
    file.write_all(b"wrong").unwrap();
    // A file system's clock may not have moved yet.
    file.set_modified(SystemTime::now() + Duration::from_secs(5))
        .unwrap();
    assert!(
        store
            .open(&blob, "it")
            .unwrap_err()
            .has_cause(Cause::HashMismatch)
    );
    assert!(!store.has(&blob));
}

#[tokio::test]
async fn files_are_fetched_in_parallel_and_only_once() {
    // No body is sent until as many requests are waiting as should run at once.
    let barrier = Arc::new(Barrier::new(PARALLEL_DOWNLOADS));
    let server = TestServer::start(move |request| {
        let barrier = barrier.clone();
        let body = async move {
            barrier.wait().await;
            Ok::<_, std::io::Error>(request.path)
        };
        Body::from_stream(stream::once(body)).into_response()
    })
    .await;
    let download =
        |name: String| Download::new(Blob::of(name.as_bytes()), server.address.join(&name));
    let downloads: Vec<_> = (0..32)
        .map(|number| download(format!("{}.deb", number % 16)))
        .collect();
    for offline in [false, true] {
        server
            .store(offline)
            .fetch_all(downloads.clone())
            .await
            .unwrap();
    }
    assert_eq!(
        (server.offsets().len(), server.files_in("sha256")),
        (16, 16)
    );
}

#[tokio::test]
async fn two_stores_that_want_one_file_fetch_it_once() {
    let server = TestServer::start(|request| respond(CONTENT, request.offset, 10)).await;
    tokio::join!(server.assert_fetches(), server.assert_fetches());
    assert_eq!(server.offsets(), [0, 10]);
}

#[tokio::test]
async fn a_partial_download_is_resumed_or_replaced() {
    let too_long = [CONTENT, b"more"].concat();
    let cases: [(&[u8], &[usize]); 4] = [
        (&CONTENT[..7], &[7]),
        (CONTENT, &[]),
        (b"damaged", &[7, 0]),
        (&too_long, &[0]),
    ];
    for (partial, offsets) in cases {
        let server = TestServer::start(serve_content).await;
        server.leave_partial(partial);
        server.assert_fetches().await;
        assert_eq!(server.offsets(), offsets);
    }
}

#[tokio::test]
async fn a_server_may_ignore_refuse_or_misread_a_range() {
    let answers: [fn() -> Response; 3] = [
        || CONTENT.into_response(),
        || StatusCode::RANGE_NOT_SATISFIABLE.into_response(),
        || respond(CONTENT, 3, 99),
    ];
    for (answer, offsets) in answers.into_iter().zip([&[7][..], &[7, 0], &[7, 0]]) {
        let server = TestServer::start(move |request| {
            if request.offset > 0 {
                answer()
            } else {
                serve_content(request)
            }
        })
        .await;
        server.leave_partial(&CONTENT[..7]);
        server.assert_fetches().await;
        assert_eq!(server.offsets(), offsets);
    }
}

#[tokio::test]
async fn an_interrupted_download_is_resumed_as_long_as_it_grows() {
    let server = TestServer::start(|request| respond(CONTENT, request.offset, 3)).await;
    server.assert_fetches().await;
    assert_eq!(server.offsets(), [0, 3, 6, 9, 12, 15, 18]);
}

#[tokio::test]
async fn a_wrong_file_is_neither_kept_nor_fetched_again() {
    for wrong in [&b"0123456789ABCDEFGHIJ"[..], b"short", &[0; 100_000]] {
        let server = TestServer::start(move |_| wrong.into_response()).await;
        assert!(server.failure(false).await.has_cause(Cause::HashMismatch));
        assert_eq!(server.offsets(), [0]);
    }
}

#[tokio::test]
async fn an_endless_answer_is_cut_off() {
    let endless = || stream::repeat_with(|| Ok::<_, std::io::Error>(CONTENT));
    let server = TestServer::start(move |_| Body::from_stream(endless()).into_response()).await;
    assert!(server.failure(false).await.has_cause(Cause::HashMismatch));
}

#[tokio::test]
async fn a_busy_server_is_tried_again() {
    let server = TestServer::start(|request| match request.number {
        0 => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        1 => StatusCode::TOO_MANY_REQUESTS.into_response(),
        _ => serve_content(request),
    })
    .await;
    server.assert_fetches().await;
}

#[tokio::test]
async fn retry_after_is_honoured() {
    let opens = std::time::Instant::now() + Duration::from_secs(1);
    let server = TestServer::start(move |request| {
        if std::time::Instant::now() < opens {
            (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")]).into_response()
        } else {
            serve_content(request)
        }
    })
    .await;
    server.assert_fetches().await;
    assert!(server.offsets().len() <= 2);
}

#[tokio::test]
async fn a_download_that_stalls_is_resumed() {
    let stalled = || stream::iter([Ok::<_, io::Error>(&CONTENT[..7])]).chain(stream::pending());
    let server = TestServer::start(move |request| match request.offset {
        0 => Body::from_stream(stalled()).into_response(),
        _ => serve_content(request),
    })
    .await;
    let mut store = server.store(false);
    store.http.stall_timeout = Duration::from_millis(500);
    store.fetch(&server.download()).await.unwrap();
    assert_eq!(server.offsets().last(), Some(&7));
}

#[tokio::test]
async fn a_login_page_is_reported_and_the_partial_download_is_kept() {
    let server = TestServer::start(|request| match request.number {
        0..3 => axum::response::Html("<title>Sign in</title>").into_response(),
        _ => serve_content(request),
    })
    .await;
    let store = server.store(false);
    server.leave_partial(&CONTENT[..7]);
    let errors = [
        store
            .fetch_latest(&server.address.join("InRelease"))
            .await
            .unwrap_err(),
        store
            .fetch_unhashed(&server.address.join("a.run"))
            .await
            .unwrap_err(),
        store.fetch(&server.download()).await.unwrap_err(),
    ];
    assert!(
        errors
            .iter()
            .all(|error| error.finding.message.contains("answered with a web page")),
        "{errors:?}"
    );
    server.assert_fetches().await;
    assert_eq!(server.offsets(), [0, 0, 7, 7]);
}

#[tokio::test]
async fn nothing_is_pruned_while_another_process_uses_the_store() {
    let server = TestServer::start(serve_content).await;
    let user = server.store(false);
    let pruner = server.store(false);
    user.fetch(&server.download()).await.unwrap();
    let mut waiting = Box::pin(pruner.lock_exclusively());
    assert!(
        tokio::time::timeout(Duration::from_millis(200), &mut waiting)
            .await
            .is_err()
    );
    user.release_lease();
    waiting.await.unwrap();
}

#[tokio::test]
async fn each_http_error_gets_its_cause_and_number_of_attempts() {
    for (status, cause, tries) in [
        (404, Cause::NotOnMirror, 1),
        (401, Cause::Network, 1),
        (500, Cause::Network, 5),
    ] {
        let server =
            TestServer::start(move |_| StatusCode::from_u16(status).unwrap().into_response()).await;
        let error = server.failure(false).await;
        assert!(
            error.has_cause(cause)
                && error
                    .finding
                    .message
                    .contains(&format!("answered {status}"))
        );
        assert_eq!(server.offsets().len(), tries);
    }
}

#[tokio::test]
async fn a_server_that_hangs_up_is_a_network_failure() {
    let mut server = TestServer::start(serve_content).await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    server.address = RedactedUrl::from_trusted(&format!(
        "http://me:hunter2@{}?token=hunter2",
        listener.local_addr().unwrap()
    ));
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    assert!(server.failure(false).await.has_cause(Cause::Network));
}

#[tokio::test]
async fn no_request_is_sent_offline() {
    let server = TestServer::start(serve_content).await;
    assert!(
        server
            .failure(true)
            .await
            .finding
            .message
            .contains("--offline")
    );
    assert!(server.offsets().is_empty());
}

#[tokio::test]
async fn a_password_or_a_token_does_not_follow_a_redirect_to_another_server() {
    let other = TestServer::start(serve_content).await;
    let target = other.download().from.to_string();
    let server = TestServer::start(move |_| {
        (StatusCode::MOVED_PERMANENTLY, [(LOCATION, target.clone())]).into_response()
    })
    .await;
    server.assert_fetches().await;
    assert_eq!(
        [&server, &other].map(|server| server.requests.lock().unwrap()[0].has_authorization),
        [true, false]
    );
    assert!(!other.requests.lock().unwrap()[0].has_referer);
}

#[tokio::test]
async fn a_file_with_no_known_hash_is_never_joined_from_two_answers() {
    let server = TestServer::start(|request| match request.number {
        0 => respond(b"an earlier upload", 0, 5),
        _ => serve_content(request),
    })
    .await;
    let store = server.store(false);
    assert_eq!(
        store.fetch_unhashed(&server.download().from).await.unwrap(),
        Blob::of(CONTENT)
    );
    assert!(store.has(&Blob::of(CONTENT)));
    assert_eq!(store.http.size(&server.download().from).await, Some(20));
}

#[tokio::test]
async fn a_damaged_copy_is_fetched_again_when_read() {
    let server = TestServer::start(serve_content).await;
    let store = server.store(false);
    files::write_atomically(&store.path(&Sha256::of(CONTENT)), &[0; 20]).unwrap();
    assert_eq!(store.read(&server.download()).await.unwrap(), CONTENT);
}

#[tokio::test]
async fn a_changing_file_is_fetched_each_time_and_remembered_offline() {
    let server = TestServer::start(|request| match request.path.as_str() {
        "InRelease" => request.number.to_string().into_response(),
        _ => StatusCode::NOT_FOUND.into_response(),
    })
    .await;
    for (offline, expected) in [(false, b"0"), (false, b"1"), (true, b"1")] {
        assert_eq!(
            server
                .store(offline)
                .fetch_latest(&server.address.join("InRelease"))
                .await
                .unwrap(),
            expected
        );
    }
    for offline in [false, true] {
        assert!(
            server
                .store(offline)
                .fetch_latest(&server.address.join("gone"))
                .await
                .unwrap_err()
                .has_cause(Cause::NotOnMirror)
        );
    }
}

#[tokio::test]
async fn a_cache_that_cannot_be_written_is_reported() {
    let server = TestServer::start(serve_content).await;
    fs::write(server.cache.path().join("store-v1"), "").unwrap();
    let error = server
        .store(false)
        .fetch(&server.download())
        .await
        .unwrap_err();
    assert!(error.has_cause(Cause::Disk) && error.finding.message.contains("store-v1"));
}

/// Caches that users already have must go on working.
#[tokio::test]
async fn a_store_of_format_1_is_read() {
    let fixture = Path::new("tests/fixtures/formats");
    let cache = TempDir::new().unwrap();
    for file in walkdir::WalkDir::new(fixture.join("store-v1"))
        .into_iter()
        .flatten()
        .filter(|entry| entry.path().is_file())
    {
        let copy = cache
            .path()
            .join(file.path().strip_prefix(fixture).unwrap());
        files::write_atomically(&copy, &fs::read(file.path()).unwrap()).unwrap();
    }
    let store = Store::new(cache.path(), Http::new(true), Terminal::default());
    let from = RedactedUrl::from_trusted("https://mirror.example.com/InRelease");
    assert_eq!(store.fetch_latest(&from).await.unwrap(), b"an index\n");
    assert!(store.has(&Blob::of(b"a package\n")));
    assert_eq!(
        BuiltImageRecord::read(
            &store
                .image_records_folder()
                .join(Sha256::of("a claim").to_string())
        )
        .unwrap()
        .tag,
        "app:latest"
    );
    assert_eq!(
        store.get_record(CacheKey::of_text("some inputs")),
        Some(vec![Blob::of(b"a package\n")])
    );
    assert_eq!(
        store
            .read(&Download::new(Blob::of(b"a package\n"), from))
            .await
            .unwrap(),
        b"a package\n"
    );
}

#[test]
fn a_record_that_still_parses_but_has_changed_is_a_miss() {
    let cache = TempDir::new().unwrap();
    let store = Store::new(cache.path(), Http::new(true), Terminal::default());
    let key = CacheKey::of_text("key");
    let path = store.root().join(format!("records/{key}"));
    store.put_record(key, &"line\nvalue").unwrap();
    assert_eq!(store.get_record::<String>(key).unwrap(), "line\nvalue");
    fs::write(
        &path,
        fs::read_to_string(&path).unwrap().replace("value", "valve"),
    )
    .unwrap();
    assert_eq!(store.get_record::<String>(key), None);
    fs::write(&path, r#""without a hash""#).unwrap();
    assert_eq!(store.get_record::<String>(key).unwrap(), "without a hash");
}

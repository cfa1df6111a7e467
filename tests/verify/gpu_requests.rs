//! Tests how cudabox asks Docker for a GPU, with a mock daemon that records and refuses every
//! container.
//!
//! The expected requests are the Engine API's `DeviceRequest` as the Docker client fills it in
//! (docker/cli, opts/gpus.go). The real client is pointed at the mock too, for comparison.

use std::process::{Command, Output};
use std::sync::{Arc, Mutex};

use axum::http::{StatusCode, Uri};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::skip::lacks_program;
use crate::support::{cudabox, text};

const NO_RUNTIME: &str = r#"could not select device driver "" with capabilities: [[gpu]]"#;

struct MockDaemon {
    host: String,
    created: Arc<Mutex<Vec<Value>>>,
    _server: tokio::runtime::Runtime,
}

impl MockDaemon {
    fn new(api: &'static str, refusal: &'static str) -> Self {
        Self::answering(json!({"ApiVersion": api}), refusal)
    }

    /// Starts a daemon whose answer to `/version` and `/info` is `description`.
    fn answering(description: Value, refusal: &'static str) -> Self {
        let created = Arc::new(Mutex::new(Vec::new()));
        let record = created.clone();
        let answer = async move |uri: Uri, body: String| match uri.path() {
            path if path.ends_with("/containers/create") => {
                record
                    .lock()
                    .unwrap()
                    .push(serde_json::from_str(&body).unwrap());
                (
                    StatusCode::INTERNAL_SERVER_ERROR,
                    Json(json!({"message": refusal})),
                )
            }
            path if path.ends_with("/version") || path.ends_with("/info") => {
                (StatusCode::OK, Json(description.clone()))
            }
            path if path.contains("/images/") => {
                (StatusCode::OK, Json(json!({"Id": "sha256:1234"})))
            }
            _ => (StatusCode::OK, Json(json!({}))),
        };
        let server = tokio::runtime::Runtime::new().unwrap();
        let listener = server
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let host = format!("tcp://{}", listener.local_addr().unwrap());
        server.spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        Self {
            host,
            created,
            _server: server,
        }
    }

    fn cudabox(&self, arguments: &[&str]) -> Output {
        let folder = tempfile::tempdir().unwrap();
        cudabox(folder.path())
            .env("DOCKER_HOST", &self.host)
            .args(arguments)
            .output()
            .unwrap()
    }

    /// Removes the recorded requests to create a container, and returns the value at `pointer` of
    /// each.
    fn take(&self, pointer: &str) -> Vec<Value> {
        self.created
            .lock()
            .unwrap()
            .drain(..)
            .map(|body| body.pointer(pointer).cloned().unwrap_or_default())
            .collect()
    }

    /// Removes the recorded requests, and returns the GPU request of each. Null fields are dropped,
    /// because Docker treats them as missing.
    fn requests(&self) -> Vec<Value> {
        let mut requests = self.take("/HostConfig/DeviceRequests/0");
        for request in requests.iter_mut().filter_map(Value::as_object_mut) {
            request.retain(|_, value| !value.is_null());
        }
        requests
    }
}

#[test]
fn nvidias_runtime_is_asked_as_the_docker_client_asks() {
    let has_client = !lacks_program("docker");
    let daemon = MockDaemon::new("1.41", NO_RUNTIME);
    for (gpus, mut expected) in [
        ("all", json!({"Count": -1})),
        ("2", json!({"Count": 2})),
        (
            r#""device=0,GPU-fef8089b""#,
            json!({"Count": 0, "DeviceIDs": ["0", "GPU-fef8089b"]}),
        ),
    ] {
        expected["Driver"] = json!("");
        expected["Capabilities"] = json!([["gpu"]]);
        expected["Options"] = json!({});
        assert_eq!(
            daemon
                .cudabox(&["run", "image", "--gpus", gpus])
                .status
                .code(),
            Some(125)
        );
        assert_eq!(daemon.requests(), [expected.clone()]);

        if !has_client {
            continue;
        }
        let mut client = Command::new("docker");
        client.env("DOCKER_API_VERSION", "1.44").args([
            "--host",
            &daemon.host,
            "create",
            "--gpus",
            gpus,
            "image",
        ]);
        client.output().unwrap();
        assert_eq!(daemon.requests(), [expected]);
    }
}

#[test]
fn the_runtime_comes_first_then_cdi_then_no_gpu() {
    let daemon = MockDaemon::new("1.45", NO_RUNTIME);
    daemon.cudabox(&["verify", "image"]);
    let runtime = json!({"Driver": "", "Count": -1, "Capabilities": [["gpu"]], "Options": {}});
    assert_eq!(
        daemon.requests(),
        [
            runtime,
            json!({"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=all"]}),
            Value::Null
        ]
    );

    daemon.cudabox(&["run", "image", "--gpu-via", "CDI", "--gpus", "2"]);
    assert_eq!(
        daemon.requests(),
        [json!({"Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=0", "nvidia.com/gpu=1"]})]
    );
}

#[test]
fn nvidias_runtime_is_named_when_its_hook_refuses_as_on_a_jetson() {
    let refusal = "invoking the NVIDIA Container Runtime Hook directly is not supported";
    let description = json!({"ApiVersion": "1.45", "Runtimes": {"nvidia": {}, "runc": {}}});
    let daemon = MockDaemon::answering(description, refusal);
    daemon.cudabox(&["run", "image", "--gpu-via", "runtime", "--gpus", "2"]);
    let [with_hook, with_runtime] = &daemon.take("")[..] else {
        panic!("two attempts")
    };
    assert_eq!(with_hook["HostConfig"]["Runtime"], Value::Null);
    assert_eq!(with_runtime["HostConfig"]["Runtime"], "nvidia");
    assert_eq!(with_runtime["HostConfig"]["DeviceRequests"], Value::Null);
    // Docker does not set the variable when it serves `--gpus` through CDI.
    for attempt in [with_hook, with_runtime] {
        assert_eq!(attempt["Env"], json!(["NVIDIA_VISIBLE_DEVICES=0,1"]));
    }
}

#[test]
fn podman_is_asked_by_variable_and_from_5_4_through_cdi() {
    for (version, has_cdi) in [("4.9.4-rhel", false), ("5.3.1", false), ("5.4.0", true)] {
        let components = json!([{"Name": "Podman Engine", "Version": version}]);
        let description = json!({"ApiVersion": "1.41", "Components": components});
        let daemon = MockDaemon::answering(description, "refused");
        let output = daemon.cudabox(&["run", "image", "--gpus", "device=1"]);
        let says_too_old = text(&output.stderr).contains("needs the API of Podman 5.4");
        assert_eq!(says_too_old, !has_cdi, "{}", text(&output.stderr));

        let attempts = daemon.take("");
        assert_eq!(attempts.len(), 1 + usize::from(has_cdi));
        assert_eq!(attempts[0]["Env"], json!(["NVIDIA_VISIBLE_DEVICES=1"]));
        assert_eq!(attempts[0]["HostConfig"]["DeviceRequests"], Value::Null);
        if let Some(cdi) = attempts.get(1) {
            let request = &cdi["HostConfig"]["DeviceRequests"][0];
            assert_eq!(request["DeviceIDs"], json!(["nvidia.com/gpu=1"]));
            assert_eq!(cdi["Env"], json!(["NVIDIA_VISIBLE_DEVICES=void"]));
        }
        for attempt in attempts {
            assert_eq!(
                attempt["HostConfig"]["SecurityOpt"],
                json!(["label=disable"])
            );
        }
    }
}

#[test]
fn a_gpu_via_that_fails_says_why() {
    let daemon = MockDaemon::new("1.41", NO_RUNTIME);
    for (via, why, request_count) in [
        ("runtime", NO_RUNTIME, 1),
        ("cdi", "needs Docker 25", 0),
        ("devices", "not on a local socket", 0),
    ] {
        let output = daemon.cudabox(&["run", "image", "--gpu-via", via]);
        assert!(
            text(&output.stderr).contains(why),
            "{}",
            text(&output.stderr)
        );
        assert_eq!(
            (output.status.code(), daemon.requests().len()),
            (Some(125), request_count)
        );
    }
}

#[test]
fn an_image_that_the_runtime_refuses_is_not_retried_another_way() {
    let refusal = "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0, please update your driver";
    let daemon = MockDaemon::new("1.45", refusal);
    let output = daemon.cudabox(&["verify", "image", "--json"]);
    let finding = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["findings"][0];
    assert_eq!(
        (output.status.code(), &finding["cause"]),
        (Some(1), &json!("driver-too-old"))
    );
    assert!(
        finding["message"]
            .as_str()
            .unwrap()
            .contains("it requires cuda>=13.0, which")
    );
    assert_eq!(daemon.requests().len(), 1);
}

#[test]
fn ports_are_published_on_loopback_unless_an_address_is_given() {
    let daemon = MockDaemon::new("1.41", "refused");
    daemon.cudabox(&[
        "run",
        "image",
        "--gpus",
        "none",
        "-p",
        "0.0.0.0:80:8888",
        "-p",
        "81:8888",
    ]);
    let bindings =
        json!([{"HostIp": "0.0.0.0", "HostPort": "80"}, {"HostIp": "127.0.0.1", "HostPort": "81"}]);
    let [body] = &daemon.take("")[..] else {
        panic!("one container")
    };
    assert_eq!(
        body["HostConfig"]["PortBindings"],
        json!({"8888/tcp": bindings})
    );
    assert_eq!(body["ExposedPorts"], json!({"8888/tcp": {}}));
}

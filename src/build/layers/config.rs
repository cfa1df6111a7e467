//! An image's configuration, which holds nothing of the machine or the day that built it.

use std::time::Duration;

use bollard::models::{HealthConfig, ImageConfig};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::chain::Link;
use crate::model::facts::Arch;
use crate::recipe::{EnvValue, ImageSettings, Piece};

/// What Docker gives a container whose image has none.
const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The base's `NAME=value` lines, with `variables` set one after the other.
pub fn environment(base: &ImageConfig, variables: &[(String, EnvValue)]) -> Vec<String> {
    let mut lines = base.env.clone().unwrap_or_default();
    let place = |lines: &[String], name: &str| lines.iter().position(|line| line.split('=').next() == Some(name));
    lines.extend(place(&lines, "PATH").is_none().then(|| DEFAULT_PATH.into()));
    for (name, value) in variables {
        let text = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Variable(name) => {
                let line = place(&lines, name).and_then(|at| lines[at].split_once('='));
                line.unwrap_or_default().1.to_owned()
            }
        };
        let line = format!("{name}={}", value.0.iter().map(text).collect::<String>());
        match place(&lines, name) {
            Some(at) => lines[at] = line,
            None => lines.push(line),
        }
    }
    lines
}

/// What the Dockerfile's last instructions do.
pub fn apply(image: &ImageSettings, settings: &mut ImageConfig) {
    settings.working_dir = image.workdir.clone().or(settings.working_dir.take());
    settings.user = image.user.as_ref().map(ToString::to_string).or(settings.user.take());
    // The base's command was meant for its own entrypoint.
    settings.cmd = image.cmd.clone().or(settings.cmd.take().filter(|_| image.entrypoint.is_none()));
    settings.entrypoint = image.entrypoint.clone().or(settings.entrypoint.take());
    settings.exposed_ports.get_or_insert_default().extend(image.expose.iter().cloned());
    if let Some(check) = &image.healthcheck {
        let kind = if check.command.is_empty() { "NONE" } else { "CMD" };
        let nanoseconds = |time: Option<Duration>| time.map(|time| time.as_nanos() as i64);
        settings.healthcheck = Some(HealthConfig {
            test: Some([kind.to_owned()].into_iter().chain(check.command.clone()).collect()),
            interval: nanoseconds(check.interval),
            timeout: nanoseconds(check.timeout),
            start_period: nanoseconds(check.start_period),
            retries: check.retries.map(i64::from),
            start_interval: None,
        });
    }
}

pub fn json(settings: &ImageConfig, arch: Arch, created: Timestamp, links: &[Link]) -> Vec<u8> {
    let mut settings = json!(ImageConfig { on_build: None, args_escaped: None, ..settings.clone() });
    // Engines differ in whether they report an unset key as absent or as empty.
    let unset = [Value::Null, json!(""), json!([]), json!({})];
    settings.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !unset.contains(value)));
    let history: Vec<_> = links.iter().map(|link| json!({"created": created, "created_by": link.title})).collect();
    let diff_ids: Vec<_> = links.iter().map(|link| format!("sha256:{}", link.diff_id)).collect();
    let mut config = json!({
        "architecture": arch.to_string(),
        "os": "linux",
        "created": created,
        "config": settings,
        "history": history,
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
    });
    config.sort_all_objects();
    config.to_string().into()
}

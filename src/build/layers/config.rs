//! Writes an OCI image configuration. Nothing in it depends on the machine or the date of the
//! build.
//!
//! A recipe is the user's YAML description of an image. The base is the image that it builds on.

use std::time::Duration;

use bollard::models::{HealthConfig, ImageConfig};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::stack::TitledLayer;
use crate::model::facts::Arch;
use crate::recipe::{EnvSegment, EnvValue, ImageSettings};

/// The `PATH` that Docker gives a container whose image sets none.
const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Returns the base's environment as `NAME=value` lines, with `variables` set in order. A value may
/// refer to earlier variables, and an unset one expands to nothing.
pub fn environment(base: &ImageConfig, variables: &[(String, EnvValue)]) -> Vec<String> {
    let mut lines = base.env.clone().unwrap_or_default();
    let position_of = |lines: &[String], name: &str| {
        lines
            .iter()
            .position(|line| line.split('=').next() == Some(name))
    };
    if position_of(&lines, "PATH").is_none() {
        lines.push(DEFAULT_PATH.into());
    }
    for (name, value) in variables {
        let expand = |segment: &EnvSegment| match segment {
            EnvSegment::Text(text) => text.clone(),
            EnvSegment::Variable(name) => {
                let line = position_of(&lines, name).and_then(|index| lines[index].split_once('='));
                line.unwrap_or_default().1.to_owned()
            }
        };
        let line = format!("{name}={}", value.0.iter().map(expand).collect::<String>());
        match position_of(&lines, name) {
            Some(index) => lines[index] = line,
            None => lines.push(line),
        }
    }
    lines
}

/// Applies the recipe's `image` settings, as `WORKDIR`, `USER`, `CMD` and the like would.
pub fn apply_image_settings(settings: &ImageSettings, image_config: &mut ImageConfig) {
    image_config.working_dir = settings.workdir.clone().or(image_config.working_dir.take());
    image_config.user = settings
        .user
        .as_ref()
        .map(ToString::to_string)
        .or(image_config.user.take());
    // The base's command was meant for the base's entrypoint, so a new entrypoint clears it.
    if settings.entrypoint.is_some() {
        image_config.cmd = None;
    }
    image_config.cmd = settings.cmd.clone().or(image_config.cmd.take());
    image_config.entrypoint = settings
        .entrypoint
        .clone()
        .or(image_config.entrypoint.take());
    image_config
        .exposed_ports
        .get_or_insert_default()
        .extend(settings.expose.iter().cloned());
    if let Some(check) = &settings.healthcheck {
        // `NONE` is how Docker disables a health check that the base defines.
        let test_type = if check.command.is_empty() {
            "NONE"
        } else {
            "CMD"
        };
        let nanoseconds = |time: Option<Duration>| time.map(|time| time.as_nanos() as i64);
        image_config.healthcheck = Some(HealthConfig {
            test: Some(
                [test_type.to_owned()]
                    .into_iter()
                    .chain(check.command.clone())
                    .collect(),
            ),
            interval: nanoseconds(check.interval),
            timeout: nanoseconds(check.timeout),
            start_period: nanoseconds(check.start_period),
            retries: check.retries.map(i64::from),
            start_interval: None,
        });
    }
}

/// Returns the image's configuration as JSON with sorted keys.
pub fn json(
    image_config: &ImageConfig,
    arch: Arch,
    created: Timestamp,
    layers: &[TitledLayer],
) -> Vec<u8> {
    // The base's `ONBUILD` triggers and its Windows-only `ArgsEscaped` flag are not inherited.
    let mut image_config = json!(ImageConfig {
        on_build: None,
        args_escaped: None,
        ..image_config.clone()
    });
    // Docker hosts differ in whether they report an unset key as absent or as empty.
    let empty_values = [Value::Null, json!(""), json!([]), json!({})];
    if let Some(keys) = image_config.as_object_mut() {
        keys.retain(|_, value| !empty_values.contains(value));
    }
    let history: Vec<_> = layers
        .iter()
        .map(|layer| json!({"created": created, "created_by": layer.title}))
        .collect();
    let diff_ids: Vec<_> = layers
        .iter()
        .map(|layer| format!("sha256:{}", layer.diff_id))
        .collect();
    let mut config = json!({
        "architecture": arch.to_string(),
        "os": "linux",
        "created": created,
        "config": image_config,
        "history": history,
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
    });
    config.sort_all_objects();
    config.to_string().into()
}

//! Runs the metadata hooks of an sdist's build backend, in a container with no network.

use std::io::Read;

use serde::Deserialize;

use super::extensions::{SOURCE, fetch_indexed, unpack};
use super::job::Job;
use super::secrets::Secrets;
use crate::formats::wheel::{Backend, Platform};
use crate::host::Context;
use crate::host::docker::{Image, Network, Setting};
use crate::model::{Cause, Error, Result};
use crate::plan::dockerfile::extensions::TOOLS;
use crate::plan::dockerfile::stored::MOUNT;
use crate::plan::lock::LockedExtension;

const MAX_ANSWER_BYTES: u64 = 8 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendAnswer {
    /// It needs these installed before it can answer.
    Tools(Vec<String>),
    /// The text of its wheel's `METADATA`.
    Metadata(String),
}

/// The source is in the store. With `has_all_tools`, the answer is its metadata.
pub async fn ask_backend(
    context: &Context,
    image: &Image,
    source: &LockedExtension,
    backend: &Backend,
    has_all_tools: bool,
    platform: &Platform,
) -> Result<BackendAnswer> {
    fetch_indexed(context, &source.tools, platform).await?;
    let title = format!("Reading the requirements of {}", source.file);
    let spinner = context.terminal.spinner(&title);
    let shop = context.engine().await?.workshop(&image.id, Some(MOUNT), Network::None).await?;
    let mut commands = unpack(context, &shop, source).await?;
    commands.extend([
        r#"printf %s "$HOOKS" > /tmp/hooks.py"#.to_owned(),
        format!("cd {SOURCE}"),
        format!(r#"PYTHONPATH={TOOLS} PATH="{TOOLS}/bin:$PATH" python /tmp/hooks.py"#),
    ]);
    let env = vec![
        format!("HOOKS={}", include_str!("backend.py")),
        format!("BACKEND={}", backend.name.as_deref().unwrap_or("setuptools.build_meta:__legacy__")),
        format!("BACKEND_PATH={}", serde_json::json!(backend.path)),
        format!("HAS_ALL_TOOLS={}", if has_all_tools { "1" } else { "" }),
        "PIP_ROOT_USER_ACTION=ignore".into(),
    ];
    let setting = Setting { env, folder: Some("/tmp".into()), is_strict: true };
    let script = &commands.join(" && ");
    Job { title: &title, script, setting, secrets: &Secrets::default(), spinner: &spinner }.run(context, &shop).await?;

    let read = |output: &mut dyn Read| Ok(serde_json::from_reader(output.take(MAX_ANSWER_BYTES)).ok());
    let answer: Option<BackendAnswer> = shop.pipe(Vec::new(), "cat /tmp/answer.json", read).await?;
    let is_valid = |answer: &BackendAnswer| match answer {
        BackendAnswer::Tools(tools) => !has_all_tools && !tools.is_empty(),
        BackendAnswer::Metadata(_) => true,
    };
    answer.filter(is_valid).ok_or_else(|| {
        let message = format!("the build backend of {} gives no metadata", source.file);
        Error::refused(Cause::StepFailed, message, "choose another version")
    })
}

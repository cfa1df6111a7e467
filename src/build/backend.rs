//! Asks the build backend (PEP 517) of a Python source distribution, or sdist, for the package's
//! metadata. The backend runs in a container with no network.
//!
//! "Tools" are the sdist's build requirements, such as setuptools.

use std::io::Read;

use super::extensions::{SOURCE_DIR, fetch_from_index, send_source};
use super::script_run::ScriptRun;
use super::secrets::Secrets;
use crate::host::Context;
use crate::host::docker::{ExecOptions, NetworkAccess};
use crate::model::shell::shell;
use crate::model::{Cause, Error, LogError, Result};
use crate::plan::dockerfile::cached::MOUNT_DIR;
use crate::plan::dockerfile::extensions::BUILD_TOOLS_DIR;
use crate::resolve::{BackendAnswer, BackendQuery};

/// The most that is read of the JSON file in which `backend.py` writes the backend's answer.
const MAX_ANSWER_BYTES: u64 = 8 << 20;

/// Returns an sdist's metadata, or the further build requirements that its backend asks for first.
pub async fn query_build_backend(
    context: &Context,
    query: BackendQuery<'_>,
) -> Result<BackendAnswer> {
    // `source` is the sdist. `has_all_tools` means that its tools already include any that the
    // backend asked for.
    let BackendQuery {
        image,
        source,
        backend,
        has_all_tools,
        platform,
    } = query;
    fetch_from_index(context, &source.tools, platform).await?;
    let title = format!("Reading the requirements of {}", source.file);
    let spinner = context.terminal.spinner(&title);
    let container = context
        .engine()
        .await?
        .start_build_container(&image.id, Some(MOUNT_DIR), NetworkAccess::None)
        .await?;
    let mut commands = send_source(context, &container, source).await?;
    commands.extend(
        shell!(
            "extensions.sh",
            run_backend_hooks,
            source = SOURCE_DIR,
            tools = BUILD_TOOLS_DIR
        )
        .commands(),
    );
    // `run_backend_hooks` runs the Python code in `HOOKS`, which reads the next three variables.
    let env = vec![
        format!("HOOKS={}", include_str!("backend.py")),
        format!(
            "BACKEND={}",
            backend
                .name
                .as_deref()
                // This is pip's default for a project that declares no backend.
                .unwrap_or("setuptools.build_meta:__legacy__")
        ),
        format!("BACKEND_PATH={}", serde_json::json!(backend.path)),
        format!("HAS_ALL_TOOLS={}", if has_all_tools { "1" } else { "" }),
        "PIP_ROOT_USER_ACTION=ignore".into(),
    ];
    let exec_options = ExecOptions {
        env,
        folder: Some("/tmp".into()),
        is_strict: true,
        skips_syncs: false,
    };
    let script = &commands.join(" && ");
    ScriptRun {
        title: &title,
        script,
        exec_options,
        secrets: &Secrets::default(),
        spinner: &spinner,
        shell_on_failure: false,
    }
    .run(context, &container)
    .await?;

    let parse_answer = |output: &mut dyn Read| {
        Ok(serde_json::from_reader(output.take(MAX_ANSWER_BYTES))
            .ok_or_log("parse the build backend's answer"))
    };
    let answer: Option<BackendAnswer> = container
        .pipe(Vec::new(), "cat /tmp/answer.json", parse_answer)
        .await?;
    // A request for more tools is valid only if it lists some, and they were not already added.
    let is_valid = |answer: &BackendAnswer| match answer {
        BackendAnswer::Tools(tools) => !has_all_tools && !tools.is_empty(),
        BackendAnswer::Metadata(_) => true,
    };
    answer.filter(is_valid).ok_or_else(|| {
        let message = format!("the build backend of {} gives no metadata", source.file);
        Error::refused(Cause::StepFailed, message, "choose another version")
    })
}

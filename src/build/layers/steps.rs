//! Translates steps into shell scripts that do what Docker's instructions would.
//!
//! A step is one of the user's own instructions, such as `run` or `copy`. A plan lists the layers
//! and steps of one image. A task is the unit of a build that runs one script. `StageOutputs`
//! contains the files that were read from other images.

use super::task::{STEP_MOUNT, TaskKind, TaskScript, variables};
use crate::model::SafeName;
use crate::model::shell::shell;
use crate::plan::dockerfile::syntax::shell_quote;
use crate::plan::dockerfile::{ContextContent, ContextInput, steps};
use crate::plan::{ImageFiles, ImagePlan, PlannedStep, StageOutputs};
use crate::recipe::Destination;

/// The flags that make tar keep all of a file's metadata.
const TAR_METADATA_FLAGS: &str =
    "--numeric-owner --xattrs --xattrs-include='*' --xattrs-exclude=security.selinux";

/// Returns the kind of task that performs a step, and its script.
pub fn translate(
    plan: &ImagePlan,
    outputs: &StageOutputs,
    step: &PlannedStep,
) -> (TaskKind, TaskScript) {
    let source = format!("{STEP_MOUNT}/copy");
    let single_input = |path: &str, content| {
        vec![ContextInput {
            path: path.into(),
            content,
        }]
    };
    let (commands, inputs) = match step {
        PlannedStep::Run { script, secrets } => {
            let kind = TaskKind::Run {
                folder: plan.image.workdir.clone(),
                secrets: secrets.clone(),
            };
            let script = TaskScript {
                commands: vec![script.clone()],
                variables: variables(plan),
                ..TaskScript::default()
            };
            return (kind, script);
        }
        PlannedStep::Workdir(folder) => (
            vec![format!("mkdir -p {}", shell_quote(folder))],
            Vec::new(),
        ),
        PlannedStep::Account(user, workdir) => {
            (steps::create_account(user, workdir.as_deref()), Vec::new())
        }
        // Commands that cudabox adds because one of the user's steps needs them.
        PlannedStep::Implied { commands, .. } => (commands.clone(), Vec::new()),
        PlannedStep::Copy { from, to } => {
            // Each entry is a path and a kind. A copy of one file has only that file's entry.
            let single_file = (!from.is_folder).then(|| from.entries[0].0.display().to_string());
            let commands = copy_commands(&source, single_file.as_deref(), to);
            (
                commands,
                single_input("copy", ContextContent::LocalFiles(from.clone())),
            )
        }
        PlannedStep::CopyFrom { from, path, to, .. } => {
            let files = &outputs
                .copy(from, path)
                .expect("other images are read before this one is built")
                .files;
            let commands = copy_from_commands(&source, files, to);
            (
                commands,
                single_input("copy.tar", ContextContent::Cached(files.archive)),
            )
        }
        PlannedStep::Download {
            from,
            blob,
            to,
            executable,
        } => {
            let name = SafeName::sanitize(&from.file_name());
            // `blob` is the download's hash and size, which the lock file records.
            let blob = blob.expect("a build has a lock");
            let commands = steps::place_download(&format!("{STEP_MOUNT}/{name}"), to, *executable);
            (
                commands,
                single_input(name.as_str(), ContextContent::Cached(blob)),
            )
        }
    };
    // `TaskKind::Copy` covers every other step that needs no network, not only copies.
    let kind = if matches!(step, PlannedStep::CopyFrom { .. }) {
        TaskKind::CopyFrom
    } else {
        TaskKind::Copy
    };
    (
        kind,
        TaskScript {
            commands,
            inputs,
            ..TaskScript::default()
        },
    )
}

/// Returns the commands that extract another image's files into `source` and copy them to `to`.
fn copy_from_commands(source: &str, files: &ImageFiles, to: &Destination) -> Vec<String> {
    let mut commands = shell!(
        "steps.sh",
        extract_archive,
        source = source,
        metadata = TAR_METADATA_FLAGS
    )
    .commands();
    // A file that was reached through a symlink is renamed to the symlink's name.
    if let Some((archived_name, name)) = &files.file
        && archived_name != name
    {
        commands.push(format!(
            "mv {source}/{} {source}/{}",
            shell_quote(archived_name),
            shell_quote(name)
        ));
    }
    let file = files.file.as_ref().map(|(_, name)| name.as_str());
    commands.extend(copy_commands(source, file, to));
    commands
}

/// Returns commands that behave like Docker's `COPY`.
///
/// If `file` is `None`, the contents of the folder `source` are merged into `to`. Otherwise only
/// `source/file` is copied, either into the folder `to` or to the path `to`.
fn copy_commands(source: &str, file: Option<&str>, to: &Destination) -> Vec<String> {
    let set_destination = shell!("steps.sh", set_destination, path = shell_quote(&to.path));
    // `set_destination` sets the shell variable `to`. A single file needs only its parent folder,
    // which is `${to%/*}/`.
    let folder = if file.is_some() { "${to%/*}/" } else { "$to" };
    let create_folder = match to.owner.as_ref().map(steps::chown_argument) {
        None => shell!("steps.sh", create_folder, folder = folder),
        Some(owner) => shell!(
            "steps.sh",
            create_owned_folder,
            owner = owner,
            source = source,
            folder = folder
        ),
    };
    let copy = match file {
        None => shell!(
            "steps.sh",
            copy_folder,
            source = source,
            metadata = TAR_METADATA_FLAGS
        ),
        Some(name) => {
            shell!(
                "steps.sh",
                copy_file,
                source = source,
                metadata = TAR_METADATA_FLAGS,
                name = shell_quote(name)
            )
        }
    };
    vec![set_destination.text(), create_folder.text(), copy.text()]
}

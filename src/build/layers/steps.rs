//! Translates a plan's steps into scripts that do what Docker's instructions would.

use super::task::{STEP_MOUNT, TaskKind, TaskScript, variables};
use crate::model::SafeName;
use crate::model::shell::shell;
use crate::plan::dockerfile::syntax::word;
use crate::plan::dockerfile::{Content, Input, steps};
use crate::plan::{ImageFiles, ImagePlan, StageOutputs, Step};
use crate::recipe::Destination;

/// The flags that make tar keep all of a file's metadata.
const TAR_METADATA_FLAGS: &str = "--numeric-owner --xattrs --xattrs-include='*' --xattrs-exclude=security.selinux";

/// Returns the kind of task that performs a step, and its script.
pub fn translate(plan: &ImagePlan, outputs: &StageOutputs, step: &Step) -> (TaskKind, TaskScript) {
    let source = format!("{STEP_MOUNT}/copy");
    let input = |path: &str, content| vec![Input { path: path.into(), content }];
    let (commands, inputs) = match step {
        Step::Run { script, secrets } => {
            let kind = TaskKind::Run { folder: plan.image.workdir.clone(), secrets: secrets.clone() };
            let script =
                TaskScript { commands: vec![script.clone()], variables: variables(plan), ..TaskScript::default() };
            return (kind, script);
        }
        Step::Workdir(folder) => (vec![format!("mkdir -p {}", word(folder))], Vec::new()),
        Step::Account(user, workdir) => (steps::account(user, workdir.as_deref()), Vec::new()),
        Step::Implied { commands, .. } => (commands.clone(), Vec::new()),
        Step::Copy { from, to } => {
            let file = (!from.is_folder).then(|| from.entries[0].0.display().to_string());
            let commands = copy_commands(&source, file.as_deref(), to);
            (commands, input("copy", Content::LocalFiles(from.clone())))
        }
        Step::CopyFrom { from, path, to, .. } => {
            let files = &outputs.copy(from, path).expect("other images are read before this one is built").files;
            let commands = copy_from_commands(&source, files, to);
            (commands, input("copy.tar", Content::Stored(files.archive)))
        }
        Step::Download { from, blob, to, executable } => {
            let name = SafeName::of(&from.file_name());
            let blob = blob.expect("a build has a lock");
            let commands = steps::placing(&format!("{STEP_MOUNT}/{name}"), to, *executable);
            (commands, input(name.as_str(), Content::Stored(blob)))
        }
    };
    let kind = if matches!(step, Step::CopyFrom { .. }) { TaskKind::CopyFrom } else { TaskKind::Copy };
    (kind, TaskScript { commands, inputs, ..TaskScript::default() })
}

/// Returns the commands that extract another image's files into `source` and copy them to `to`.
fn copy_from_commands(source: &str, files: &ImageFiles, to: &Destination) -> Vec<String> {
    let mut commands = shell!("steps.sh", extract_archive, source = source, metadata = TAR_METADATA_FLAGS).commands();
    // A file that was reached through a symlink takes the symlink's name.
    if let Some((archived_name, name)) = &files.file
        && archived_name != name
    {
        commands.push(format!("mv {source}/{} {source}/{}", word(archived_name), word(name)));
    }
    let file = files.file.as_ref().map(|(_, name)| name.as_str());
    commands.extend(copy_commands(source, file, to));
    commands
}

/// Returns commands that behave like Docker's `COPY`. Without `file`, the folder `source` is merged
/// into `to`. With it, that file of `source` goes into the folder `to` or becomes the file `to`.
fn copy_commands(source: &str, file: Option<&str>, to: &Destination) -> Vec<String> {
    let set_destination = shell!("steps.sh", set_destination, path = word(&to.path));
    let folder = if file.is_some() { "${to%/*}/" } else { "$to" };
    let create_folder = match to.owner.as_ref().map(steps::owner) {
        None => shell!("steps.sh", create_folder, folder = folder),
        Some(owner) => shell!("steps.sh", create_owned_folder, owner = owner, source = source, folder = folder),
    };
    let copy = match file {
        None => shell!("steps.sh", copy_folder, source = source, metadata = TAR_METADATA_FLAGS),
        Some(name) => shell!("steps.sh", copy_file, source = source, metadata = TAR_METADATA_FLAGS, name = word(name)),
    };
    vec![set_destination.text(), create_folder.text(), copy.text()]
}

//! A plan's steps as scripts that do what Docker's instructions would.

use super::task::{STEP_MOUNT, Script, Work, variables};
use crate::model::SafeName;
use crate::plan::dockerfile::syntax::word;
use crate::plan::dockerfile::{Content, Input, steps};
use crate::plan::{ImagePlan, StageOutputs, Step};
use crate::recipe::Destination;

/// What makes tar keep all of a file's metadata.
const WHOLE: &str = "--numeric-owner --xattrs --xattrs-include='*' --xattrs-exclude=security.selinux";

pub fn draft(plan: &ImagePlan, outputs: &StageOutputs, step: &Step) -> (Work, Script) {
    let source = format!("{STEP_MOUNT}/copy");
    let input = |path: &str, content| vec![Input { path: path.into(), content }];
    let (commands, inputs) = match step {
        Step::Run { script, secrets } => {
            let work = Work::Run { folder: plan.image.workdir.clone(), secrets: secrets.clone() };
            return (work, Script { commands: vec![script.clone()], variables: variables(plan), ..Script::default() });
        }
        Step::Workdir(folder) => (vec![format!("mkdir -p {}", word(folder))], Vec::new()),
        Step::Account(user, workdir) => (steps::account(user, workdir.as_deref()), Vec::new()),
        Step::Implied { commands, .. } => (commands.clone(), Vec::new()),
        Step::Copy { from, to } => {
            let file = (!from.is_folder).then(|| from.entries[0].0.display().to_string());
            (copying(&source, file.as_deref(), to), input("copy", Content::LocalFiles(from.clone())))
        }
        Step::CopyFrom { from, path, to, .. } => {
            let taken = &outputs.copy(from, path).expect("other images are read before this one is built").files;
            let mut commands = vec![format!("mkdir {source}"), format!("tar -C {source} {WHOLE} -xf {source}.tar")];
            let [inside, name] = taken.file.clone().map(<[_; 2]>::from).unwrap_or_default();
            commands
                .extend((inside != name).then(|| format!("mv {source}/{} {source}/{}", word(&inside), word(&name))));
            commands.extend(copying(&source, taken.file.as_ref().map(|_| name.as_str()), to));
            (commands, input("copy.tar", Content::Stored(taken.archive)))
        }
        Step::Download { from, blob, to, executable } => {
            let (name, blob) = (SafeName::of(&from.file_name()), blob.expect("a build has a lock"));
            (
                steps::placing(&format!("{STEP_MOUNT}/{name}"), to, *executable),
                input(name.as_str(), Content::Stored(blob)),
            )
        }
    };
    let work = if matches!(step, Step::CopyFrom { .. }) { Work::CopyFrom } else { Work::Copy };
    (work, Script { commands, inputs, ..Script::default() })
}

/// What Docker's `COPY` does: a folder is merged into `to`, and a file goes into a folder or takes the name.
fn copying(source: &str, file: Option<&str>, to: &Destination) -> Vec<String> {
    let folder = if file.is_some() { "${to%/*}/" } else { "$to" };
    let mut commands = vec![format!("to={}", word(&to.path))];
    commands.push(match to.owner.as_ref().map(steps::owner) {
        None => format!(r#"owner=; mkdir -p "{folder}""#),
        // tar sets the owner, since chown would clear capabilities and setuid bits. The owner gets the folders that are
        // made on the way too.
        Some(owner) => format!(
            r#"chown {owner} {source}
owner=$(stat -c '--owner=:%u --group=:%g' {source})
make() {{ [ -e "$1" ] || {{ make "$(dirname "$1")" && mkdir "$1" && chown {owner} "$1"; }}; }}
make "{folder}""#
        ),
    });
    let pack = format!("tar -C {source} {WHOLE} $owner -c .");
    commands.push(match file {
        None => format!(r#"{pack} | (cd "$to" && tar -x {WHOLE} --keep-directory-symlink --no-overwrite-dir)"#),
        Some(name) => format!(
            r#"from={source}
[ -z "$owner" ] || {{ from={source}.owned && mkdir $from && {pack} | tar -C $from -x {WHOLE}; }}
cp --remove-destination --archive --no-preserve=context $from/{} "$to""#,
            word(name)
        ),
    });
    commands
}

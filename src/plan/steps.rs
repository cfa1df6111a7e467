//! The recipe's steps with what the lock knows of them, and those that `image` implies.

use std::path::Path;

use super::dockerfile::syntax::word;
use super::lock::{Lock, LockedBase};
use super::{LocalFiles, git_version};
use crate::model::{Account, Blob, Finding, Ident, RedactedUrl, Result};
use crate::recipe::{self, CopyOrigin, Destination, Recipe};

#[derive(Clone)]
pub enum Step {
    Workdir(String),
    /// Makes sure of the image's user, who gets the working folder if nothing is in it yet.
    Account(Account, Option<String>),
    /// Commands of cudabox's own, which a step of the recipe implies.
    Implied {
        title: &'static str,
        commands: Vec<String>,
    },
    Run {
        script: String,
        secrets: Vec<Ident>,
    },
    Copy {
        from: LocalFiles,
        to: Destination,
    },
    /// A copy from a stage or another image.
    CopyFrom {
        from: CopyOrigin,
        /// The lock's entry for `from`, if that is an image and there is a lock.
        locked: Option<LockedBase>,
        path: String,
        to: Destination,
    },
    Download {
        from: RedactedUrl,
        blob: Option<Blob>,
        to: Destination,
        executable: bool,
    },
}

pub fn steps(recipe: &Recipe, lock: Option<&Lock>, skip: Option<&Path>) -> Result<Vec<Step>> {
    let step = |step: &recipe::Step| {
        Ok(match step.clone() {
            recipe::Step::Run { script, secrets } => Step::Run { script, secrets },
            recipe::Step::Copy { from, mut to, place } => {
                let copied = LocalFiles::gather(&from, skip).map_err(|error| error.at(place))?;
                // A file that is reached through a link keeps the link's name.
                let name = from.path.file_name().filter(|name| !copied.is_folder && *name != copied.entries[0].0);
                if let Some(name) = name.filter(|_| to.path.ends_with('/')) {
                    to.path += &name.to_string_lossy();
                }
                Step::Copy { from: copied, to }
            }
            recipe::Step::CopyFrom { mut from, path, to, .. } => {
                let mut locked = None;
                if let (CopyOrigin::Image(image), Some(lock)) = (&mut from, lock) {
                    *image = locked.insert(lock.image(image)?.clone()).image.clone();
                }
                Step::CopyFrom { from, locked, path, to }
            }
            recipe::Step::Download { from, to, executable } => {
                let blob = |lock: &Lock| {
                    let locked = lock.downloads.iter().find(|it| it.url == from.to_string());
                    locked.map(|it| it.blob).ok_or_else(|| Lock::lacks(&from.to_string()))
                };
                Step::Download { blob: lock.map(blob).transpose()?, from, to, executable }
            }
        })
    };
    let mut steps = recipe.steps.iter().map(step).collect::<Result<Vec<_>>>()?;
    lend_git_versions(&mut steps)?;
    let workdir = &recipe.image.workdir;
    if let Some(account) = &recipe.image.user
        && let Some(user) = account.named_user()
    {
        // A step may make the account itself, and would fail on finding it there.
        let makes_it = |step: &Step| matches!(step, Step::Run { script, .. } if makes_user(script, user.as_str()));
        let position = steps.iter().position(makes_it).map_or(0, |at| at + 1);
        steps.insert(position, Step::Account(account.clone(), workdir.clone()));
    }
    steps.splice(..0, workdir.clone().map(Step::Workdir));
    Ok(steps)
}

/// Gives the `run` steps after a `copy` the stand-in for its `.git`, and removes that after the last step.
fn lend_git_versions(steps: &mut Vec<Step>) -> Result<()> {
    let mut later_scripts = String::new();
    let root = |step: &Step| if let Step::Copy { from, .. } = step { Some(from.root.clone()) } else { None };
    let roots: Vec<_> = steps.iter().filter_map(root).collect();
    for position in (0..steps.len()).rev() {
        let folder = match &mut steps[position] {
            Step::Run { script, .. } => {
                later_scripts += script;
                continue;
            }
            Step::Copy { from, to } if !later_scripts.is_empty() => {
                // Another step names the real one.
                if roots.iter().any(|root| root.starts_with(from.root.join(".git"))) {
                    continue;
                }
                from.add_git_version(&later_scripts)?;
                if !from.has_git_version() {
                    continue;
                }
                to.path.trim_end_matches('/').to_owned()
            }
            _ => continue,
        };
        let [archive, git] = [git_version::ARCHIVE, ".git"].map(|name| word(&format!("{folder}/{name}")));
        let unpack = vec![
            format!("rm -rf {git}"),
            format!("tar -C {} -xmf {archive}", word(&format!("{folder}/"))),
            format!("chown -R --reference={archive} {git}"),
            format!("rm {archive}"),
        ];
        steps.insert(position + 1, Step::Implied { title: "The project's version, from git", commands: unpack });
        steps.push(Step::Implied { title: "Removing the stand-in for .git", commands: vec![format!("rm -rf {git}")] });
    }
    Ok(())
}

fn makes_user(script: &str, user: &str) -> bool {
    let makes = |command: &str| {
        let words: Vec<_> = command.split_whitespace().map(|word| word.trim_matches(['"', '\''])).collect();
        let from =
            |program| words.iter().position(|word| word.rsplit('/').next() == Some(program)).map(|at| &words[at + 1..]);
        // With a group after the user, adduser only makes it a member.
        let adding =
            from("adduser").filter(|rest| !matches!(rest, [name, group] if *name == user && !group.starts_with('-')));
        let is_renamed =
            |rest: &[&str]| rest.windows(2).any(|pair| matches!(pair, ["-l" | "--login", name] if *name == user));
        from("useradd").or(adding).is_some_and(|rest| rest.contains(&user)) || from("usermod").is_some_and(is_renamed)
    };
    script.replace("\\\n", " ").split([';', '&', '|', '\n']).any(makes)
}

impl super::ImagePlan {
    /// The recipe's own steps are numbered as they are there.
    pub fn titled_steps(&self) -> impl Iterator<Item = (String, usize, &Step)> {
        self.steps.iter().scan(0, |number, step| {
            let title = match step {
                Step::Workdir(_) => "The working folder".into(),
                Step::Account(..) => "The image's user".into(),
                Step::Implied { title, .. } => (*title).into(),
                _ => {
                    *number += 1;
                    format!("Step {number} of the recipe")
                }
            };
            Some((title, *number, step))
        })
    }

    pub fn copies(&self) -> impl Iterator<Item = &LocalFiles> {
        self.steps.iter().filter_map(|step| if let Step::Copy { from, .. } = step { Some(from) } else { None })
    }

    /// What the user should know of the files that are copied.
    pub fn notes(&self) -> impl Iterator<Item = Finding> {
        self.copies().filter_map(LocalFiles::note)
    }

    pub fn secrets(&self) -> impl Iterator<Item = &Ident> {
        self.steps.iter().flat_map(|step| if let Step::Run { secrets, .. } = step { &secrets[..] } else { &[] })
    }

    pub fn downloads(&self) -> impl Iterator<Item = (&RedactedUrl, Blob)> {
        self.steps.iter().filter_map(|step| match step {
            Step::Download { from, blob, .. } => Some((from, (*blob)?)),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_step_that_makes_the_user_is_left_to() {
        let makes = |script| super::makes_user(script, "app");
        let making =
            ["useradd -m \\\n app", "a && /sbin/adduser --system 'app'", "usermod -l app ubuntu", "adduser app -q"];
        assert_eq!(making.map(makes), [true; 4]);
        let others = ["usermod -aG video app", "adduser app sudo", "useradd other -d /app", "useradd b; chown app c"];
        assert_eq!(others.map(makes), [false; 4]);
    }
}

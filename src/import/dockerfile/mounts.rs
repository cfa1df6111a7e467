//! `RUN --mount`. A cache only saves time, what is bound is copied, and a secret stays one.

use super::BuildArgs;
use super::parse::Instruction;
use super::shell::quoted;
use super::stage::{Stage, joined};
use super::steps::Destination;
use crate::model::{Ident, Result};

pub struct Secret {
    pub name: String,
    /// The command that puts it where the Dockerfile's step looks for it.
    pub placing: Option<String>,
}

impl Stage {
    pub fn mount(&mut self, instruction: &Instruction, around: &BuildArgs) -> Result<Vec<Secret>> {
        let (line, mut secrets) = (instruction.line, Vec::new());
        for (_, mount) in instruction.flags.iter().filter(|(name, _)| name == "mount") {
            let mount = self.expand(mount, line)?;
            let option = |names: &[&str]| {
                let mut options = mount.split(',').filter_map(|option| option.split_once('='));
                options.find(|(name, _)| names.contains(&name.to_lowercase().as_str())).map(|(_, value)| value)
            };
            let target = option(&["target", "dst", "destination"]).map(|target| self.path(target));
            let id = option(&["id"]).or(target.as_ref().and_then(|target| target.rsplit('/').next()));
            let id = id.and_then(|id| id.trim_start_matches('.').parse::<Ident>().ok());
            match (option(&["type"]).unwrap_or("bind"), target.clone(), id) {
                ("cache" | "tmpfs", ..) => {}
                ("bind", Some(path), _) => {
                    self.draft.guessed(format!("line {line}: what is bound is copied, and stays in the image"));
                    let source = option(&["source", "src"]).unwrap_or(".");
                    self.copy_path(source, &Destination { path, owner: None }, option(&["from"]), line, around);
                }
                ("secret", target, Some(id)) => {
                    let file = format!("/run/secrets/{id}");
                    let placing = match (option(&["env"]), target.filter(|target| *target != file)) {
                        (Some(name), _) => Some(format!("export {}=\"$(cat {file})\"", quoted(name))),
                        (_, Some(at)) => {
                            Some(format!("mkdir -p {} && ln -sf {file} {}", quoted(&joined(&at, "..")), quoted(&at)))
                        }
                        _ => None,
                    };
                    secrets.push(Secret { name: id.to_string(), placing });
                }
                _ => self.draft.warn(
                    format!("line {line}: a mount that a recipe's step cannot have"),
                    "fetch what needs it outside the build, and copy that",
                ),
            }
            self.refuse_too_much()?;
        }
        Ok(secrets)
    }
}

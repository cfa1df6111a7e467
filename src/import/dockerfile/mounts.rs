//! Converts `RUN --mount`. A cache mount is dropped, because it only saves time. A bind mount
//! becomes a copy, and a secret mount becomes one of the step's `secrets`.
//!
//! A recipe is the YAML file from which cudabox builds an image. A step is a command, copy or
//! download in the recipe's `steps` list.

use super::DockerfileContext;
use super::parse::Instruction;
use super::shell::quote;
use super::stage::{DockerfileStage, resolve_path};
use super::steps::StepDestination;
use crate::model::{Ident, Result};

/// A secret that a `RUN` instruction mounts.
pub struct MountedSecret {
    pub name: String,
    /// The command that makes the secret available where the Dockerfile's script expects it.
    pub setup_command: Option<String>,
}

impl DockerfileStage {
    /// Imports the mounts of a `RUN` instruction, and returns its secrets.
    pub fn import_mounts(
        &mut self,
        instruction: &Instruction,
        context: &DockerfileContext,
    ) -> Result<Vec<MountedSecret>> {
        let line = instruction.line;
        let mut secrets = Vec::new();
        for (_, mount) in instruction.flags.iter().filter(|(name, _)| name == "mount") {
            let mount = self.expand(mount, line)?;
            let mount_option = |names: &[&str]| {
                let mut options = mount.split(',').filter_map(|option| option.split_once('='));
                options
                    .find(|(name, _)| names.contains(&name.to_lowercase().as_str()))
                    .map(|(_, value)| value)
            };
            let target =
                mount_option(&["target", "dst", "destination"]).map(|target| self.path(target));
            let id = mount_option(&["id"])
                .or(target.as_ref().and_then(|target| target.rsplit('/').next()));
            let id = id.and_then(|id| id.trim_start_matches('.').parse::<Ident>().ok());
            match (
                mount_option(&["type"]).unwrap_or("bind"),
                target.clone(),
                id,
            ) {
                ("cache" | "tmpfs", ..) => {}
                ("bind", Some(path), _) => {
                    self.draft.note_guess(format!(
                        "line {line}: the bind mount becomes a copy, and stays in the image"
                    ));
                    let source = mount_option(&["source", "src"]).unwrap_or(".");
                    self.copy_path(
                        source,
                        &StepDestination { path, owner: None },
                        mount_option(&["from"]),
                        line,
                        context,
                    );
                }
                // A step's secrets are files in /run/secrets. A setup command is needed if the
                // Dockerfile expects a variable or another path.
                ("secret", target, Some(id)) => {
                    let file = format!("/run/secrets/{id}");
                    let setup_command = match (
                        mount_option(&["env"]),
                        target.filter(|target| *target != file),
                    ) {
                        (Some(name), _) => {
                            Some(format!("export {}=\"$(cat {file})\"", quote(name)))
                        }
                        (_, Some(path)) => Some(format!(
                            "mkdir -p {} && ln -sf {file} {}",
                            quote(&resolve_path(&path, "..")),
                            quote(&path)
                        )),
                        _ => None,
                    };
                    secrets.push(MountedSecret {
                        name: id.to_string(),
                        setup_command,
                    });
                }
                _ => self.draft.warn_omission(
                    format!("line {line}: a mount that a recipe's step cannot have"),
                    "fetch what needs it outside the build, and copy that",
                ),
            }
            self.check_stage_size()?;
        }
        Ok(secrets)
    }
}

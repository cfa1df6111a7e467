//! Finds the files in the build context that a `COPY` or `ADD` source matches, and traces a
//! file in the image back to the build context.
//!
//! A recipe is the YAML file from which cudabox builds an image. A step is a command, copy or
//! download in the recipe's `steps` list.

use std::path::Path;

use globset::GlobBuilder;
use walkdir::{DirEntry, WalkDir};

use super::DockerfileContext;
use super::run::RunState;
use super::stage::{DockerfileStage, resolve_path};
use super::steps::{ImportedStep, StepDestination, StepSource};
use crate::files::{is_credential_file, is_private_folder};
use crate::model::{LogError, join_words};
use crate::plan::IgnoreDecision;

impl DockerfileStage {
    /// Adds a step for each path in the build context that `source` matches.
    pub fn copy_from_context(
        &mut self,
        source: &str,
        to: &StepDestination,
        line: usize,
        context: &DockerfileContext,
    ) {
        let path = resolve_path("/", source);
        let mut paths = expand_glob(context.folder, if path == "/" { "." } else { &path[1..] });
        let is_glob = source.contains(['*', '?', '[']);
        if is_glob {
            paths.retain(|path| !is_ignored(path, context));
            // A `copy` step copies even a credential file if the step lists that file explicitly,
            // so a glob must not expand to one.
            let is_private = |path: &Path| {
                is_private_folder(path)
                    || is_credential_file(path)
                        .ok_or_log("check a file for credentials")
                        .unwrap_or(false)
            };
            let private_paths: Vec<_> = paths
                .extract_if(.., |path| is_private(&context.folder.join(path)))
                .collect();
            if !private_paths.is_empty() {
                let what = format!(
                    "line {line}: {}, which may hold credentials",
                    join_words(private_paths, "and")
                );
                self.draft
                    .warn_omission(what, "if the image needs one, give it a `copy` step");
            }
        }

        if paths.iter().all(|path| !context.folder.join(path).exists()) {
            let what =
                format!("line {line} copies {source:.200}, which is not in the recipe's folder");
            self.draft.warn_missing(
                what,
                "write the recipe into the folder that `docker build` is given",
            );
        } else if is_glob {
            self.draft.note_guess(format!(
                "line {line}: {source} stands for the files that match it now"
            ));
        }
        self.steps
            .extend(paths.into_iter().map(|path| ImportedStep::Copy {
                path,
                to: to.clone(),
                from: StepSource::BuildContext,
            }));
    }

    /// Returns the path in the build context that a file in the image was copied from. Returns
    /// `None` if a script mentions the file, because that may have changed it.
    pub fn context_path_of(
        &self,
        file: &str,
        state: &RunState,
        context: &DockerfileContext,
    ) -> Option<String> {
        let path_in_image = resolve_path(state.folder.as_ref()?, file);
        let name = path_in_image.rsplit('/').next()?;
        if self
            .steps
            .iter()
            .filter_map(ImportedStep::script)
            // The earlier commands of the current `RUN` that stay in its step.
            .chain([&*state.kept])
            .any(|script| script.contains(name))
        {
            return None;
        }
        self.steps.iter().rev().find_map(|step| {
            let ImportedStep::Copy {
                path,
                to,
                from: StepSource::BuildContext,
            } = step
            else {
                return None;
            };
            let source = match path_in_image.strip_prefix(to.path.trim_end_matches('/'))? {
                "" => path.clone(),
                path_below_destination if context.folder.join(path).is_dir() => {
                    resolve_path(path, path_below_destination.strip_prefix('/')?)[1..].into()
                }
                path_below_destination => Some(path.clone()).filter(|path| {
                    resolve_path("/", path).rsplit('/').next()
                        == path_below_destination.strip_prefix('/')
                })?,
            };
            context.folder.join(&source).is_file().then_some(source)
        })
    }
}

/// Returns whether `.dockerignore` excludes `path` and everything below it.
fn is_ignored(path: &str, context: &DockerfileContext) -> bool {
    let path = Path::new(path);
    let mut outermost_first: Vec<_> = path
        .ancestors()
        .filter(|ancestor| !ancestor.as_os_str().is_empty())
        .collect();
    outermost_first.reverse();
    let decide = |parent_decision: IgnoreDecision, path: &&Path| {
        context.ignored.decide(path, &parent_decision)
    };
    // An exception is a `!pattern` line, which includes files below an excluded folder again.
    let has_exceptions =
        context.folder.join(path).is_dir() && context.ignored.may_include_below(path);
    outermost_first
        .iter()
        .fold(IgnoreDecision::default(), decide)
        .is_excluded
        && !has_exceptions
}

/// Returns the paths in `folder` that match a glob. A plain path is returned as it is, whether or
/// not it exists.
fn expand_glob(folder: &Path, path: &str) -> Vec<String> {
    const MAX_ENTRIES: usize = 100_000;
    let glob = Some(path).filter(|path| path.len() < 256 && path.contains(['*', '?', '[']));
    let glob = glob.and_then(|glob| GlobBuilder::new(glob).literal_separator(true).build().ok());
    let Some(matcher) = glob.map(|glob| glob.compile_matcher()) else {
        return vec![path.into()];
    };
    let depth = path.split('/').count();
    let entries = WalkDir::new(folder)
        .min_depth(depth)
        .max_depth(depth)
        .sort_by_file_name()
        .into_iter()
        .take(MAX_ENTRIES);
    let relative_path = |entry: DirEntry| {
        Some(
            entry
                .path()
                .strip_prefix(folder)
                .ok()?
                .to_str()?
                .replace('\\', "/"),
        )
    };
    entries
        .filter_map(|entry| entry.ok_or_log("list the build context"))
        .filter_map(relative_path)
        .filter(|path| matcher.is_match(path))
        .collect()
}

//! Creates a recipe from a requirements file or a Python project. Where possible, the recipe refers
//! to the file instead of copying from it, so that every line keeps its meaning.
//!
//! A recipe is the YAML file from which cudabox builds an image. A draft is a recipe under
//! construction, with notes for the user. With `--fixed`, the import repairs the original's
//! problems instead of reproducing them.

use std::path::{Component, Path};
use std::sync::Arc;

use serde_json::{Value, json};

use super::{ImportDraft, ImportMode, ImportedRecipe, load_as_if_at, text};
use crate::model::{Error, Finding, LogError, Result, Severity, SourceText, credentials, pattern};
use crate::recipe::requirement_lines;
use crate::{check, files};

/// The operating systems to try, newest first. Old pins need an old Python and CUDA, so the system
/// with the fewest errors and warnings is used.
const CANDIDATE_SYSTEMS: [&str; 3] = ["ubuntu 24.04", "ubuntu 22.04", "ubuntu 20.04"];
/// The largest number of values that a recipe may have.
const MAX_LINES: usize = 10_000;

/// Creates a recipe from a requirements file. `file` is its path, unless it came from a pipe. `out`
/// is where the recipe will be written.
pub fn import(
    source: &Arc<SourceText>,
    file: Option<&Path>,
    out: &Path,
    mode: ImportMode,
) -> Result<ImportedRecipe> {
    let mut draft = new_draft(mode);
    if let Some(version) = file.and_then(pinned_python) {
        draft.note_guess(format!("Python {version}, as .python-version says"));
        draft.set("python", json!({"version": version}));
    }
    let path = file.and_then(|file| relative_path(out, file));
    let include = path.as_ref().map(|path| format!("-r {path}"));
    draft.set("pip", Vec::from_iter(include));
    let can_include = path.is_some() && load_as_if_at(out, &text::render_keys(&draft.keys)).is_ok();
    if !can_include {
        // The error itself is not logged, because it may quote a line that holds a credential.
        tracing::debug!("cannot include the requirements file with -r, so copying its lines");
        copy_lines(source, path.as_deref(), out, &mut draft)?;
    }
    choose_os_and_render(draft, "a requirements file", out)
}

/// Creates a recipe that refers to the project of this `pyproject.toml`.
pub fn import_project(pyproject: &Path, out: &Path, mode: ImportMode) -> Result<ImportedRecipe> {
    let unreachable_project = || {
        Error::input(
            "there is no relative path from the recipe's folder to the project",
            "write the recipe beside it",
        )
    };
    let path = relative_path(out, pyproject).ok_or_else(unreachable_project)?;
    let mut draft = new_draft(mode);
    draft.set(
        "python",
        json!({"project": path.rsplit_once('/').map_or(".", |(folder, _)| folder)}),
    );
    draft.note_omission("the project's own code, its extras and its dependency groups");
    choose_os_and_render(draft, "a Python project", out)
}

fn new_draft(mode: ImportMode) -> ImportDraft {
    let mut draft = ImportDraft::new(mode);
    draft.set("os", CANDIDATE_SYSTEMS[0]);
    draft.set("cuda", json!({"version": "auto"}));
    draft
}

/// Returns the version in the `.python-version` next to `file`, if there is one.
fn pinned_python(file: &Path) -> Option<String> {
    let path = file.with_file_name(".python-version");
    if !path.exists() {
        return None;
    }
    let source = files::read_source(&path, 1 << 10).ok_or_log("read .python-version")?;
    // Captures `3.12` in `3.12.4`. Versions before 3.8 do not match.
    pattern!(r"^\s*(3\.(?:[89]|\d\d))\b")
        .value(&source.text)
        .map(String::from)
}

/// Returns the path of `file` relative to the directory of the recipe at `out`. That directory is
/// created if needed.
fn relative_path(out: &Path, file: &Path) -> Option<String> {
    std::fs::create_dir_all(files::folder_of(out)).ok_or_log("create the recipe's directory")?;
    let folder = files::folder_of(out)
        .canonicalize()
        .ok_or_log("resolve the recipe's directory")?;
    let file_folder = files::folder_of(file)
        .canonicalize()
        .ok_or_log("resolve the imported file's directory")?;
    let file = file_folder.join(file.file_name()?);
    let common_ancestor = folder.ancestors().find(|above| file.starts_with(above))?;
    let parent_components = folder
        .strip_prefix(common_ancestor)
        .ok()?
        .components()
        .map(|_| Component::ParentDir);
    let names = parent_components
        .chain(file.strip_prefix(common_ancestor).ok()?.components())
        .map(|name| name.as_os_str().to_str());
    Some(names.collect::<Option<Vec<_>>>()?.join("/"))
}

/// Copies the usable lines into `pip`, for a file that `-r` cannot include as a whole. `path` is
/// the file's path relative to the recipe.
fn copy_lines(
    source: &Arc<SourceText>,
    path: Option<&str>,
    out: &Path,
    draft: &mut ImportDraft,
) -> Result<()> {
    let lines = requirement_lines(source);
    if lines.len() > MAX_LINES {
        return Err(Error::input(
            format!("{} has more than {MAX_LINES} requirements", source.name),
            "split the file",
        ));
    }
    let folder = path
        .and_then(|path| path.rsplit_once('/'))
        .map(|(folder, _)| format!("{folder}/"))
        .unwrap_or_default();

    let mut items = Vec::new();
    for (line, span) in &lines {
        if let Some(kind) = credentials::find_in_text(line) {
            let what = format!("line {}, since it holds {kind}", span.line());
            draft.warn_omission(
                what,
                "take its packages from an index of their own, whose address is a setting",
            );
            continue;
        }
        let item = to_pip_item(line, &folder);
        match load_as_if_at(out, &text::trial_recipe("pip", &json!([item]))) {
            Ok(_) => items.push(item),
            Err(error) => {
                let Finding { message, fix, .. } = *error.finding;
                draft.warn_omission(
                    format!("line {}, `{line:.100}`: {message:.300}", span.line()),
                    &fix,
                );
            }
        }
    }

    // Fail if only options such as `-i`, `-f`, `-c` and `--extra-index-url` are left.
    if items
        .iter()
        .all(|item| pattern!(r"\A--?(i|f|c|extra)").is_match(item))
    {
        let message = format!("{} has no requirement that a recipe can hold", source.name);
        return Err(Error::input(
            message,
            "start from `cudabox init`, and install them in a `run` step",
        ));
    }
    if path.is_some() {
        draft.note_guess(
            "its lines are copied, since `-r` does not take this file; \
             the recipe does not follow edits to it",
        );
    }
    draft.set("pip", items);
    Ok(())
}

/// Converts a line to an item of `pip`. A file that the line refers to is relative to `folder`.
fn to_pip_item(line: &str, folder: &str) -> String {
    // Captures `r` and `dev.txt` in `-r dev.txt` or `--requirement=dev.txt`, and `-c` likewise.
    if let Some([option, file]) = pattern!(r"\A-?-([rc])(?:equirement|onstraint)?[ =]*(.+)")
        .groups(line)
        .next()
        .as_deref()
    {
        let folder = if Path::new(file).is_absolute() || file.contains("://") {
            ""
        } else {
            folder
        };
        return format!("-{option} {folder}{}", file.trim_matches(['"', '\'']));
    }
    line.into()
}

/// Chooses the OS and writes the recipe. The OS, CUDA and Python are guesses, so errors in them are
/// fixed even without `--fixed`.
fn choose_os_and_render(mut draft: ImportDraft, kind: &str, out: &Path) -> Result<ImportedRecipe> {
    let mut findings_by_os = Vec::new();
    for os in CANDIDATE_SYSTEMS {
        draft.set("os", os);
        findings_by_os.push((
            os,
            check::check(&load_as_if_at(out, &text::render_keys(&draft.keys))?).findings,
        ));
    }

    let count_problems = |findings: &[Finding]| {
        [Severity::Error, Severity::Warning].map(|severity| {
            findings
                .iter()
                .filter(|finding| finding.severity == severity)
                .count()
        })
    };
    let (os, findings) = findings_by_os
        .into_iter()
        .min_by_key(|(_, findings)| count_problems(findings))
        .expect("the OS table is not empty");
    draft.set("os", os);
    draft.note_guess(format!(
        "{os} and the newest CUDA that fits, since the file names neither"
    ));

    // Captures the key and the value of a suggested override, such as `python.version=3.11`.
    let guessed_key = pattern!(r"\A(os|(?:cuda|cudnn|python)\.\w+)=(.+)\z");
    if let Some(error) = findings.iter().find(|finding| {
        finding.is_error()
            && finding
                .suggested_overrides
                .iter()
                .all(|assignment| guessed_key.is_match(assignment))
    }) {
        for groups in error
            .suggested_overrides
            .iter()
            .flat_map(|assignment| guessed_key.groups(assignment))
        {
            match groups[0].split_once('.') {
                Some((key, inner)) => {
                    draft.keys.entry(key).or_insert(Value::Null)[inner] = groups[1].into()
                }
                None => draft.set(groups[0], groups[1]),
            }
        }
        draft.note_guess(format!(
            "{}, because otherwise {}",
            error.suggested_overrides.join(" "),
            error.message
        ));
    }

    if draft.mode == ImportMode::Fixed {
        draft.repair(&load_as_if_at(out, &text::render_keys(&draft.keys))?)?;
    }
    draft.remove_credentials();
    Ok(ImportedRecipe {
        text: text::render_file(kind, &draft),
        notes: draft.notes,
    })
}

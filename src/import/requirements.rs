//! Recipes for a requirements file and for a Python project. Where it can, the recipe names the file and copies
//! nothing from it, so that every line keeps its meaning.

use std::path::{Component, Path};
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Aim, Draft, Imported, beside, text};
use crate::model::{Error, Finding, Result, Severity, Source, credentials, pattern};
use crate::recipe::requirement_lines;
use crate::{check, files};

/// The first with which `check` finds least fault is taken, since old pins need an old Python and CUDA.
const SYSTEMS: [&str; 3] = ["ubuntu 24.04", "ubuntu 22.04", "ubuntu 20.04"];
/// As many values as a recipe takes.
const MAX_LINES: usize = 10_000;

/// `file` is where `source` was read, unless that was a pipe. `out` is the recipe that is to be written.
pub fn import(source: &Arc<Source>, file: Option<&Path>, out: &Path, aim: Aim) -> Result<Imported> {
    let mut draft = start(aim);
    if let Some(version) = file.and_then(python_beside) {
        draft.guessed(format!("Python {version}, as .python-version says"));
        draft.set("python", json!({"version": version}));
    }
    let path = file.and_then(|file| seen_from(out, file));
    draft.set("pip", Vec::from_iter(path.as_ref().map(|path| format!("-r {path}"))));
    if path.is_none() || beside(out, &text::keys(&draft.keys)).is_err() {
        copy_lines(source, path.as_deref(), out, &mut draft)?;
    }
    finish(draft, "a requirements file", out)
}

pub fn import_project(pyproject: &Path, out: &Path, aim: Aim) -> Result<Imported> {
    let elsewhere = || Error::input("the project has no path from the recipe's folder", "write the recipe beside it");
    let path = seen_from(out, pyproject).ok_or_else(elsewhere)?;
    let mut draft = start(aim);
    draft.set("python", json!({"project": path.rsplit_once('/').map_or(".", |(folder, _)| folder)}));
    draft.not_carried("the project's own code, its extras and its dependency groups");
    finish(draft, "a Python project", out)
}

fn start(aim: Aim) -> Draft {
    let mut draft = Draft::new(aim);
    draft.set("os", SYSTEMS[0]);
    draft.set("cuda", json!({"version": "auto"}));
    draft
}

fn python_beside(file: &Path) -> Option<String> {
    let source = files::read_source(&file.with_file_name(".python-version"), 1 << 10).ok()?;
    pattern!(r"^\s*(3\.(?:[89]|\d\d))\b").value(&source.text).map(String::from)
}

/// The path of `file` as the recipe at `out` writes it.
fn seen_from(out: &Path, file: &Path) -> Option<String> {
    std::fs::create_dir_all(files::folder_of(out)).ok()?;
    let folder = files::folder_of(out).canonicalize().ok()?;
    let file = files::folder_of(file).canonicalize().ok()?.join(file.file_name()?);
    let common = folder.ancestors().find(|above| file.starts_with(above))?;
    let up = folder.strip_prefix(common).ok()?.components().map(|_| Component::ParentDir);
    let names = up.chain(file.strip_prefix(common).ok()?.components()).map(|name| name.as_os_str().to_str());
    Some(names.collect::<Option<Vec<_>>>()?.join("/"))
}

/// For a file that `-r` does not take whole. `path` is that file's, as the recipe sees it.
fn copy_lines(source: &Arc<Source>, path: Option<&str>, out: &Path, draft: &mut Draft) -> Result<()> {
    let lines = requirement_lines(source);
    if lines.len() > MAX_LINES {
        return Err(Error::input(format!("{} has more than {MAX_LINES} requirements", source.name), "split it"));
    }
    let folder =
        path.and_then(|path| path.rsplit_once('/')).map(|(folder, _)| format!("{folder}/")).unwrap_or_default();
    let mut items = Vec::new();
    for (line, place) in &lines {
        if let Some(kind) = credentials::in_text(line) {
            let what = format!("line {}, since it holds {kind}", place.line());
            draft.warn(what, "take its packages from an index of their own, whose address is a setting");
            continue;
        }
        let item = as_item(line, &folder);
        match beside(out, &text::trial("pip", &json!([item]))) {
            Ok(_) => items.push(item),
            Err(error) => {
                let Finding { message, fix, .. } = *error.finding;
                draft.warn(format!("line {}, `{line:.100}`: {message:.300}", place.line()), &fix);
            }
        }
    }
    if items.iter().all(|item| pattern!(r"\A--?(i|f|c|extra)").is_in(item)) {
        let message = format!("{} has no requirement that a recipe can hold", source.name);
        return Err(Error::input(message, "start from `cudabox init`, and install them in a `run` step"));
    }
    if path.is_some() {
        draft.guessed(
            "its lines are copied, since `-r` does not take this file; the recipe does not follow edits to it",
        );
    }
    draft.set("pip", items);
    Ok(())
}

/// A line as an item of `pip`. A file that it names is relative to `folder`.
fn as_item(line: &str, folder: &str) -> String {
    if let Some([option, file]) =
        pattern!(r"\A-?-([rc])(?:equirement|onstraint)?[ =]*(.+)").groups(line).next().as_deref()
    {
        let folder = if Path::new(file).is_absolute() || file.contains("://") { "" } else { folder };
        return format!("-{option} {folder}{}", file.trim_matches(['"', '\'']));
    }
    line.into()
}

/// The OS, CUDA and Python are import's own guesses, so it mends those whatever its aim.
fn finish(mut draft: Draft, kind: &str, out: &Path) -> Result<Imported> {
    let mut trials = Vec::new();
    for os in SYSTEMS {
        draft.set("os", os);
        trials.push((os, check::check(&beside(out, &text::keys(&draft.keys))?).findings));
    }
    let faults = |findings: &[Finding]| {
        [Severity::Error, Severity::Warning]
            .map(|severity| findings.iter().filter(|it| it.severity == severity).count())
    };
    let (os, findings) = trials.into_iter().min_by_key(|(_, findings)| faults(findings)).expect("there are systems");
    draft.set("os", os);
    draft.guessed(format!("{os} and the newest CUDA that fits, since the file names neither"));
    let guessed_key = pattern!(r"\A(os|(?:cuda|cudnn|python)\.\w+)=(.+)\z");
    if let Some(error) = findings.iter().find(|it| it.is_error() && it.set.iter().all(|set| guessed_key.is_in(set))) {
        for groups in error.set.iter().flat_map(|set| guessed_key.groups(set)) {
            match groups[0].split_once('.') {
                Some((key, inner)) => draft.keys.entry(key).or_insert(Value::Null)[inner] = groups[1].into(),
                None => draft.set(groups[0], groups[1]),
            }
        }
        draft.guessed(format!("{}, because otherwise {}", error.set.join(" "), error.message));
    }
    if draft.aim == Aim::Fixed {
        draft.repair(&beside(out, &text::keys(&draft.keys))?)?;
    }
    draft.leave_out_credentials();
    Ok(Imported { text: text::of_file(kind, &draft), notes: draft.notes })
}

//! Turns a Dockerfile into a recipe. Nothing in it is ever run, and each of its lines is carried or named in a note.

mod apt;
mod base;
mod conda;
mod copy;
mod describe;
mod faults;
mod mounts;
mod opengl;
mod packages;
pub mod parse;
mod python;
mod run;
mod secrets;
mod shell;
mod stage;
mod steps;
#[cfg(test)]
mod tests;
pub mod words;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use serde_json::Value;

use super::{Aim, Imported, beside, text};
use crate::files;
use crate::model::{Cause, Error, Finding, Result, pattern};
use crate::plan::Dockerignore;
use parse::{Instruction, Keyword, mistake};
use stage::{OWN_PATH, Stage, expanded};
use words::Variables;

const MAX_BYTES: u64 = 256 << 10;
/// A recipe's own limit.
const MAX_RECIPE_BYTES: usize = 1 << 20;
const MAX_STAGES: usize = 32;

/// What `docker build` would be told.
pub struct Request<'a> {
    /// With `\n` for its line ends.
    pub text: &'a str,
    /// The recipe that is to be written. Its folder is what the Dockerfile copies from.
    pub out: &'a Path,
    pub build_args: &'a [(String, String)],
    pub target: Option<&'a str>,
    pub ignored: &'a Dockerignore,
}

/// What a stage sees of the rest.
struct BuildArgs<'a> {
    folder: &'a Path,
    out: &'a Path,
    ignored: &'a Dockerignore,
    given: &'a Variables,
    /// The variables that are used as passwords.
    passwords: &'a HashSet<&'a str>,
    /// Each `ARG` before the first `FROM`.
    globals: &'a Variables,
    earlier: &'a [Stage],
}

/// By its name, or else by its text. A message that quotes a Dockerfile has more in it than instructions.
pub fn is_one(path: &Path, text: &str) -> bool {
    let start =
        pattern!(r"(?i)\A(\s*#.*\n)*\s*(ARG\s+\w+(=|\s*$)|FROM\s+(--\S+\s+)*[^\s,]+(\s+AS\s+\S+)?\s*(\\\s*)?$)");
    has_its_name(path) || (start.is_in(text) && parse::parse(text).is_ok())
}

pub fn has_its_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    pattern!(r"(?i)^(docker|container)file([._-][^:]*)?$|\.(docker|container)file$").is_in(&name)
}

pub fn refuse_too_large(bytes: u64) -> Result<()> {
    match bytes > MAX_BYTES {
        true => Err(Error::input("the Dockerfile is larger than 256 KiB", "check that it is the right file")),
        false => Ok(()),
    }
}

pub fn import(request: &Request, aim: Aim) -> Result<Imported> {
    refuse_too_large(request.text.len() as u64)?;
    if request.text.contains(OWN_PATH) {
        return Err(Error::input("the Dockerfile is not UTF-8 text", "save it as UTF-8"));
    }
    let stages = stages(request, aim)?;
    let last = match request.target {
        None => stages.len().checked_sub(1),
        Some(name) => stages.iter().position(|stage| stage.name == stage_name(name)),
    };
    let names = || crate::model::listed(stages.iter().map(|stage| &stage.name), "or");
    let last = last.ok_or_else(|| match stages.is_empty() {
        true => Error::input("the Dockerfile has no FROM", "check that it is the right file"),
        false => Error::input("the Dockerfile has no stage of that name", format!("give --target {}", names())),
    })?;

    let mut draft = describe::describe(&stages, last, request.text, aim)?;
    draft.leave_out_credentials();
    let mut told = BTreeSet::new();
    draft.notes.retain(|note| told.insert(note.message.clone()));

    let unfit = |error: Error| {
        let Finding { message, fix, .. } = *error.finding;
        Error::input(format!("a recipe cannot say what the Dockerfile does: {message}"), fix)
    };
    refuse_too_long(text::of_file("a Dockerfile", &draft).len())?;
    let recipe = beside(request.out, &text::keys(&draft.keys))
        .map_err(|error| if error.is(Cause::BadInput) { unfit(error) } else { error })?;
    if aim == Aim::Fixed {
        draft.repair(&recipe)?;
    }
    Ok(Imported { text: text::of_file("a Dockerfile", &draft), notes: draft.notes })
}

fn refuse_too_long(recipe_bytes: usize) -> Result<()> {
    match recipe_bytes > MAX_RECIPE_BYTES {
        true => {
            Err(Error::input("the Dockerfile's recipe would be larger than 1 MiB", "move its commands into a script"))
        }
        false => Ok(()),
    }
}

fn stages(request: &Request, aim: Aim) -> Result<Vec<Stage>> {
    let dockerfile = parse::parse(request.text)?;
    let given = Variables::from_iter(request.build_args.iter().cloned());
    let platform = [("TARGETARCH", "amd64"), ("TARGETOS", "linux"), ("TARGETPLATFORM", "linux/amd64")];
    let mut globals = Variables::from(platform.map(|(name, value)| (name.into(), value.into())));
    let passwords = secrets::passwords_in(request.text);
    let mut stages: Vec<Stage> = Vec::new();
    for instruction in &dockerfile.instructions {
        let line = instruction.line;
        let words = |globals: &Variables| -> Result<Vec<_>> {
            let words = parse::split(&instruction.text, dockerfile.escape).into_iter().take(64);
            words.map(|word| expanded(word, globals, dockerfile.escape, line)).collect()
        };
        let mut to_follow = vec![instruction.clone()];
        if instruction.keyword == Keyword::From {
            let mut stage = start(instruction, &words(&globals)?, &stages, dockerfile.escape, aim)?;
            to_follow = std::mem::take(&mut stage.triggers);
            stages.push(stage);
        }
        match (instruction.keyword, stages.split_last_mut()) {
            (_, Some((stage, earlier))) => {
                let around = BuildArgs {
                    folder: files::folder_of(request.out),
                    out: request.out,
                    ignored: request.ignored,
                    given: &given,
                    passwords: &passwords,
                    globals: &globals,
                    earlier,
                };
                stage.last_line = line;
                to_follow.iter().try_for_each(|instruction| stage.follow(instruction, &around))?;
            }
            (Keyword::Arg, None) => {
                for word in words(&globals)? {
                    let (name, default) = word.split_once('=').map_or((&*word, None), |it| (it.0, Some(it.1)));
                    globals.extend(given.get(name).map(String::as_str).or(default).map(|it| (name.into(), it.into())));
                }
                stage::refuse_too_many(globals.iter(), line)?;
            }
            (other, None) => return Err(mistake(line, format!("{other} comes before any FROM"), "move it below one")),
        }
    }
    let declared = dockerfile.instructions.iter().filter(|it| matches!(it.keyword, Keyword::Arg | Keyword::Onbuild));
    let declared: Vec<_> = declared.flat_map(|it| it.text.split([' ', '\t', '='])).collect();
    match given.keys().find(|name| !declared.contains(&name.as_str())) {
        Some(name) => {
            Err(Error::input(format!("the Dockerfile has no ARG {name}"), "check the name after --build-arg"))
        }
        None => Ok(stages),
    }
}

fn start(from: &Instruction, words: &[String], earlier: &[Stage], escape: char, aim: Aim) -> Result<Stage> {
    if earlier.len() == MAX_STAGES {
        return Err(mistake(from.line, format!("import reads at most {MAX_STAGES} stages"), "remove some"));
    }
    let (image, name) = match words {
        [image] => (image, format!("stage{}", earlier.len())),
        [image, word, name] if word.eq_ignore_ascii_case("as") => (image, stage_name(name)),
        _ => return Err(mistake(from.line, "FROM takes an image, and may go on with `AS NAME`", "correct that line")),
    };
    if earlier.iter().any(|stage| stage.name == name) {
        return Err(mistake(from.line, "an earlier stage has this name", "rename one"));
    }
    let parent = earlier.iter().find(|stage| stage.name == stage_name(image) && !image.contains([':', '/']));
    let lacks_a_part = pattern!(r"\A(.*[:/-])?\z|:-|--|:.*-(ubuntu|cuda)(-|\z)").is_in(image);
    if parent.is_none() && lacks_a_part && from.text.contains('$') {
        return Err(mistake(from.line, "FROM needs an ARG that has no value", "give it with --build-arg NAME=VALUE"));
    }
    let mut stage = match parent {
        Some(parent) => parent.continued(name, from.line),
        None => Stage::new(name, image.clone(), from.line, escape, aim),
    };
    let platform = from.flag("platform").unwrap_or_default();
    if ["arm64", "aarch64"].iter().any(|name| platform.contains(name)) || image.contains("arm64v8/") {
        stage.draft.warn(format!("line {}: that the base is for arm64", from.line), "add `arch: arm64` to the recipe");
    }
    Ok(stage)
}

/// As a recipe spells it. Docker too ignores its letter case.
fn stage_name(written: &str) -> String {
    written.to_lowercase().replace(['_', '.'], "-")
}

impl BuildArgs<'_> {
    /// By its name or its number.
    fn stage_named(&self, name: &str) -> Option<(usize, &Stage)> {
        self.earlier.iter().enumerate().find(|(at, stage)| stage.name == stage_name(name) || at.to_string() == name)
    }

    /// For a value that names a file.
    fn takes(&self, key: &str, value: &Value) -> bool {
        beside(self.out, &text::trial(key, value)).is_ok()
    }
}

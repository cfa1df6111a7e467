//! `COPY` and `ADD`, as steps that each take one path.

use std::path::Path;

use globset::GlobBuilder;
use serde_json::json;
use walkdir::WalkDir;

use super::base::Kind;
use super::conda::CONDA_HOME;
use super::packages::takes;
use super::parse::{Heredoc, Instruction, Keyword, mistake};
use super::python::{VENV, link_to_venv};
use super::shell::quoted;
use super::stage::{Stage, account, joined};
use super::steps::{Destination, Origin, Step};
use super::words::{Reader, expand};
use super::{BuildArgs, faults};
use crate::files::{is_credential_file, is_private_folder};
use crate::model::{Result, listed, pattern};
use crate::plan::Decision;

impl Stage {
    pub fn copy(&mut self, instruction: &Instruction, around: &BuildArgs) -> Result<()> {
        let (line, words) = (instruction.line, self.words(instruction)?);
        let Some((written, sources)) = words.split_last().filter(|(_, sources)| !sources.is_empty()) else {
            return Err(mistake(line, format!("{} needs a source and a destination", instruction.keyword), "add one"));
        };
        let is_folder = sources.len() > 1
            || written.ends_with('/')
            || [".", ".."].contains(&written.rsplit('/').next().unwrap_or_default());
        let mut to = self.path(written);
        if (is_folder || to == self.workdir) && to != "/" {
            to.push('/');
        }
        let flag = |name| instruction.flag(name).map(|value| self.expand(value, line)).transpose();
        let (from, owner, mode) = (flag("from")?, flag("chown")?, flag("chmod")?);
        let to = Destination { path: to, owner: account(owner.unwrap_or_default(), line)? };
        for source in sources {
            faults::of_copy(source, line, &mut self.draft);
            self.past.look_for_python(source);
            let made = self.copy_one(source, &to, from.as_deref(), instruction, around)?;
            match (&mode, made) {
                // What was there before would be changed too.
                (Some(_), Some(path)) if is_the_systems(&path) => {
                    self.draft.warn(format!("line {line}: --chmod, on a folder of the system's"), "add a `run` step");
                }
                (Some(mode), Some(path)) => {
                    self.steps.push(Step::Plain(format!("chmod -R {} {}", quoted(mode), quoted(&path))));
                }
                _ => {}
            }
            self.refuse_too_much()?;
        }
        Ok(())
    }

    /// Gives the file or the folder that it fills.
    fn copy_one(
        &mut self,
        source: &str,
        to: &Destination,
        from: Option<&str>,
        instruction: &Instruction,
        around: &BuildArgs,
    ) -> Result<Option<String>> {
        let (line, is_add) = (instruction.line, instruction.keyword == Keyword::Add);
        let name = source.trim_end_matches('/').rsplit('/').next().unwrap_or_default().trim_start_matches(['<', '-']);
        let file = if to.path.ends_with('/') { format!("{}{name}", to.path) } else { to.path.clone() };
        if let Some(heredoc) = instruction.heredocs.iter().find(|it| source.starts_with("<<") && it.name == name) {
            self.write(heredoc, &file, line)?;
            let chown = |owner: &String| Step::Plain(format!("chown {} {}", quoted(owner), quoted(&file)));
            self.steps.extend(to.owner.as_ref().map(chown));
            return Ok(Some(file));
        }
        if is_add && pattern!(r"^git@|://").is_in(source) {
            let step = Step::Download { url: source.into(), to: to.clone() };
            if pattern!(r"\.git(#|$)").is_in(source) || !takes("steps", &json!([{"download": source, "to": to.path}])) {
                let what = format!("line {line}: ADD of a repository, or of an address that a lock cannot hold");
                self.draft.warn(what, "fetch it in a `run` step");
                return Ok(None);
            }
            self.steps.push(step);
            return Ok(Some(file));
        }
        if is_add && pattern!(r"\.(tar(\.(gz|xz|bz2))?|tgz)$").is_in(source) {
            self.copy_path(source, &Destination { path: "/tmp/added/".into(), owner: None }, None, line, around);
            let folder = quoted(&to.path);
            let unpack =
                format!("mkdir -p {folder} && for file in /tmp/added/*; do tar -xf \"$file\" -C {folder}; done");
            self.steps.push(Step::Plain(format!("{unpack} && rm -r /tmp/added")));
            return Ok(None);
        }
        self.copy_path(source, to, from, line, around);
        let is_file = from.is_none() && around.folder.join(&joined("/", source)[1..]).is_file();
        Ok(Some(if is_file { file } else { to.path.clone() }))
    }

    pub fn copy_path(&mut self, source: &str, to: &Destination, from: Option<&str>, line: usize, around: &BuildArgs) {
        let path = joined("/", source);
        let Some(from) = from else {
            let mut paths = matching(around.folder, if path == "/" { "." } else { &path[1..] });
            let is_pattern = source.contains(['*', '?', '[']);
            if is_pattern {
                paths.retain(|path| !is_ignored(path, around));
                // A step that names a credential takes it, and a pattern names none.
                let is_private = |path: &Path| is_private_folder(path) || is_credential_file(path).unwrap_or(false);
                let private: Vec<_> = paths.extract_if(.., |path| is_private(&around.folder.join(path))).collect();
                if !private.is_empty() {
                    let what = format!("line {line}: {}, which may hold credentials", listed(private, "and"));
                    self.draft.warn(what, "if the image needs one, give it a `copy` step");
                }
            }
            if paths.iter().all(|path| !around.folder.join(path).exists()) {
                let what = format!("line {line} copies {source:.200}, which is not in the recipe's folder");
                self.draft.lacks(what, "write the recipe into the folder that `docker build` is given");
            } else if is_pattern {
                self.draft.guessed(format!("line {line}: {source} stands for the files that match it now"));
            }
            self.steps.extend(paths.into_iter().map(|path| Step::Copy { path, to: to.clone(), from: Origin::Folder }));
            return;
        };
        let tagged =
            |image: &str| Origin::Image(format!("{image}{}", if image.contains([':', '/']) { "" } else { ":latest" }));
        let is_scratch = |stage: &Stage| stage.base.as_ref().is_some_and(|base| base.kind == Kind::Scratch);
        let from = match around.stage_named(from) {
            None => {
                if !from.contains([':', '/']) {
                    self.draft.guessed(format!("line {line}: `{from:.100}` is an image, since no stage has that name"));
                }
                tagged(from)
            }
            Some((_, stage)) if stage.is_untouched && !is_scratch(stage) => {
                if stage.line == stage.last_line {
                    self.carries.insert(stage.line);
                }
                tagged(&stage.image)
            }
            // A recipe's stage is never empty, so a folder of the system's would bring that system along.
            Some((_, stage)) if stage.base.is_none() || (is_scratch(stage) && is_the_systems(&path)) => {
                let what = format!("line {line}: the copy from `{}`, a stage on {:.200}", stage.name, stage.image);
                self.draft.warn(what, "build that stage as an image, and name the image in a step's `from`");
                return;
            }
            Some((at, stage)) => {
                if self.take_python(stage, at, &path, &to.path, line) {
                    return;
                }
                if stage.packages.wants_python && !stage.past.has_own_python && path.starts_with("/usr/local/bin/") {
                    let what = format!("line {line} copies {path:.200}, but pip now puts its programs in {VENV}/bin");
                    self.draft.lacks(what, "if pip installed it, remove that step: the image has it on PATH");
                }
                Origin::Stage(at)
            }
        };
        if pattern!(r"(?i)/((mini|ana)?conda\d?|\.?pyenv)\z").is_in(&path) {
            self.past.has_own_python = true;
            self.past.lacks_conda = false;
        }
        match takes("steps", &json!([{"copy": path, "from": "an:image", "to": "/"}])) {
            true => self.steps.push(Step::Copy { path, to: to.clone(), from }),
            false => self.draft.warn(format!("line {line}: the copy of {path:.200}"), "give each folder a step"),
        }
    }

    /// A stage's Python packages are in /opt/venv, wherever the Dockerfile copies them from. It tells whether they are
    /// all that `path` holds.
    fn take_python(&mut self, stage: &Stage, at: usize, path: &str, to: &str, line: usize) -> bool {
        let is_venv = stage.venvs.iter().any(|venv| venv == path);
        let is_packages = pattern!(r"\A/usr/.*/(dist|site)-packages\z|\A(/root/\.local|/opt/conda)\z").is_in(path);
        let holds_packages =
            stage.venvs.is_empty() && pattern!(r"\A/usr(/local(/lib(/python[\d.]*)?)?)?\z").is_in(path);
        let holds_venv = holds_packages || stage.venvs.iter().any(|venv| venv.starts_with(&format!("{path}/")));
        if !(is_venv || is_packages || holds_venv) || stage.past.has_own_python || !stage.packages.wants_python {
            return false;
        }
        self.packages.take_python_of(&stage.packages);
        self.past.lacks_conda |= path == CONDA_HOME && stage.past.lacks_conda;
        // What that stage lost of its packages, this one loses too.
        self.draft.notes.extend(stage.draft.notes.iter().cloned());
        self.draft.guessed(format!("line {line}: the Python packages of `{}` are installed in {VENV}", stage.name));
        if stage.past.installs_with_pip {
            let to = Destination { path: VENV.into(), owner: None };
            self.steps.push(Step::Copy { path: VENV.into(), to, from: Origin::Stage(at) });
            self.past.installs_with_pip = true;
        }
        let to = to.trim_end_matches('/');
        self.steps.extend((is_venv && to != VENV).then(|| Step::Plain(link_to_venv(to))));
        !holds_venv
    }

    fn write(&mut self, heredoc: &Heredoc, file: &str, line: usize) -> Result<()> {
        let body = match heredoc.expands {
            true => expand(&heredoc.body, &self.variables(), Reader::Heredoc)
                .map_err(|why| mistake(line, why, "correct it"))?,
            false => heredoc.body.clone(),
        };
        let (folder, file, end) = (quoted(&joined(file, "..")), quoted(file), &heredoc.name);
        let body = body.replace(super::stage::OWN_PATH, "$PATH");
        self.steps.push(Step::Plain(format!("mkdir -p {folder}\ncat > {file} <<'{end}'\n{body}{end}")));
        Ok(())
    }
}

pub fn is_the_systems(path: &str) -> bool {
    pattern!(r"\A/((usr|usr/local)/)?((s?bin|lib|etc|opt|usr|local|tmp|home|root|src|srv|var|mnt)/?)?\z").is_in(path)
}

fn is_ignored(path: &str, around: &BuildArgs) -> bool {
    let path = Path::new(path);
    let mut outermost_first: Vec<_> = path.ancestors().filter(|it| !it.as_os_str().is_empty()).collect();
    outermost_first.reverse();
    let decide = |above: Decision, path: &&Path| around.ignored.decide(path, &above);
    let has_exceptions = around.folder.join(path).is_dir() && around.ignored.may_include_below(path);
    outermost_first.iter().fold(Decision::default(), decide).is_excluded && !has_exceptions
}

/// The paths in `folder` that a pattern stands for. A plain path stands for itself, whether or not it is there.
fn matching(folder: &Path, path: &str) -> Vec<String> {
    const MAX_ENTRIES: usize = 100_000;
    let glob = Some(path).filter(|path| path.len() < 256 && path.contains(['*', '?', '[']));
    let glob = glob.and_then(|glob| GlobBuilder::new(glob).literal_separator(true).build().ok());
    let Some(matcher) = glob.map(|glob| glob.compile_matcher()) else { return vec![path.into()] };
    let depth = path.split('/').count();
    let entries =
        WalkDir::new(folder).min_depth(depth).max_depth(depth).sort_by_file_name().into_iter().take(MAX_ENTRIES);
    let relative =
        |entry: walkdir::DirEntry| Some(entry.path().strip_prefix(folder).ok()?.to_str()?.replace('\\', "/"));
    entries.flatten().filter_map(relative).filter(|path| matcher.is_match(path)).collect()
}

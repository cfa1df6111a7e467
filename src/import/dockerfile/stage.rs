//! One `FROM` and what follows it, with its variables resolved.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::{Map, Value, json};

use super::base::{Base, Kind};
use super::packages::{Packages, takes};
use super::parse::{Instruction, Keyword, first_word, mistake, split};
use super::python::VENV;
use super::run::Past;
use super::secrets::{HIDDEN, SecretVariables};
use super::steps::{Setting, Step};
use super::words::{Reader, Variables, expand};
use super::{BuildArgs, faults};
use crate::import::{Aim, Draft};
use crate::model::{Account, Result, pattern};

/// Stands for the image's own `PATH` in a value. No Dockerfile holds this character.
pub const OWN_PATH: &str = "\0";
const MAX_VARIABLE_BYTES: usize = 32 << 10;
const MAX_VARIABLES: usize = 500;
const MAX_INSTRUCTION_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Stage {
    pub name: String,
    /// The image that it starts from, through any stages.
    pub image: String,
    pub base: Option<Base>,
    /// That of its `FROM`.
    pub line: usize,
    pub last_line: usize,
    /// The stages that it carries, by their `line`: itself, those that it continues, and those that only name an image
    /// which it copies from.
    pub carries: BTreeSet<usize>,
    /// Its `ONBUILD` instructions, which take effect in a stage that starts from it.
    pub triggers: Vec<Instruction>,
    pub secrets: Rc<SecretVariables>,
    pub env: Rc<Variables>,
    pub args: Rc<Variables>,
    pub workdir: String,
    pub user: Option<String>,
    pub shell: Option<Vec<String>>,
    pub packages: Packages,
    pub steps: Vec<Step>,
    pub past: Past,
    /// Whether its files are still those of its image.
    pub is_untouched: bool,
    /// Python environments that the Dockerfile makes. Each becomes a link to /opt/venv.
    pub venvs: Vec<String>,
    /// The keys under `image`.
    pub config: Map<String, Value>,
    /// Its notes. They are told only if the stage is used.
    pub draft: Draft,
    escape: char,
    has_own_cmd: bool,
}

impl Stage {
    pub fn new(name: String, image: String, line: usize, escape: char, aim: Aim) -> Self {
        let base = Base::of(&image);
        let is_pytorchs = base.as_ref().is_some_and(|base| matches!(base.kind, Kind::Pytorch(_)));
        let mut stage = Self {
            line,
            last_line: line,
            carries: BTreeSet::from([line]),
            triggers: Vec::new(),
            secrets: Rc::default(),
            packages: base.as_ref().map(Packages::of).unwrap_or_default(),
            workdir: if is_pytorchs { "/workspace" } else { "/" }.into(),
            draft: Draft::new(aim),
            env: Rc::default(),
            args: Rc::default(),
            user: None,
            shell: None,
            steps: Vec::new(),
            past: Past::default(),
            is_untouched: true,
            venvs: Vec::new(),
            config: Map::new(),
            has_own_cmd: false,
            name,
            image,
            base,
            escape,
        };
        stage.past.lacks_conda = is_pytorchs;
        match stage.base.clone() {
            Some(Base { kind: Kind::Nvidia { has_opengl: true, .. }, profile, .. }) => {
                stage.add_opengl(profile.has_nvcc(), line);
            }
            Some(Base { kind: Kind::Python { is_slim: false, .. }, .. }) => {
                ["build-essential", "curl", "git", "wget"].iter().for_each(|name| stage.packages.install(name, line));
                let what =
                    format!("line {line}: of the base's many packages, the recipe has a compiler, curl, git and wget");
                stage.draft.guessed(what);
            }
            _ => {}
        }
        stage
    }

    /// A stage that starts from this one.
    pub fn continued(&self, name: String, line: usize) -> Self {
        let mut stage = Self { name, line, has_own_cmd: false, ..self.clone() };
        stage.carries.insert(line);
        stage
    }

    /// NVIDIA's images set it, and a recipe's image does not.
    pub fn cuda_version(&self) -> Option<String> {
        let base = self.base.as_ref().filter(|base| matches!(base.kind, Kind::Nvidia { .. }));
        Some(base?.cuda.as_ref()?.to_string())
    }

    /// The base's own, then `ARG`, then `ENV`.
    pub fn variables(&self) -> Variables {
        let cuda = self.cuda_version().map(|version| ("CUDA_VERSION".into(), version));
        let mut variables = Variables::from_iter(cuda.into_iter().chain([("PATH".into(), OWN_PATH.into())]));
        if self.base.as_ref().is_some_and(Base::is_for_cuda) {
            variables.insert("NVIDIA_DRIVER_CAPABILITIES".into(), "compute,utility".into());
            variables.insert("NVIDIA_VISIBLE_DEVICES".into(), "all".into());
        }
        variables.extend(self.args.iter().chain(self.env.iter()).map(|(name, value)| (name.clone(), value.clone())));
        variables.extend(self.secrets.keys().map(|name| (name.clone(), HIDDEN.into())));
        variables
    }

    pub fn expand(&self, word: &str, line: usize) -> Result<String> {
        expanded(word, &self.variables(), self.escape, line)
    }

    /// An instruction's words, written as JSON or not.
    pub fn words(&self, instruction: &Instruction) -> Result<Vec<String>> {
        let typed = instruction.list();
        let typed =
            typed.unwrap_or_else(|| split(&instruction.text, self.escape).into_iter().map(String::from).collect());
        self.expand_all(typed.iter().map(String::as_str), instruction.line)
    }

    fn expand_all<'a>(&self, typed: impl Iterator<Item = &'a str>, line: usize) -> Result<Vec<String>> {
        let (variables, mut bytes) = (self.variables(), 0);
        let word = |word| {
            let word = expanded(word, &variables, self.escape, line)?;
            bytes += word.len();
            let too_long = || mistake(line, "with its variables it is longer than 256 KiB", "shorten them");
            if bytes > MAX_INSTRUCTION_BYTES { Err(too_long()) } else { Ok(word) }
        };
        typed.map(word).collect()
    }

    /// Absolute, and without `.` or `..`.
    pub fn path(&self, path: &str) -> String {
        joined(&self.workdir, path)
    }

    pub fn setting(&self, script: &str) -> Setting {
        let mut args = self.args.clone();
        if let Some(version) = self.cuda_version().filter(|_| pattern!(r"\$\{?CUDA_VERSION\b").is_in(script)) {
            Rc::make_mut(&mut args).entry("CUDA_VERSION".into()).or_insert(version);
        }
        Setting {
            workdir: self.workdir.clone(),
            user: self.user.clone(),
            env: self.env.clone(),
            args,
            secrets: self.secrets.clone(),
        }
    }

    /// An instruction that leaves no trace in the stage gets a note, so that none can vanish unseen.
    pub fn follow(&mut self, instruction: &Instruction, around: &BuildArgs) -> Result<()> {
        let Instruction { line, keyword, .. } = *instruction;
        let changes_files = matches!(keyword, Keyword::Run | Keyword::Copy | Keyword::Add);
        self.is_untouched &= !changes_files;
        let trace =
            |it: &Self| (it.steps.len(), it.draft.notes.len(), it.venvs.len(), it.env.clone(), it.packages.clone());
        let before = (changes_files || keyword == Keyword::Env).then(|| trace(self));
        if !self.leaves_out(instruction) {
            self.carry(instruction, around)?;
            self.name_other_flags(instruction);
        }
        if before.is_some_and(|before| before == trace(self)) {
            self.draft.not_carried(format!("line {line}: this {keyword}, which adds nothing to what the recipe has"));
        }
        super::refuse_too_long(json!(self.config).to_string().len())?;
        self.refuse_too_much()
    }

    fn name_other_flags(&mut self, instruction: &Instruction) {
        let line = instruction.line;
        for (name, _) in &instruction.flags {
            match (instruction.keyword, name.as_str()) {
                (Keyword::Healthcheck, _) | (Keyword::Run, "mount") => {}
                (Keyword::Copy | Keyword::Add, "from" | "chown" | "chmod" | "link") => {}
                (_, "parents" | "exclude") => {
                    let fix = "give each path a `copy` step, or use .dockerignore";
                    self.draft.warn(format!("line {line}: --{name}"), fix);
                }
                (_, "checksum") => {
                    self.draft.not_carried(format!("line {line}: --checksum, since the lock holds the file's hash"));
                }
                _ => self.draft.not_carried(format!("line {line}: --{name:.40}, for which a step has no key")),
            }
        }
    }

    fn carry(&mut self, instruction: &Instruction, around: &BuildArgs) -> Result<()> {
        let (line, text) = (instruction.line, instruction.text.as_str());
        if !matches!(instruction.keyword, Keyword::Run | Keyword::Onbuild) {
            self.warn_of_lost_conda(text, line);
        }
        match instruction.keyword {
            Keyword::From => unreachable!("it starts the next stage"),
            Keyword::Run => self.run(instruction, around)?,
            Keyword::Copy | Keyword::Add => self.copy(instruction, around)?,
            Keyword::Arg => {
                for word in self.words(instruction)? {
                    let (name, default) = word.split_once('=').map_or((&*word, None), |it| (it.0, Some(it.1)));
                    let value = around.given.get(name).map(String::as_str).or(default);
                    if let Some(value) = value.or(around.globals.get(name).map(String::as_str)) {
                        self.assign(Keyword::Arg, name, value, line, around)?;
                    }
                }
            }
            Keyword::Env => self
                .pairs(instruction)?
                .iter()
                .try_for_each(|(name, value)| self.assign(Keyword::Env, name, value, line, around))?,
            Keyword::Label => {
                self.pairs(instruction)?.into_iter().for_each(|(name, value)| self.label(name, value, line))
            }
            Keyword::Maintainer => self.label("maintainer".into(), text.into(), line),
            Keyword::Workdir => self.workdir = self.path(&self.expand(text, line)?),
            Keyword::User => {
                let is_root = pattern!(r"^(root|0)(:(root|0))?$");
                self.user = account(self.expand(text, line)?, line)?.filter(|user| !is_root.is_in(user));
            }
            Keyword::Shell => {
                let wrong = || mistake(line, "SHELL takes a list in JSON", r#"write it as in `SHELL ["bash", "-c"]`"#);
                self.shell = Some(instruction.list().filter(|words| !words.is_empty()).ok_or_else(wrong)?);
            }
            Keyword::Expose => {
                let words = self.words(instruction)?.join(" ").to_lowercase();
                for port in words.split_whitespace().filter(|port| fits(&mut self.draft, "expose", json!(port), line)) {
                    let ports = self.config.entry("expose").or_insert(json!([]));
                    ports.as_array_mut().expect("set as a list").push(port.into());
                }
            }
            Keyword::Cmd => {
                self.has_own_cmd = true;
                self.config.insert("cmd".into(), self.command(text));
            }
            Keyword::Entrypoint => {
                // Docker drops a base's CMD with its ENTRYPOINT.
                if !self.has_own_cmd {
                    self.config.remove("cmd");
                }
                self.config.insert("entrypoint".into(), self.command(text));
            }
            Keyword::Healthcheck => match first_word(text) {
                (word, command) if word.eq_ignore_ascii_case("cmd") => {
                    let mut check = json!({"run": self.command(command)});
                    for (name, value) in &instruction.flags {
                        let mut timed = check.clone();
                        timed[name] = seconds(value).map_or(json!(value), Value::from);
                        if fits(&mut self.draft, "healthcheck", timed.clone(), line) {
                            check = timed;
                        }
                    }
                    self.config.insert("healthcheck".into(), check);
                }
                _ => drop(self.config.remove("healthcheck")),
            },
            Keyword::Onbuild => self.triggers.push(instruction.trigger()?),
            Keyword::Stopsignal | Keyword::Volume => {
                self.draft.not_carried(format!("line {line}: {}, for which a recipe has no key", instruction.keyword));
            }
        }
        Ok(())
    }

    /// `A=1 B=2`, or the older `A 1`. Every value is read before any is set.
    fn pairs(&self, instruction: &Instruction) -> Result<Vec<(String, String)>> {
        let (line, (first, rest)) = (instruction.line, first_word(&instruction.text));
        if !split(&instruction.text, self.escape).first().is_some_and(|word| word.contains('=')) && !rest.is_empty() {
            return Ok(vec![(self.expand(first, line)?, self.expand(rest, line)?)]);
        }
        let pair = |word: String| match word.split_once('=') {
            Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
            _ => Err(mistake(line, "a word is not NAME=VALUE", "put a value that has spaces in quotes")),
        };
        self.words(instruction)?.into_iter().map(pair).collect()
    }

    fn assign(&mut self, keyword: Keyword, name: &str, value: &str, line: usize, around: &BuildArgs) -> Result<()> {
        if !pattern!(r"\A[A-Za-z_]\w*\z").is_in(name) {
            self.draft.not_carried(format!("line {line}: a variable whose name is not letters, digits and `_`"));
        } else if name == "DEBIAN_FRONTEND" {
            self.draft
                .not_carried(format!("line {line}: DEBIAN_FRONTEND, since it is set wherever apt runs in a build"));
        } else if self.hide(keyword, name, value, around.passwords.contains(name), line) {
            return Ok(());
        } else if keyword == Keyword::Arg {
            Rc::make_mut(&mut self.args).insert(name.into(), value.into());
        } else if let Some(value) = faults::of_variable(name, value, line, &mut self.draft) {
            Rc::make_mut(&mut self.env).insert(name.into(), value);
        } else {
            Rc::make_mut(&mut self.env).remove(name);
        }
        refuse_too_many(self.args.iter().chain(self.env.iter()), line)
    }

    fn label(&mut self, name: String, value: String, line: usize) {
        let value = value.replace(OWN_PATH, "$PATH");
        if fits(&mut self.draft, "labels", json!({&name: value}), line) {
            self.config.entry("labels").or_insert(json!({}))[name] = value.into();
        }
    }

    /// Variables can repeat a long text, so this is asked before the recipe is written.
    pub fn refuse_too_much(&self) -> Result<()> {
        const EACH: usize = 256;
        let steps = self.steps.iter().map(|step| EACH + step.bytes());
        let notes = self.draft.notes.iter().map(|note| EACH + note.message.len());
        super::refuse_too_long(steps.chain(notes).sum::<usize>() + self.workdir.len())
    }

    /// A shell's line becomes the list that Docker makes of it.
    fn command(&self, text: &str) -> Value {
        let shell = || self.shell.clone().unwrap_or(vec!["/bin/sh".into(), "-c".into()]);
        let mut words: Vec<String> =
            serde_json::from_str(text).unwrap_or_else(|_| [shell(), vec![text.into()]].concat());
        // The distro's own would not see the packages.
        for word in words.iter_mut().filter(|_| self.packages.wants_python && !self.past.has_own_python) {
            if let Some(rest) = pattern!(r"(?s)\A/usr/(?:local/)?bin/(python[\d.]*(?: .*)?)\z").value(word) {
                *word = format!("{VENV}/bin/{rest}");
            }
        }
        words.into()
    }
}

pub fn expanded(word: &str, variables: &Variables, escape: char, line: usize) -> Result<String> {
    expand(word, variables, Reader::Docker(escape)).map_err(|why| mistake(line, why, "correct that line"))
}

pub fn refuse_too_many<'a>(variables: impl Iterator<Item = (&'a String, &'a String)>, line: usize) -> Result<()> {
    let (count, bytes) = variables.fold((0, 0), |(count, bytes), it| (count + 1, bytes + it.0.len() + it.1.len()));
    match () {
        _ if bytes > MAX_VARIABLE_BYTES => {
            Err(mistake(line, "the variables together are longer than 32 KiB", "shorten them"))
        }
        _ if count > MAX_VARIABLES => {
            Err(mistake(line, format!("import reads at most {MAX_VARIABLES} variables"), "remove some"))
        }
        _ => Ok(()),
    }
}

/// Docker takes an empty one for root.
pub fn account(text: String, line: usize) -> Result<Option<String>> {
    match text.parse::<Account>() {
        _ if text.is_empty() => Ok(None),
        Ok(_) => Ok(Some(text)),
        Err(_) => {
            Err(mistake(line, "this names no user", format!("{}; --build-arg gives an ARG a value", Account::FIX)))
        }
    }
}

/// Whether `image` takes it. If not, a note says so.
fn fits(draft: &mut Draft, key: &str, value: Value, line: usize) -> bool {
    let fits = takes("image", &json!({key: value}));
    if !fits {
        draft.not_carried(format!("line {line}: a value that `image.{key}` does not take"));
    }
    fits
}

/// Of a duration such as `1m30s`.
fn seconds(duration: &str) -> Option<i64> {
    duration.parse::<jiff::SignedDuration>().ok().map(|it| it.as_secs())
}

/// `path` as seen from the absolute `folder`. As in Docker, `..` stops at the root.
pub fn joined(folder: &str, path: &str) -> String {
    let mut parts = Vec::new();
    for part in (if path.starts_with('/') { "" } else { folder }).split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}

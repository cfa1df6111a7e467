//! `RUN`: its apt and pip commands become keys, what only served those is dropped, and the rest stays a step.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::json;

use super::conda::runs_conda;
use super::mounts::Secret;
use super::parse::{Instruction, split};
use super::python::VENV;
use super::shell::{self, Command, line_of};
use super::stage::{Stage, joined};
use super::steps::Step;
use super::words::Variables;
use super::{BuildArgs, faults};
use crate::model::{Result, credentials, pattern};

pub enum Fate {
    /// A key does it, or nothing needs it any more.
    Gone,
    /// It only prepares the shell for what follows.
    Prepares,
    /// It only cleans up after what came before.
    Tidies,
    Kept,
    Replaced(String),
}

/// What the steps so far have done, that a later command must not be lifted above.
#[derive(Clone, Default)]
pub struct Past {
    /// A Python that goes ahead of the recipe's.
    pub has_own_python: bool,
    /// A virtual environment that is no link to the recipe's, and that any later pip may mean.
    pub has_own_venv: bool,
    /// The Dockerfile counts on the conda of pytorch/pytorch, which the recipe's image does not have.
    pub lacks_conda: bool,
    /// A source of packages that the lock does not know, or a package removed.
    pub steers_apt: bool,
    /// Another index, or a package removed.
    pub steers_pip: bool,
    pub installs_with_pip: bool,
}

impl Past {
    /// `text` is a command, or a file or an image that is copied from.
    pub fn look_for_python(&mut self, text: &str) {
        let installers = pattern!(r"(?i)(mini|ana)conda\d?-|miniforge|mambaforge|micromamba|pyenv install");
        self.has_own_python |= installers.is_in(text) || (!self.lacks_conda && runs_conda(text));
    }

    fn add(&mut self, command: &str) {
        self.look_for_python(command);
        let steers_apt = pattern!(
            r"add-apt-repository|apt-add-repository|dpkg (-i|--install) \S*(repo|keyring|release)|dpkg --add-arch",
            r"sources\.list\.d|(>>|tee -a) ?/etc/apt/sources\.list|\bapt(-get)? (-\S+ )*(remove|purge) "
        );
        self.steers_apt |= steers_apt.is_in(command);
        self.steers_pip |=
            pattern!(r"\bpip[\d.]* (uninstall|config .*set .*(index-url|find-links))|pip\.conf").is_in(command);
        self.installs_with_pip |= installs_with_pip(command);
        let makes_venv =
            pattern!(r"\s-m ?(venv|virtualenv)\s|\buv venv\b", r"(^|[;&|(/]|\b(then|else|do|sudo)\s)\s*virtualenv\s");
        self.has_own_venv |= makes_venv.is_in(command);
    }
}

/// What the earlier commands of one `RUN` have done.
pub struct Chain {
    pub line: usize,
    /// `None` after a `cd` to a place that only the shell knows.
    pub folder: Option<String>,
    pub variables: Variables,
    /// Whether they have set variables, which may steer a package's build or stand for a package.
    pub sets_variables: bool,
    pub has_secrets: bool,
    pub kept: String,
}

impl Stage {
    pub fn run(&mut self, instruction: &Instruction, around: &BuildArgs) -> Result<()> {
        let secrets = self.mount(instruction, around)?;
        let (script, line) = (script(instruction), instruction.line);
        let folder = Some(self.workdir.clone());
        // A command that names a secret stays a step, like any whose words only the shell knows.
        let mut variables = self.variables();
        variables.retain(|name, _| !self.secrets.contains_key(name));
        let mut chain = Chain {
            line,
            folder,
            variables,
            sets_variables: false,
            kept: String::new(),
            has_secrets: !secrets.is_empty(),
        };
        let (mut end, mut has_lifted) = (0, false);
        for command in shell::commands(&script) {
            let fate = self.fate(&command, &mut chain, around);
            has_lifted |= matches!(fate, Fate::Gone);
            let text = match &fate {
                Fate::Gone => continue,
                Fate::Tidies if has_lifted && end == 0 => continue,
                Fate::Replaced(text) => text,
                Fate::Prepares | Fate::Tidies | Fate::Kept => command.text,
            };
            self.past.add(text);
            chain.kept += text;
            if !matches!(fate, Fate::Prepares) {
                end = chain.kept.len();
            }
            chain.kept += command.joint;
            if chain.sets_variables {
                chain.variables.clear();
            }
        }
        if end > 0 {
            self.keep(&chain.kept[..end], secrets, line);
        }
        Ok(())
    }

    fn keep(&mut self, script: &str, secrets: Vec<Secret>, line: usize) {
        faults::of_script(script, line, &mut self.draft);
        self.warn_of_lost_conda(script, line);
        let (mut script, mut setting) = (script.to_owned(), self.setting(script));
        // The image has none of apt's lists.
        let first = pattern!(r"\bapt(?:-get)? (?:[^\s;&]+ )*?(update|install|build-dep|remove|purge)\b").value(&script);
        if first.is_some_and(|verb| verb != "update") {
            script = format!("{}apt-get update && {script}", if setting.user.is_some() { "sudo " } else { "" });
        }
        if !self.past.has_own_python
            && (installs_with_pip(&script) || pattern!(r"\bpip[\d.]* |setup\.py").is_in(&script))
        {
            self.packages.wants_python = true;
            // The distro's pip brings these, and a new environment does not.
            if pattern!(r"setup\.py|--no-build-isolation").is_in(&script) {
                ["setuptools", "wheel"].into_iter().for_each(|name| self.packages.require(json!(name)));
            }
            // Both would install beside /opt/venv.
            static ELSEWHERE: LazyLock<Regex> = LazyLock::new(|| {
                Regex::new(r"(pip[0-9.]* (?:un)?install[^;&|\n]*?) --(?:user|system)( |$)").expect("a literal pattern")
            });
            script = ELSEWHERE.replace_all(&script, "$1$2").into_owned();
            let has_its_own = script.contains("uv sync") && self.venvs.is_empty();
            if let Some(user) = setting.user.take_if(|_| installs_with_pip(&script) && !has_its_own) {
                self.draft.guessed(format!("line {line} runs as root, not as {user}, since it installs into {VENV}"));
            }
        }
        if pattern!(r"\b(pip[\d.]*|conda|mamba) install\b.*[ '\x22]((py)?torch|tensorflow|jax)\b").is_in(&script) {
            self.draft.guessed(format!("line {line} stays a step, so `check` does not judge the framework in it"));
        } else if installs_packages(&script) {
            self.draft.guessed(format!("line {line} stays a step, so its packages are not locked or checked"));
        }
        let joint = if script.contains('\n') { "\n" } else { " && " };
        let script = Vec::from_iter(secrets.iter().filter_map(|it| it.placing.clone()).chain([script])).join(joint);
        let secrets = secrets.into_iter().map(|secret| secret.name).collect();
        self.steps.push(Step::Run { script, shell: self.shell.clone(), setting, secrets });
    }

    fn fate(&mut self, command: &Command, chain: &mut Chain, around: &BuildArgs) -> Fate {
        let text = command.text.trim_start_matches("sudo ");
        if let Some(kind) = credentials::in_text(text) {
            self.warn_of_credential("a command", kind, chain.line);
            return Fate::Gone;
        }
        if command.is_simple || !text.contains([';', '&', '\n']) {
            let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
            if let Some(what) = housekeeping(&text, self.past.has_own_python) {
                self.draft.not_carried(format!("line {}: {what}", chain.line));
                return Fate::Gone;
            }
            // An earlier step may have left files in /tmp.
            if empties_a_cache(&text) && (self.steps.is_empty() || !text.contains("/tmp/")) {
                return Fate::Tidies;
            }
        }
        let Some(words) = command.words(&chain.variables) else {
            chain.folder.take_if(|_| pattern!(r"\b(cd|pushd)\b").is_in(text));
            chain.sets_variables |= pattern!(r"^(export |source |\. |\w+=)").is_in(text);
            return Fate::Kept;
        };
        let is_inert =
            |word: &String| word == "sudo" || pattern!(r"\A(DEBIAN_FRONTEND|TZ|PIP_NO_CACHE_DIR)=").is_in(word);
        let start = words.iter().take_while(|word| is_inert(word) || pattern!(r"\A\w+=").is_in(word)).count();
        let own = Vec::from_iter(words[..start].iter().filter(|word| !is_inert(word)).cloned());
        let Some((program, mut rest)) = words[start..].split_first() else {
            chain.sets_variables |= !own.is_empty();
            return if own.is_empty() { Fate::Prepares } else { Fate::Kept };
        };
        let mut program = program.rsplit('/').next().unwrap_or(program);
        let python = pattern!(r"\Apython(3\.\d+|3|)\z").value(program);
        if let [flag, module, after @ ..] = rest
            && ((python.is_some() && flag == "-m") || (program == "uv" && flag == "pip"))
        {
            (program, rest) = if program == "uv" { ("pip", &rest[1..]) } else { (module.as_str(), after) };
        }
        let (verb, has_own_python) = (rest.first().map_or("", String::as_str), self.past.has_own_python);
        let has_one_venv = !has_own_python && !self.past.has_own_venv && self.venvs.len() <= 1;
        match program {
            _ if verb == "install" && pattern!(r"\Apip[\d.]*\z").is_in(program) && !has_own_python => {
                let fate = self.pip(&rest[1..], &own, chain, around);
                if pattern!(r"\s[\w.-]+>=").is_in(text) && matches!(fate, Fate::Gone) {
                    let line = chain.line;
                    self.draft.guessed(format!("line {line}: `>=` is a version, though a shell takes it for `>`"));
                }
                fate
            }
            _ if !own.is_empty() => Fate::Kept,
            "apt" | "apt-get" => self.apt(rest, chain),
            "cd" | "pushd" | "popd" => {
                let is_plain = !verb.is_empty() && !verb.starts_with(['~', '-']);
                chain.folder = chain.folder.take().filter(|_| is_plain).map(|folder| joined(&folder, verb));
                Fate::Prepares
            }
            "set" => Fate::Prepares,
            "export" if rest.iter().all(is_inert) => Fate::Prepares,
            "." | "source" if verb.ends_with("bin/activate") && has_one_venv => Fate::Gone,
            "export" | "." | "source" => {
                chain.sets_variables = true;
                Fate::Kept
            }
            _ if has_own_python => Fate::Kept,
            "venv" | "virtualenv" => self.venv(rest, python, chain),
            "uv" if verb == "venv" => self.venv(&rest[1..], None, chain),
            "uv" if pattern!(r"\Apython install 3\.\d\d?(\.\d\d?)?\z").is_in(&rest.join(" ")) => {
                self.packages.python = rest.last().cloned();
                Fate::Gone
            }
            "uv" if verb == "sync" => self.sync(&rest[1..], chain, around),
            "conda" | "mamba" if self.past.lacks_conda => self.conda(rest, chain),
            "rm" if self.past.lacks_conda => self.remove(rest, chain),
            _ => Fate::Kept,
        }
    }
}

fn installs_with_pip(script: &str) -> bool {
    pattern!(r"\bpip[\d.]* (-\S+ )*(un)?install|\buv (sync|add|pip sync)|\bpip-sync|setup\.py (install|develop)|\bpoetry install")
        .is_in(script)
}

/// Whether a script takes packages from an index. Installing a folder without its dependencies takes none.
pub fn installs_packages(script: &str) -> bool {
    let mut installs = pattern!(r"\bpip[\d.]* (?:-\S+ )*install ([^;&|\n]*)").values(script);
    let others = pattern!(
        r"\b(conda|(micro)?mamba) +(install|create|update|env +(create|update))\b",
        r"\b(uv (sync|add|pip sync)|pip-sync|(poetry|pdm|pixi|pipenv) (install|sync|add))\b"
    );
    others.is_in(script) || installs.any(|words| !pattern!(r"\A--no-deps (-e )?\.\z").is_in(words))
}

fn empties_a_cache(command: &str) -> bool {
    let empties = pattern!(
        r"\Arm (-\w+ )+((/var/lib/apt/lists|/var/cache/|(/var)?/tmp/\*|(~|/root)/\.cache)\S* ?)+\z",
        r"\Afind /var/(cache|lib/apt).* -delete\z",
        r"\A(python3? -m )?(pip3?|uv) cache (purge|clean|prune)\z"
    );
    empties.is_in(command)
}

/// What a command does and why the recipe has no need of it, if cudabox does the same itself.
fn housekeeping(command: &str, has_own_python: bool) -> Option<&'static str> {
    let repository = pattern!(
        r"\Arm (-\w+ )*(/etc/apt/sources\.list\.d/(cuda|nvidia-ml)\S* ?)+\z",
        r"\A(apt-key|wget|curl|dpkg|rm) .*(3bf863cc|7fa2af80|cuda-keyring)"
    );
    let mirror = pattern!(r"\Ased -i.*(archive|security)\\?\.ubuntu\\?\.com.* /etc/apt/sources\.list\S*\z");
    let python = pattern!(
        r"\Aadd-apt-repository .*ppa:deadsnakes",
        r"\A(wget|curl|rm|python[\d.]*) .*get-pip\.py",
        r"\A(ln|update-alternatives) .*/(python|pip)[\d.]*( \d+| (python|pip)[\d.]*)?\z",
        r"\Aupdate-alternatives --(set|config) python"
    );
    if repository.is_in(command) {
        Some("setting up NVIDIA's repository, since cudabox does that")
    } else if mirror.is_in(command) {
        Some("the change of Ubuntu's mirror, since that is a setting of the machine that builds")
    } else if pattern!(r"\Aapt-mark (un)?hold ").is_in(command) {
        Some("apt-mark, since the lock holds each version")
    } else if python.is_in(command) && !has_own_python && !command.contains("conda") {
        Some("installing or linking Python and pip, since /opt/venv/bin has both and is on PATH")
    } else {
        None
    }
}

/// As a shell would be given it.
fn script(instruction: &Instruction) -> String {
    match (instruction.list(), &instruction.heredocs[..]) {
        (Some(words), _) => line_of(&words),
        (_, [only]) if instruction.text.starts_with("<<") && !instruction.text.contains(' ') => {
            match only.body.starts_with("#!") {
                true => format!(
                    "script=$(mktemp)\ncat > \"$script\" <<'{0}'\n{1}{0}\nchmod +x \"$script\"\n\"$script\"\nrm \"$script\"",
                    only.name, only.body
                ),
                false => only.body.clone(),
            }
        }
        // Without the indentation of its lines, where it is certain which blanks are in quotes.
        (_, [])
            if instruction.is_continued && !pattern!(r#"[^\x00-\x7f]|\$'|"[^"]*(\$\(|`)"#).is_in(&instruction.text) =>
        {
            split(&instruction.text, '\\').join(" ")
        }
        (_, heredocs) => {
            heredocs.iter().fold(instruction.text.clone(), |text, it| format!("{text}\n{}{}", it.body, it.name))
        }
    }
}

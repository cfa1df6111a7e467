//! The commands of a `RUN` that install Python's packages, or make a place for them.

use pep508_rs::Requirement;
use serde_json::{Map, Value, json};

use super::BuildArgs;
use super::packages::{project_of, takes};
use super::run::{Chain, Fate};
use super::shell::quoted;
use super::stage::{Stage, joined};
use super::steps::{Origin, Step};
use crate::files;
use crate::model::pattern;
use crate::model::upstream::TORCH_INDEX;
use crate::recipe::{IndexLine, role_beside_torch};

pub const VENV: &str = "/opt/venv";

/// One `pip install`.
#[derive(Default)]
struct PipInstall<'a> {
    requirements: Vec<&'a str>,
    files: Vec<&'a str>,
    variant: Option<&'a str>,
    /// Whether the index of `variant` stands in the place of the default one.
    replaces_index: bool,
    lacks_isolation: bool,
    /// Whether it may replace what is installed.
    replaces: bool,
}

impl<'a> PipInstall<'a> {
    /// From what follows `pip install`. `None` if a recipe's `pip` cannot say the same.
    fn of(words: &'a [String]) -> Option<Self> {
        let replacing = pattern!(r"^-[qv]*[UI][UIqv]*$|^--(upgrade|ignore-installed|force-reinstall)$");
        let harmless = pattern!(
            r"^-[qv]+$|^--(quiet|verbose|user|system|no-cache(-dir)?|break-system-packages|prefer-binary)$",
            r"^--((no-)?compile|disable-pip-version-check|no-warn-script-location|no-input)$"
        );
        let tuning = pattern!(r"^--((default-)?timeout|retries|root-user-action|progress-bar|index-strategy)$");
        let known_index = pattern!(
            r"\Ahttps://download\.pytorch\.org/whl/(?:(cu\d{3})/?)?(?:torch_stable\.html)?\z",
            r"\Ahttps://pypi\.org/simple/?\z"
        );
        let (mut install, mut words) = (Self::default(), words.iter().map(String::as_str));
        while let Some(word) = words.next() {
            let (flag, joined) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
            let mut value = || joined.or_else(|| words.next());
            match flag {
                "-r" | "--requirement" => install.files.push(value()?),
                "-i" | "-f" | "--index-url" | "--extra-index-url" | "--find-links" => {
                    let variant = known_index.groups(value()?).next()?.first().copied();
                    install.replaces_index |= variant.is_some() && ["-i", "--index-url"].contains(&flag);
                    install.variant = variant.or(install.variant);
                }
                "--no-build-isolation" => install.lacks_isolation = true,
                _ if tuning.is_in(flag) => drop(value()),
                _ if replacing.is_in(word) => install.replaces = true,
                _ if harmless.is_in(word) => {}
                // A file, or where the output goes.
                _ if word.contains("://") && !word.starts_with('-') => install.requirements.push(word),
                _ if pattern!(r"\.(whl|zip|tar\.gz|tgz)$|^\d?>|^-").is_in(word) => return None,
                "pip" if joined.is_none() => {}
                _ => install.requirements.push(word),
            }
        }
        install.replaces |=
            !install.files.is_empty() || install.requirements.iter().any(|it| it.contains(['=', '<', '>', ':']));
        Some(install)
    }
}

impl Stage {
    /// `own` is the variables that stand before the command.
    pub fn pip(&mut self, words: &[String], own: &[String], chain: &Chain, around: &BuildArgs) -> Fate {
        let Some(install) = PipInstall::of(words) else { return Fate::Kept };
        if install.requirements.is_empty() && install.files.is_empty() {
            self.packages.wants_python = true;
            return Fate::Gone;
        }
        // Keys take effect before every step, and from the default index.
        let mut variables = chain.variables.keys().chain(self.secrets.keys());
        let names_an_index = variables.any(|name| pattern!(r"^(PIP|UV)_.*(INDEX(_URL)?|LINKS)$").is_in(name));
        let is_out_of_order = self.past.steers_pip || (self.past.installs_with_pip && install.replaces);
        if names_an_index || is_out_of_order || self.past.has_own_venv || chain.sets_variables || chain.has_secrets {
            return Fate::Kept;
        }
        let Some(items) = self.items(&install, own, chain, around) else { return Fate::Kept };
        let backend = self.env.get("UV_TORCH_BACKEND").filter(|it| pattern!(r"\Acu\d{3}\z").is_in(it));
        let variant = install.variant.map(String::from).or(backend.cloned());
        if install.variant.is_some() || install.requirements.iter().any(|it| pattern!(r"^torch[=<>~]").is_in(it)) {
            self.packages.variant = variant.clone();
        }
        if let Some(item) = items.iter().find(|item| item.is_object()) {
            self.draft.guessed(format!("line {}: {} is compiled from its source", chain.line, project_of(item)));
        }
        let index = IndexLine { variant: variant.as_deref(), is_extra: !install.replaces_index };
        for item in items {
            let item = with_torchs_index(item, &index);
            let name = project_of(&item);
            let earlier = self.packages.requirement(&name).filter(|it| **it != item && **it != name).cloned();
            let asked = item.to_string();
            let is_new_wish = item != name || install.replaces;
            self.packages.require(item);
            if let (Some(earlier), Some(kept), true) = (earlier, self.packages.requirement(&name), is_new_wish) {
                let line = chain.line;
                self.draft
                    .guessed(format!("line {line}: the recipe has {kept} in place of {earlier} and then {asked}"));
            }
        }
        Fate::Gone
    }

    fn items(&self, install: &PipInstall, own: &[String], chain: &Chain, around: &BuildArgs) -> Option<Vec<Value>> {
        // A package that is compiled without these comes out different, often without CUDA.
        let steers =
            pattern!(r"^(CMAKE_ARGS|FORCE_C\w+|(DS_BUILD|HOROVOD|MMCV_WITH|FLASH_ATTENTION|NVTE|SKBUILD|APEX)_\w+)$");
        let tunes = pattern!(r"^(MAX_JOBS|NVCC_THREADS|\w*FLAGS)$");
        let env = chain.variables.iter().filter(|(name, _)| steers.is_in(name) || tunes.is_in(name));
        let env = env.map(|(name, value)| (name.as_str(), value.as_str()));
        let env = env.chain(own.iter().filter_map(|word| word.split_once('=')));
        let env = Map::from_iter(env.map(|(name, value)| (name.into(), value.replace('$', "$$").into())));
        let is_for_a_build =
            |word: &String| word.split('=').next().is_some_and(|it| steers.is_in(it) || tunes.is_in(it));
        let has_keys = install.lacks_isolation || !own.is_empty() || env.keys().any(|name| steers.is_in(name));
        let mut items = match install.requirements[..] {
            _ if !has_keys => Vec::from_iter(install.requirements.iter().map(|it| json!(it))),
            // Keys make it compile, so the command itself must show that it does.
            [name] if install.files.is_empty() && (install.lacks_isolation || own.iter().any(is_for_a_build)) => {
                let mut item = Map::from_iter([("name".into(), name.into())]);
                item.extend(install.lacks_isolation.then(|| ("build-isolation".into(), false.into())));
                item.extend((!env.is_empty()).then(|| ("env".into(), env.into())));
                vec![item.into()]
            }
            _ => return None,
        };
        if !takes("pip", &json!(items)) {
            return None;
        }
        for file in &install.files {
            let source = self.source_of(file, chain, around)?;
            let item = format!("-r {source}");
            items.push(around.takes("pip", &json!([item])).then_some(item)?.into());
            // The file's lines can have no `index` key, so the command's option goes with them.
            let text = files::read_source(&around.folder.join(source), 1 << 20).ok()?.text.to_lowercase();
            if let Some(variant) = install.variant.filter(|_| pattern!(r"xformers|\+cu\d{3}").is_in(&text)) {
                let option = if install.replaces_index { "--index-url" } else { "--extra-index-url" };
                items.push(format!("{option} {TORCH_INDEX}/{variant}").into());
            }
        }
        Some(items)
    }

    /// What follows `uv sync`. The project's dependencies become a key, and the project itself a step.
    pub fn sync(&mut self, words: &[String], chain: &Chain, around: &BuildArgs) -> Fate {
        let harmless = pattern!(
            r"\A(-[qv]+|--(frozen|locked|no-dev|no-cache|no-progress|compile-bytecode|inexact|active|link-mode=\w+))\z"
        );
        let (mut extras, mut options, mut words) = (Vec::new(), Some("--no-deps -e"), words.iter().map(String::as_str));
        while let Some(word) = words.next() {
            match word {
                "--extra" => extras.extend(words.next()),
                "--no-install-project" | "--no-install-workspace" => options = None,
                "--no-editable" => options = options.and(Some("--no-deps")),
                _ if word.starts_with("--extra=") => extras.push(&word["--extra=".len()..]),
                _ if harmless.is_in(word) => {}
                _ => return Fate::Kept,
            }
        }
        let Some(file) = self.source_of("pyproject.toml", chain, around) else { return Fate::Kept };
        let mut project = json!({"project": file.rsplit_once('/').map_or(".", |(folder, _)| folder)});
        if !extras.is_empty() {
            project["extras"] = json!(extras);
        }
        let mut trial = project.clone();
        self.packages.python.iter().for_each(|version| trial["version"] = json!(version));
        let is_second = self.packages.project.as_ref().is_some_and(|known| known["project"] != project["project"]);
        let is_elsewhere = is_second || self.past.has_own_venv;
        if is_elsewhere || chain.sets_variables || chain.has_secrets || !around.takes("python", &trial) {
            return Fate::Kept;
        }
        self.packages.project = Some(project);
        let place = self.env.get("UV_PROJECT_ENVIRONMENT").map_or(".venv", String::as_str).to_owned();
        let mut commands = Vec::new();
        if self.venvs.is_empty()
            && !place.starts_with("/usr")
            && let Fate::Replaced(link) = self.venv(&[place], None, chain)
        {
            commands.push(link);
        }
        self.packages.wants_python = true;
        // As uv does, it leaves alone a project that is no package.
        let is_package =
            files::read_source(&around.folder.join(file), 1 << 20).is_ok_and(|it| it.text.contains("[build-system]"));
        commands.extend(options.filter(|_| is_package).map(|options| format!("pip install {options} .")));
        if commands.is_empty() { Fate::Gone } else { Fate::Replaced(commands.join(" && ")) }
    }

    /// Where a file of the image is in the recipe's folder, if it was copied from there and no step has named it since.
    fn source_of(&self, file: &str, chain: &Chain, around: &BuildArgs) -> Option<String> {
        let inside = joined(chain.folder.as_ref()?, file);
        let name = inside.rsplit('/').next()?;
        if self.steps.iter().filter_map(Step::script).chain([&*chain.kept]).any(|script| script.contains(name)) {
            return None;
        }
        self.steps.iter().rev().find_map(|step| {
            let Step::Copy { path, to, from: Origin::Folder } = step else { return None };
            let source = match inside.strip_prefix(to.path.trim_end_matches('/'))? {
                "" => path.clone(),
                below if around.folder.join(path).is_dir() => joined(path, below.strip_prefix('/')?)[1..].into(),
                below => {
                    Some(path.clone()).filter(|path| joined("/", path).rsplit('/').next() == below.strip_prefix('/'))?
                }
            };
            around.folder.join(&source).is_file().then_some(source)
        })
    }

    /// A link keeps the paths of the Dockerfile's own environment working.
    pub fn venv(&mut self, words: &[String], python: Option<&str>, chain: &Chain) -> Fate {
        let (mut python, mut name, mut words) = (python, None, words.iter());
        while let Some(word) = words.next() {
            match word.as_str() {
                "--python" | "-p" => python = words.next().map(String::as_str),
                "--prompt" => drop(words.next()),
                _ if word.starts_with("--python=") => python = Some(word),
                _ if word.starts_with('-') => {}
                _ => name = Some(word.as_str()),
            }
        }
        let name = name.unwrap_or(".venv");
        let Some(folder) = chain.folder.as_ref().filter(|_| self.venvs.is_empty() && !name.starts_with('~')) else {
            return Fate::Kept;
        };
        let path = joined(folder, name);
        self.packages.wants_python = true;
        let version = python.and_then(|python| pattern!(r"(3\.\d+)").value(python));
        self.packages.python = version.map(String::from).or(self.packages.python.take());
        self.venvs.push(path.clone());
        if path == VENV {
            return Fate::Gone;
        }
        self.draft
            .guessed(format!("line {}: {path} is a link to {VENV}, the image's one Python environment", chain.line));
        Fate::Replaced(link_to_venv(&path))
    }
}

/// Gives an item of `pip` the role of PyTorch's index, if it has to come from there.
fn with_torchs_index(item: Value, index: &IndexLine) -> Value {
    match item.as_str().and_then(plain_line).and_then(|requirement| role_beside_torch(&requirement, index)) {
        Some(role) => json!({"name": item, "index": role}),
        None => item,
    }
}

/// An item that `pip` has taken, unless it is an option or a URL.
fn plain_line(item: &str) -> Option<Requirement> {
    if item.starts_with('-') || item.contains("://") { None } else { item.parse().ok() }
}

pub fn link_to_venv(path: &str) -> String {
    match joined(path, "..").as_str() {
        "/" => format!("ln -s {VENV} {}", quoted(path)),
        parent => format!("mkdir -p {} && ln -s {VENV} {}", quoted(parent), quoted(path)),
    }
}

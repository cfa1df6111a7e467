//! What is left to do in order, and how a recipe's `steps` say it.

use std::collections::HashSet;
use std::path::Path;
use std::rc::Rc;

use serde_json::{Value, json};

use super::copy::is_the_systems;
use super::parse::Keyword;
use super::secrets::{SecretVariables, secret_of};
use super::shell::{line_of, quoted};
use super::stage::{OWN_PATH, Stage};
use super::words::Variables;
use crate::model::{Result, pattern};

#[derive(Clone, PartialEq)]
pub enum Step {
    Run {
        script: String,
        shell: Option<Vec<String>>,
        setting: Setting,
        secrets: Vec<String>,
    },
    /// A command of import's own, which needs no setting.
    Plain(String),
    Copy {
        path: String,
        to: Destination,
        from: Origin,
    },
    Download {
        url: String,
        to: Destination,
    },
}

#[derive(Clone, PartialEq)]
pub struct Destination {
    pub path: String,
    pub owner: Option<String>,
}

impl Destination {
    fn of(&self, mut step: Value) -> Value {
        step["to"] = self.path.as_str().into();
        self.owner.iter().for_each(|owner| step["owner"] = owner.as_str().into());
        step
    }
}

#[derive(Clone, PartialEq)]
pub enum Origin {
    Folder,
    /// By its position.
    Stage(usize),
    Image(String),
}

/// What Docker gives a `RUN`. A recipe's steps all run as root, with the image's last variables and folder.
#[derive(Clone, PartialEq)]
pub struct Setting {
    pub workdir: String,
    pub user: Option<String>,
    pub env: Rc<Variables>,
    pub args: Rc<Variables>,
    pub secrets: Rc<SecretVariables>,
}

impl Step {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Run { script, setting, .. } => script.len() + setting.workdir.len(),
            Self::Plain(command) => command.len(),
            Self::Copy { path: source, to, .. } | Self::Download { url: source, to } => source.len() + to.path.len(),
        }
    }

    pub fn script(&self) -> Option<&str> {
        if let Self::Run { script, .. } = self { Some(script) } else { None }
    }
}

pub struct Writer<'a> {
    stages: &'a [Stage],
    /// The Dockerfile's text.
    pub whole: &'a str,
    named: HashSet<&'a str>,
    /// Each step may repeat every variable, so a short Dockerfile can make a huge recipe.
    bytes: usize,
}

impl<'a> Writer<'a> {
    pub fn new(stages: &'a [Stage], whole: &'a str) -> Self {
        Self { stages, whole, named: variables_in(whole), bytes: 0 }
    }

    /// `inherited` is the variables that the stage gets from the image.
    pub fn steps(&mut self, stage: &Stage, inherited: &Variables) -> Result<Vec<Value>> {
        let mut last = inherited.clone();
        last.extend(Variables::clone(&stage.env));
        let (mut made, mut steps) = (vec!["/", &stage.workdir], Vec::new());
        let mut unnamed = Vec::from_iter(Path::new(&stage.workdir).ancestors().filter_map(Path::to_str));
        unnamed.retain(|folder| !is_the_systems(folder));
        let named_by_steps = stage.steps.iter().filter_map(Step::script).flat_map(variables_in).collect();
        for step in &stage.steps {
            let step = match step {
                Step::Plain(command) => json!({"run": command}),
                Step::Download { url, to } => to.of(json!({"download": url})),
                Step::Copy { path, to, from } => to.of(match from {
                    Origin::Folder => json!({"copy": path}),
                    Origin::Stage(at) => json!({"copy": path, "from": self.stages[*at].name}),
                    Origin::Image(image) => json!({"copy": path, "from": image}),
                }),
                Step::Run { script, shell, setting, secrets } => {
                    let mut commands = variables(script, setting, &last, &self.named);
                    let mut secrets = secrets.clone();
                    for variable in self.secrets_read(script, setting, &named_by_steps) {
                        let Some(id) = secret_of(variable) else { continue };
                        commands.push(format!("export {variable}=\"$(cat /run/secrets/{id})\""));
                        if !secrets.contains(&id.to_string()) {
                            secrets.push(id.to_string());
                        }
                    }
                    let folder = quoted(&setting.workdir);
                    if !made.contains(&setting.workdir.as_str()) {
                        made.push(&setting.workdir);
                        commands.push(match setting.user.as_deref().and_then(|user| user.split(':').next()) {
                            Some(user) => format!("{{ [ -d {folder} ] || install -d -o {} {folder}; }}", quoted(user)),
                            None => format!("mkdir -p {folder}"),
                        });
                    }
                    commands.extend((setting.workdir != stage.workdir).then(|| format!("cd {folder}")));
                    commands.extend(making_room(script, setting, &stage.workdir, &mut unnamed));
                    commands.push(wrapped(script, shell.as_deref(), setting.user.as_deref()));
                    let mut step = json!({"run": commands.join(if script.contains('\n') { "\n" } else { " && " })});
                    if !secrets.is_empty() {
                        step["secrets"] = json!(secrets);
                    }
                    step
                }
            };
            self.bytes += step.to_string().len();
            super::refuse_too_long(self.bytes)?;
            steps.push(step);
        }
        Ok(steps)
    }

    /// A secret goes to the steps that name it. One that no step names is there for a program to read, unless it is an
    /// `ARG` from which another variable is made.
    fn secrets_read<'s>(&self, script: &str, setting: &'s Setting, named_by_steps: &HashSet<&str>) -> Vec<&'s str> {
        let own = variables_in(script);
        let is_read = |name: &str, keyword: Keyword| {
            let is_for_programs = keyword == Keyword::Env || !self.named.contains(name);
            own.contains(name) || (is_for_programs && !named_by_steps.contains(name))
        };
        setting
            .secrets
            .iter()
            .filter(|(name, keyword)| is_read(name, **keyword))
            .map(|(name, _)| name.as_str())
            .collect()
    }
}

/// A recipe makes its `workdir` before the first step. `unnamed` is that and the folders above it, while no step has
/// named them: the first that does may be the one that makes it, as `useradd` and `git clone` do.
fn making_room(script: &str, setting: &Setting, workdir: &str, unnamed: &mut Vec<&str>) -> Option<String> {
    unnamed.retain(|folder| !Path::new(&setting.workdir).starts_with(folder));
    let words: HashSet<_> = script.split(|c: char| c.is_whitespace() || "/'\";".contains(c)).collect();
    let is_named = |folder: &&str| folder.rsplit('/').next().is_some_and(|name| words.contains(name));
    let outermost = unnamed.iter().rposition(is_named)?;
    let folders = Vec::from_iter(unnamed[..=outermost].iter().map(|folder| quoted(folder))).join(" ");
    let is_a_home = unnamed[outermost].starts_with("/home/") || script.contains(unnamed[outermost]);
    unnamed.retain(|folder| !is_named(folder));
    let makes_a_home = is_a_home && pattern!(r"\b(useradd|adduser) ").is_in(script);
    if !makes_a_home && !pattern!(r"\b(clone |mkdir [^-]|ln -s|mv )").is_in(script) {
        return None;
    }
    let restore = quoted(&format!("mkdir -p {}", quoted(workdir)));
    Some(format!("rmdir --ignore-fail-on-non-empty {folders} && trap {restore} EXIT"))
}

pub fn variables_in(text: &str) -> HashSet<&str> {
    pattern!(r"\$\{?#?(\w+)").values(text).collect()
}

fn wrapped(script: &str, shell: Option<&[String]>, user: Option<&str>) -> String {
    let shell = shell.filter(|shell| shell != &["/bin/sh", "-c"]).map(line_of);
    let Some(user) = user else { return shell.map_or(script.into(), |shell| format!("{shell} {}", quoted(script))) };
    let become_user = match user.split_once(':').unwrap_or((user, "")) {
        // A number may belong to no account.
        (id, group) if id.bytes().all(|byte| byte.is_ascii_digit()) => {
            format!(
                "setpriv --reuid={id} --regid={} --clear-groups",
                if group.is_empty() { "0".into() } else { quoted(group) }
            )
        }
        (name, "") => format!("runuser -u {} --", quoted(name)),
        (name, group) => format!("runuser -u {} -g {} --", quoted(name), quoted(group)),
    };
    format!("{become_user} {} {}", shell.as_deref().unwrap_or("sh -c"), quoted(script))
}

/// The commands that bring the image's `last` variables back to what they were at this step.
fn variables(script: &str, setting: &Setting, last: &Variables, named: &HashSet<&str>) -> Vec<String> {
    let own = variables_in(script);
    // An ARG that the Dockerfile never names is there for a program to read, and so are the compilers' own.
    let is_read = |name: &str| {
        own.contains(name)
            || !named.contains(name)
            || pattern!(r"ARCH_LIST|ARCHITECTURES|JOBS|FLAGS|^CMAKE_").is_in(name)
    };
    let has_grown = |path: &str| last.get("PATH").is_some_and(|last| last.contains(path));
    let args = setting.args.iter().filter(|(name, _)| is_read(name) && !setting.env.contains_key(*name));
    let differing = args
        .chain(setting.env.iter())
        .filter(|(name, value)| last.get(*name) != Some(value) && !(*name == "PATH" && has_grown(value)));
    let mut set: Vec<_> =
        differing.map(|(name, value)| format!("{name}={}", quoted(value).replace(OWN_PATH, "'\"$PATH\"'"))).collect();
    if pattern!(r"\b(apt|apt-get|dpkg\S*) ").is_in(script) && !script.contains("DEBIAN_FRONTEND") {
        set.push("DEBIAN_FRONTEND=noninteractive".into());
    }
    // Set early, these would change what a step fetches, loads or compiles.
    let is_early = |name: &&String| {
        pattern!(r"(?i)OFFLINE|PROXY|INDEX|^(LD_PRELOAD|NODE_ENV|PYTHON(PATH|HOME)|FORCE_CUDA|CC|CXX)$").is_in(name)
            && !setting.env.contains_key(*name)
            && !setting.args.contains_key(*name)
    };
    let unset: Vec<_> = last.keys().filter(is_early).cloned().collect();
    let commands = [("unset", unset), ("export", set)].into_iter().filter(|(_, words)| !words.is_empty());
    commands.map(|(command, words)| format!("{command} {}", words.join(" "))).collect()
}

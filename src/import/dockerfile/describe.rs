//! The stages that an image needs, as a recipe's keys.

use serde_json::{Map, Value, json};

use super::base::{Base, Kind};
use super::conda::CONDA_HOME;
use super::packages::{project_of, takes};
use super::python::link_to_venv;
use super::run::installs_packages;
use super::stage::{OWN_PATH, Stage};
use super::steps::{Origin, Step, Writer, variables_in};
use super::words::Variables;
use crate::check::variables::CudaFolder;
use crate::import::{Aim, Draft};
use crate::model::{Error, Result, pattern};
use crate::recipe::Profile;

const ARCHS: &str = "TORCH_CUDA_ARCH_LIST";
const CUDA_VERSION: &str = "CUDA_VERSION";

/// The stage at `target` is the image. `whole` is the Dockerfile's text.
pub fn describe(stages: &[Stage], target: usize, whole: &str, aim: Aim) -> Result<Draft> {
    let last = &stages[target];
    let sources = sources(last, &stages[..target]);
    let mut writer = Writer::new(stages, whole);
    // Only the image can have a project, and its stages inherit that.
    let mut last = last.clone();
    last.packages.project = last.packages.project.or(sources.iter().find_map(|it| it.packages.project.clone()));
    let last = &last;
    let mut draft = keys(last, &base_of(last, &sources)?, &Variables::new(), &mut writer, aim)?;
    let mut variants = Map::new();
    for source in &sources {
        let base = source.base.as_ref().expect("nothing is copied from a stage on an unknown base");
        let mut own = keys(source, base, &last.env, &mut writer, aim)?;
        if !base.is_for_cuda() && base.cuda.is_none() && !source.packages.has_distros_toolkit {
            // It inherits the image's toolkit, and only its OS is its own.
            own.keys.remove("cuda");
            own.notes.clone_from(&source.draft.notes);
        }
        if base.kind == Kind::Scratch {
            own.keys.remove("os");
        }
        own.set("image", (source.workdir != last.workdir).then(|| json!({"workdir": source.workdir})));
        draft.notes.append(&mut own.notes);
        variants.insert(source.name.clone(), variant(&source.name, own.keys, &mut draft).into());
    }
    for trigger in sources.iter().chain([&last]).flat_map(|stage| &stage.triggers) {
        draft.not_carried(format!("line {}: ONBUILD, for which a recipe has no key", trigger.line));
    }
    let is_carried = |stage: &&Stage| sources.iter().chain([&last]).any(|used| used.carries.contains(&stage.line));
    for Stage { name, line, last_line, .. } in stages.iter().filter(|stage| !is_carried(stage)) {
        let lines = if line == last_line { format!("line {line}") } else { format!("line {line} to line {last_line}") };
        draft.not_carried(format!("{lines}: the stage `{name}`, since no step of the recipe copies from it"));
    }
    draft.set("stages", variants);
    draft.set("image", config(last));
    Ok(draft)
}

/// What `last` copies from, directly or not.
fn sources<'a>(last: &Stage, earlier: &'a [Stage]) -> Vec<&'a Stage> {
    let mut used: Vec<&Stage> = Vec::new();
    for (at, stage) in earlier.iter().enumerate().rev() {
        let mut steps = used.iter().flat_map(|user| &user.steps).chain(&last.steps);
        if steps.any(|step| matches!(step, Step::Copy { from: Origin::Stage(source), .. } if *source == at)) {
            used.insert(0, stage);
        }
    }
    used
}

/// A base without CUDA gets that of the stage whose programs it ships, or the one that its Python packages need.
fn base_of(last: &Stage, sources: &[&Stage]) -> Result<Base> {
    let fix = "choose another stage with --target or another base with --build-arg; or write a recipe with that `base`";
    let refusal = |why: &str| Error::input(format!("the Dockerfile is based on {:.200}, and {why}", last.image), fix);
    let Some(base) = last.base.clone().filter(|base| base.kind != Kind::Scratch) else {
        return Err(refusal("import reads those on nvidia/cuda, pytorch/pytorch, ubuntu, debian or python"));
    };
    if base.is_for_cuda() || base.cuda.is_some() {
        return Ok(base);
    }
    let cuda = sources.iter().rev().find_map(|source| source.base.as_ref()?.cuda.clone());
    let may_use_cuda = |stage: &&Stage| {
        let mut scripts = stage.steps.iter().filter_map(Step::script);
        stage.packages.may_use_cuda() || scripts.any(|script| installs_packages(script) || script.contains("cuda"))
    };
    if cuda.is_none() && !sources.iter().chain([&last]).any(may_use_cuda) {
        return Err(refusal("installs neither CUDA nor Python packages"));
    }
    Ok(base.with(cuda, Profile::Runtime))
}

fn keys(stage: &Stage, base: &Base, inherited: &Variables, writer: &mut Writer, aim: Aim) -> Result<Draft> {
    let mut draft = Draft::new(aim);
    let installs_nvcc = stage.packages.wants_nvcc || stage.packages.has_distros_toolkit;
    if installs_nvcc && !base.profile.has_nvcc() {
        base.clone().with(base.cuda.clone(), Profile::Devel).describe(&mut draft);
        draft.guessed("`profile: devel` stands in for the toolkit that the Dockerfile installs");
    } else {
        base.describe(&mut draft);
    }
    if stage.packages.has_distros_toolkit {
        draft.keys["cuda"]["from"] = "distro".into();
    }
    draft.notes.extend(stage.draft.notes.iter().cloned());
    let mut scripts = stage.steps.iter().filter_map(Step::script);
    let uses_gpg =
        scripts.any(|script| pattern!(r"\b(gpg2?|apt-key|add-apt-repository|apt-add-repository) ").is_in(script));
    let of_base: &[_] = if uses_gpg && matches!(base.kind, Kind::Nvidia { .. }) { &["gnupg"] } else { &[] };
    stage.packages.describe(installs_nvcc || base.profile.has_nvcc(), of_base, &mut draft);

    let mut env = env(stage);
    if let Some(version) =
        stage.cuda_version().filter(|_| variables_in(&json!(stage.config).to_string()).contains(CUDA_VERSION))
    {
        env.entry(CUDA_VERSION).or_insert(version.into());
    }
    let listed = env.get(ARCHS).and_then(Value::as_str).unwrap_or_default().split([';', ' ']);
    let archs = json!(Vec::from_iter(listed.filter(|arch| !arch.is_empty())));
    if archs != json!([]) && takes("archs", &archs) {
        env.remove(ARCHS);
        draft.set("archs", archs);
    }
    let compiler = ["CUDAHOSTCXX", "NVCC_CCBIN"].iter().find_map(|name| stage.env.get(*name));
    draft.set("gcc", compiler.and_then(|path| pattern!(r"\bg(?:\+\+|cc)-([1-9]\d?)\z").value(path)));
    draft.set("env", env);

    // What the base had, and the Dockerfile goes on to name.
    let mut texts = stage.steps.iter().filter_map(Step::script).chain(stage.env.values().map(String::as_str));
    if texts.any(|text| CudaFolder::Compat.is_named_in(text)) {
        draft.keys["cuda"]["compat"] = true.into();
    }
    let mut steps = writer.steps(stage, inherited)?;
    if stage.past.lacks_conda && writer.whole.contains(CONDA_HOME) {
        steps.insert(0, json!({"run": link_to_venv(CONDA_HOME)}));
    }
    draft.set("steps", steps);
    Ok(draft)
}

/// What a stage must say, since it inherits all of the image's keys but its steps.
fn variant(name: &str, own: Map<String, Value>, image: &mut Draft) -> Map<String, Value> {
    let mut keys = Map::new();
    for (key, value) in own {
        let inherited = image.keys.get(&key).cloned().unwrap_or_default();
        let is_empty = |value: &Value| [json!([]), json!({}), Value::Null].contains(value);
        if is_empty(&value) {
            // An empty list is the one way to say less.
            let is_unwanted = ["pip", "frameworks"].contains(&key.as_str()) && !is_empty(&inherited);
            keys.extend((is_unwanted && image.keys["python"]["project"].is_null()).then_some((key, value)));
            continue;
        }
        let news: Value = match value {
            _ if key == "steps" => value,
            Value::Array(mut items) => {
                let inherited = inherited.as_array().map_or(&[][..], Vec::as_slice);
                items.retain(|item| !inherited.contains(item));
                let projects = Vec::from_iter(inherited.iter().filter(|_| key == "pip").map(project_of));
                for item in items.extract_if(.., |item| projects.contains(&project_of(item))) {
                    image.guessed(format!("stage `{name}` has the image's {}, in place of {item}", project_of(&item)));
                }
                items.into()
            }
            Value::Object(mut entries) => {
                if key == "cuda" && inherited["from"].is_string() {
                    entries.entry("from").or_insert("nvidia".into());
                }
                let is_the_projects = |name: &str| key == "python" && name != "version";
                entries.retain(|name, value| inherited[name] != *value && !is_the_projects(name));
                entries.into()
            }
            _ if value == inherited => continue,
            _ => value,
        };
        keys.extend((!is_empty(&news)).then_some((key, news)));
    }
    keys
}

fn env(stage: &Stage) -> Map<String, Value> {
    let spelt = |(name, value): (&String, &String)| {
        let mut value = value.replace('$', "$$");
        if name == "PATH" {
            // The recipe has these on it already, after its Python.
            let is_there = pattern!(r"^(/usr(/local(/(cuda[\d.-]*|nvidia))?)?|/opt/venv)?/s?bin/?$");
            let mut folders: Vec<_> = value.split(':').filter(|it| !it.is_empty() && !is_there.is_in(it)).collect();
            folders.extend((!folders.contains(&OWN_PATH)).then_some(OWN_PATH));
            value = Some(folders.join(":")).filter(|path| path != OWN_PATH)?;
        }
        Some((name.clone(), value.replace(OWN_PATH, "${PATH}").into()))
    };
    stage.env.iter().filter_map(spelt).collect()
}

fn config(stage: &Stage) -> Map<String, Value> {
    let mut config = stage.config.clone();
    config.extend((stage.workdir != "/").then(|| ("workdir".into(), json!(stage.workdir))));
    config.extend(stage.user.as_ref().map(|user| ("user".into(), json!(user))));
    config
}

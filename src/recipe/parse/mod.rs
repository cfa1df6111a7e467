//! From the tree to a [`Recipe`]: the top-level keys, and those that need no knowledge of CUDA.

pub mod cuda;
pub mod keys;
pub mod python;

use std::collections::HashMap;
use std::time::Duration;

use super::env::leading_name;
use super::yaml::node::{Node, Value};
use super::{AptPackage, Base, EnvValue, ImageName, OwnCheck, Recipe, Stage, apt_source, base, image, stages, steps};
use crate::model::facts::{Arch, Distro};
use crate::model::version::PythonVersion;
use crate::model::{Error, Result, nearest};
use python::Packages;

const FORMAT: &str = "1";
/// Each variable could double the one before. By default, Linux starts no program with more than this.
const MAX_ENV_MIB: usize = 2;

pub fn recipe(tree: Node, default_name: ImageName) -> Result<Recipe> {
    if let Some(format) = tree.get("format").filter(|format| format.text().ok() != Some(FORMAT)) {
        return Err(format.error(format!("this cudabox reads recipes of format {FORMAT}"), "upgrade cudabox"));
    }
    tree.allow(&keys::TOP)?;
    // A mistake that the stages inherit is found in the first of them, at the same line.
    let stages = stages::stages(&tree, &default_name)?;
    let mut recipe = one(tree, default_name, &stages)?;
    recipe.stages = stages;
    stages::add_compiler(&mut recipe).map(|()| recipe)
}

/// A recipe without its stages, or one of them.
pub fn one(written: Node, default_name: ImageName, stages: &[Stage]) -> Result<Recipe> {
    let base = written.get("base").map_or(Ok(Base::Official), base)?;
    let tree = base::completed(&written, &base);
    for key in ["extends", "matrix"] {
        if let Some(node) = tree.get(key) {
            return Err(node.error(format!("`{key}` works only in a recipe's own file"), "write it there"));
        }
    }
    let missing = |key: &str, example: &str| {
        let mut fix = format!("add a line such as `{key}: {example}`");
        if matches!(base, Base::Image(_)) {
            fix += "; if cudabox built the base, `cudabox lock` reads it from there";
        }
        Error::input(format!("{} has no `{key}`", tree.place.source.name), fix)
    };
    let name_fix = "use letters, digits, `.`, `-`, `_` and `/`, with an optional `:tag`";
    let arch = arch(&tree)?;
    let stages: Vec<_> = stages.iter().map(|stage| stage.name.clone()).collect();
    let sources = tree.get("apt-sources").map(Node::entries).transpose()?.unwrap_or_default();
    let python = tree.get("python").map(python::version).transpose()?.flatten();
    let os = os(tree.get("os").ok_or_else(|| missing("os", "ubuntu 24.04"))?)?;
    let python_from_base = base::gives_python(&tree)?;
    let known_python = python.as_ref().or(Some(&os.python_default).filter(|_| !python_from_base));
    let overrides = each(&tree, "python.overrides", python::plain_requirement)?;
    let Packages { frameworks, pip, indexes, extensions } = python::packages(&tree, arch, known_python, &overrides)?;
    let recipe = Recipe {
        name: tree.get("name").map_or(Ok(default_name), |name| name.read(name_fix))?,
        os,
        arch,
        base: base.clone(),
        cuda: cuda::cuda(tree.get("cuda").ok_or_else(|| missing("cuda", "12.9"))?)?,
        cudnn: cuda::cudnn(&tree)?,
        nccl: cuda::switched(&tree, "nccl")?,
        tensorrt: cuda::switched(&tree, "tensorrt")?,
        gcc: tree.get("gcc").map(cuda::gcc).transpose()?.flatten(),
        python: python.or(python_from_base.then(|| PythonVersion::new(&[3]))),
        python_from_base,
        frameworks,
        pip,
        constraints: each(&tree, "python.constraints", python::plain_requirement)?,
        overrides,
        indexes,
        extensions,
        apt_sources: sources.iter().map(apt_source::apt_source).collect::<Result<_>>()?,
        targets: each(&tree, "targets", cuda::target)?,
        archs: cuda::archs(&tree)?,
        apt: each(&tree, "apt", apt)?.concat(),
        env: tree.get("env").map(env).transpose()?.unwrap_or_default(),
        steps: each(&tree, "steps", |node| steps::step(node, &tree, &stages))?,
        stages: Vec::new(),
        image: tree.get("image").map(image::image).transpose()?.unwrap_or_default(),
        checks: checks(&tree)?,
        notes: Vec::new(),
        reading: Default::default(),
        is_locked: false,
        entry: None,
        as_is: false,
        tree: written,
    };
    base::refuse_without_image(&recipe, &tree).map(|()| recipe)
}

fn each<T>(tree: &Node, key: &str, read: impl Fn(&Node) -> Result<T>) -> Result<Vec<T>> {
    tree.items_of(key).iter().map(read).collect()
}

fn os(node: &Node) -> Result<&'static Distro> {
    let text = node.text()?;
    Distro::find(text).ok_or_else(|| {
        let ids: Vec<_> = Distro::all().iter().map(Distro::id).collect();
        let error = node.unknown("OS", &ids);
        match nearest(text, Distro::all().iter().map(|distro| distro.codename.as_str())) {
            Some(codename) => node.error(error.finding.message, format!("did you mean `{codename}`?")),
            None => error,
        }
    })
}

pub fn arch(tree: &Node) -> Result<Arch> {
    Ok(tree.get("arch").map(|arch| arch.choice("architecture")).transpose()?.unwrap_or_default())
}

pub fn base(node: &Node) -> Result<Base> {
    match node.text()?.to_lowercase().as_str() {
        "official" => Ok(Base::Official),
        "bootstrap" => Ok(Base::Bootstrap),
        typed if nearest(typed, ["official", "bootstrap"]).is_some() => {
            Err(node.unknown("base", &["official", "bootstrap"]))
        }
        _ => node.read("write `official`, `bootstrap`, or an image such as `ubuntu:24.04`").map(Base::Image),
    }
}

/// An item may name several packages, as an apt command line does.
fn apt(item: &Node) -> Result<Vec<AptPackage>> {
    let words = item.script()?.split([' ', ',', '\n', '\t']).filter(|word| !word.is_empty());
    words.map(|word| Node::text_at(word, &item.place).read("write `NAME` or `NAME=VERSION`")).collect()
}

pub fn env(node: &Node) -> Result<Vec<(String, EnvValue)>> {
    let (mut variables, mut lengths, mut total) = (Vec::new(), HashMap::new(), 0);
    for entry in node.entries()? {
        if entry.key.is_empty() || leading_name(&entry.key) != entry.key {
            let message = format!("`{}` is not a variable's name", entry.key);
            return Err(entry.key_node().error(message, "use letters, digits and `_`"));
        }
        let value = match &entry.node.value {
            Value::Empty => "",
            _ if entry.node.script()?.trim_end().contains('\n') => entry.node.text()?,
            _ => entry.node.script()?.trim_end_matches('\n'),
        };
        let value = value.parse::<EnvValue>().map_err(|why| entry.node.error(why, "write `$$` for a dollar sign"))?;
        let length = value.expanded_length(&lengths);
        total += length;
        if total > MAX_ENV_MIB << 20 {
            let message = format!("with `{}`, these variables expand to more than {MAX_ENV_MIB} MiB", entry.key);
            return Err(entry.key_node().error(message, "shorten them, or copy the text into the image as a file"));
        }
        lengths.insert(entry.key.as_str(), length);
        variables.push((entry.key.clone(), value));
    }
    Ok(variables)
}

pub fn command(node: &Node) -> Result<String> {
    match node.script()?.trim() {
        "" => Err(node.error("this command is empty", "give a shell command")),
        script => Ok(script.to_owned()),
    }
}

pub fn number(node: &Node, key: &str, least: u32, unit: &str) -> Result<Option<u32>> {
    let Some(value) = node.get(key) else { return Ok(None) };
    match value.text()?.trim_end_matches('s').parse().ok().filter(|number| (least..=86_400).contains(number)) {
        None => Err(value.error(format!("`{key}` is not a whole number from {least} to 86400"), unit)),
        number => Ok(number),
    }
}

fn checks(tree: &Node) -> Result<Vec<OwnCheck>> {
    let mut checks: Vec<OwnCheck> = Vec::new();
    for node in tree.items_of("checks") {
        node.allow(&keys::CHECK)?;
        let name = node.required("name", "my-op")?;
        if name.text()?.is_empty() || checks.iter().any(|check| Some(check.name.as_str()) == name.text().ok()) {
            return Err(name.error("each check needs a name of its own", "rename this one"));
        }
        checks.push(OwnCheck {
            name: name.text()?.into(),
            run: command(node.required("run", "python -m my_op.selftest")?)?,
            gpus: number(node, "gpus", 0, "give the number of GPUs that it needs")?.unwrap_or(1) as usize,
            timeout: Duration::from_secs(number(node, "timeout", 1, "give it in seconds")?.unwrap_or(120).into()),
        });
    }
    Ok(checks)
}

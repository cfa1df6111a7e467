//! Finds the parts of a recipe that ask for packages. Every chain of dependencies starts at one.

use pep508_rs::PackageName;

use super::{Ecosystem, Lock, PackageId};
use crate::check::{self, RequestItem, Stack};
use crate::model::Span;
use crate::model::facts::Framework;
use crate::plan::layers::{self, APT_LAYER, BASE_LAYER, Component, LayerSpec, VENV_LAYER};
use crate::recipe::Recipe;

/// The part of a recipe that asks for a package.
#[derive(Clone)]
pub struct Requester {
    /// Such as `apt: git`, or the title of a layer whose packages cudabox chose.
    pub text: String,
    pub span: Option<Span>,
}

impl Requester {
    pub(super) fn of_base(recipe: &Recipe) -> Self {
        let base = recipe.base_image();
        Self {
            text: base.map_or("base: bootstrap".into(), |image| format!("base: {image}")),
            span: recipe.span_of("base").or(recipe.span_of("os")),
        }
    }

    pub(super) fn of_layer(recipe: &Recipe, spec: &LayerSpec) -> Self {
        let key = match spec.provides {
            Some(Component::Toolkit(_)) => "cuda",
            _ => &spec.name,
        };
        Self {
            text: spec.title.clone(),
            span: recipe.span_of(key),
        }
    }
}

/// Returns each package that the recipe or its base has directly, with what asks for it.
pub fn direct_requests(recipe: &Recipe, lock: &Lock, stack: &Stack) -> Vec<(PackageId, Requester)> {
    let bootstrapped = lock.debs.iter().filter(|deb| deb.layer == BASE_LAYER);
    let in_base = (lock.base_debs.keys()).chain(bootstrapped.map(|deb| &deb.name));
    let mut requests =
        Vec::from_iter(in_base.map(|name| (Ecosystem::Deb.id(name), Requester::of_base(recipe))));

    for spec in layers::layer_specs(recipe, stack) {
        let of_layer = Requester::of_layer(recipe, &spec);
        let libraries = spec.library.iter().flat_map(|library| &library.names);
        for name in spec.apt.iter().map(|it| &it.name).chain(libraries) {
            let written = (spec.name == APT_LAYER).then(|| apt_item(recipe, name));
            let requester = written.flatten().unwrap_or(of_layer.clone());
            requests.push((Ecosystem::Deb.id(name), requester));
        }
        if spec.name == VENV_LAYER {
            for line in spec.wheels.iter().flat_map(|wheels| &wheels.requirements) {
                let requester = python_item(recipe, &line.name).unwrap_or(Requester {
                    text: "cudabox, for the frameworks".into(),
                    span: recipe.span_of("frameworks"),
                });
                requests.push((lock.python_package_id(line.name.as_ref()), requester));
            }
        }
    }
    for extension in &recipe.extensions {
        let requester = Requester {
            text: format!("pip: {extension}"),
            span: Some(extension.span.clone()),
        };
        requests.push((Ecosystem::Wheel.id(&extension.name), requester));
    }

    if let Some(conda) = &recipe.conda {
        let explicit = conda.explicit.iter().map(|it| RequestItem::own(it.spec()));
        let items = explicit.chain(check::conda_request(recipe, stack).items);
        for item in items.filter(|item| !item.is_constraint) {
            let requester = Requester {
                text: match &item.origin {
                    Some(origin) => origin.replace('`', ""),
                    None => format!("conda: {}", item.spec),
                },
                span: recipe.span_of_conda_spec(&item.spec),
            };
            requests.push((Ecosystem::Conda.id(item.spec.name()), requester));
        }
    }
    requests
}

fn apt_item(recipe: &Recipe, name: &str) -> Option<Requester> {
    let package = recipe.apt.iter().find(|package| package.name == name)?;
    let mut items = (0..).map_while(|position| recipe.span_of(&format!("apt.{position}")));
    let item = items.find(|item| {
        let text = item.source.text.get(item.range.clone()).unwrap_or_default();
        (text.split([' ', ',', '=', '"', '\'', '\n'])).any(|word| word == name)
    });
    Some(Requester {
        text: format!("apt: {package}"),
        span: item.or(recipe.span_of("apt")),
    })
}

fn python_item(recipe: &Recipe, name: &PackageName) -> Option<Requester> {
    let lines = recipe.pip_lines();
    if let Some(position) = lines.iter().position(|line| is_line_for(line, name)) {
        return Some(Requester {
            text: format!("pip: {}", lines[position]),
            span: recipe.span_of(&format!("pip.{position}")),
        });
    }
    if let Some(line) = recipe.pip.iter().find(|line| line.name == *name) {
        return Some(Requester {
            text: format!("pip: {line}"),
            span: recipe.span_of("pip"),
        });
    }
    let framework = Framework::of_wheel(name.as_ref())?;
    Some(Requester {
        text: format!("frameworks: {framework}"),
        span: (recipe.span_of(&format!("frameworks.{framework}"))).or(recipe.span_of("frameworks")),
    })
}

/// Returns whether a requirement, as a person wrote it, is for the package `name`.
pub fn is_line_for(line: &str, name: &PackageName) -> bool {
    let mut words = line.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
    let first = words.find(|word| !word.is_empty());
    first.is_some_and(|word| word.parse().as_ref() == Ok(name))
}

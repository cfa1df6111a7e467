//! The keys about Python: its version, the frameworks and `pip`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use pep440_rs::VersionSpecifiers;
use pep508_rs::{MarkerTree, PackageName, Requirement, VersionOrUrl};
use regex::Regex;

use super::node::Node;
use super::{Extension, ExtensionSource, FrameworkWanted, Ident, base, extension, keys};
use crate::facts::{Arch, Framework};
use crate::report::Result;
use crate::version::{PythonVersion, Wanted};

/// Brackets nest no deeper than a line is long, and the parser of markers recurses.
const MOST_REQUIREMENT_BYTES: usize = 500;

type Frameworks = BTreeMap<Framework, FrameworkWanted>;

pub struct Packages {
    pub frameworks: Frameworks,
    pub pip: Vec<Requirement>,
    pub indexes: BTreeMap<PackageName, Ident>,
    pub extensions: Vec<Extension>,
}

pub fn version(node: &Node) -> Result<Option<PythonVersion>> {
    node.allow(&keys::PYTHON)?;
    // Loading a recipe's file puts the project's requirements in place of these two.
    if let Some(project) = node.get("project") {
        return Err(project.error("`project` works only at the top of a recipe's own file", "write it there"));
    }
    if let Some(extras) = node.get("extras") {
        return Err(extras.error("`extras` are those of a project", "add `project: .`"));
    }
    let Some(written) = node.get("version") else {
        let says_more = ["from", "constraints", "overrides"].iter().any(|key| node.get(key).is_some());
        return if says_more { Ok(None) } else { node.required("version", "3.12").map(|_| None) };
    };
    let wanted: Wanted<_> = written.read("give a version such as `3.12`")?;
    match wanted.version() {
        Some(version) if version.major() == 3 && (version.parts().len() == 1 || version.minor() >= 8) => {
            Ok(Some(version.clone()))
        }
        Some(version) => {
            Err(written.error(format!("Python {version} is too old"), "use 3.8 or later; 3.10 is written `3.10`"))
        }
        None => Ok(Some(PythonVersion::new(&[3]))),
    }
}

/// The frameworks, wherever they are named, and the other requirements.
pub fn packages(tree: &Node, arch: Arch) -> Result<Packages> {
    let mut frameworks = Frameworks::new();
    for entry in tree.get("frameworks").map(Node::entries).transpose()?.unwrap_or_default() {
        let framework = entry.key_node().choice("framework")?;
        entry.node.allow(&keys::FRAMEWORK)?;
        let mut wanted = FrameworkWanted { from_base: base::is_from_base(&entry.node)?, ..Default::default() };
        if let Some(version) = entry.node.get("version") {
            match version.as_flag() {
                Some(false) => continue,
                Some(true) => {}
                None => narrow(&mut wanted, &framework_version(version)?),
            }
        }
        if let Some(variant) = entry.node.get("variant") {
            wanted.variant = Some(variant.text()?.to_lowercase());
        }
        check_variant(framework, &wanted, entry.node.get("variant").unwrap_or(&entry.node))?;
        frameworks.insert(framework, wanted);
    }
    let (mut others, mut indexes, mut extensions) =
        (Vec::<Requirement>::new(), BTreeMap::new(), Vec::<Extension>::new());
    let image = image_marker(arch);
    for item in tree.items_of("pip") {
        let extension::Item { requirement, index, extension } = extension::item(item)?;
        indexes.extend(index.map(|role| (requirement.name.clone(), role)));
        let name = requirement.name.to_string();
        // A requirements file may give torch one line for each platform.
        let applies = !requirement.marker.is_disjoint(&image);
        if let Some(extension) = extension {
            if Framework::of_project(&name).is_some() {
                let fix = "name it under `frameworks`, with `from: base` for a build of your own";
                return Err(item.error(format!("cudabox chooses {name}'s build itself"), fix));
            }
            if applies && !requirement.marker.negate().is_disjoint(&image) {
                return Err(item.error("cudabox cannot follow this condition for an extension", "remove the `; …`"));
            }
            applies.then(|| add_extension(&mut extensions, extension));
            continue;
        }
        match Framework::of_project(&name) {
            Some(_) if !applies => {}
            Some(framework) if !requirement.marker.negate().is_disjoint(&image) => {
                let message = format!("cudabox chooses {framework}'s build itself, and cannot follow this condition");
                return Err(item.error(message, "keep the line that fits the image's Python, without its `; …`"));
            }
            Some(framework) => {
                let wanted = frameworks.entry(framework).or_default();
                absorb(wanted, &requirement);
                check_variant(framework, wanted, item)?;
            }
            None => {
                if applies && crate::facts::TORCH_FAMILY.contains(&name.as_str()) {
                    frameworks.entry(Framework::Torch).or_default();
                }
                others.push(requirement);
            }
        }
    }
    for extension in &mut extensions {
        let plain = others.iter().find(|it| it.name == extension.name && it.marker.negate().is_disjoint(&image));
        if let ExtensionSource::Index(versions) = &mut extension.source
            && let Some(VersionOrUrl::VersionSpecifier(pinned)) = plain.and_then(|it| it.version_or_url.as_ref())
            && versions.is_empty()
        {
            *versions = pinned.clone();
        }
    }
    Ok(Packages { frameworks, pip: others, indexes, extensions })
}

/// A later item says how a package is built, and leaves it a URL or a version that an earlier one gave.
fn add_extension(extensions: &mut Vec<Extension>, mut new: Extension) {
    if let Some(at) = extensions.iter().position(|old| old.name == new.name) {
        let old = extensions.remove(at);
        if let ExtensionSource::Index(versions) = &new.source
            && (versions.is_empty() || !matches!(old.source, ExtensionSource::Index(_)))
        {
            new.source = old.source;
        }
    }
    extensions.push(new);
}

/// What is true of the image whatever its Python.
pub fn image_marker(arch: Arch) -> MarkerTree {
    let marker = format!(
        "sys_platform == 'linux' and platform_system == 'Linux' and os_name == 'posix' and platform_machine == '{}' \
         and implementation_name == 'cpython' and platform_python_implementation == 'CPython' and python_version >= '3.8'",
        arch.machine()
    );
    marker.parse().expect("a literal marker")
}

fn framework_version(node: &Node) -> Result<VersionSpecifiers> {
    let text = node.text()?.to_lowercase();
    let start = text.trim_end_matches(".x");
    let specifiers = match text.as_str() {
        "latest" | "auto" => String::new(),
        _ if !text.starts_with(|c: char| c.is_ascii_digit()) => text.clone(),
        _ if start.chars().all(|c| c == '.' || c.is_ascii_digit()) => format!("=={start}.*"),
        _ => format!("=={text}"),
    };
    specifiers.parse().map_err(|_| node.error(format!("`{text}` is not a version"), "write `2.9`, `>=2.9` or `latest`"))
}

/// Adds `specifiers`, reading the `+cu126` of a version as the variant.
fn narrow(wanted: &mut FrameworkWanted, specifiers: &VersionSpecifiers) {
    let mut all: Vec<_> = wanted.version.iter().cloned().collect();
    for specifier in specifiers.iter() {
        match specifier.to_string().split_once('+') {
            Some((public, local)) => {
                wanted.variant = Some(local.to_owned());
                all.extend(public.parse().ok());
            }
            None => all.push(specifier.clone()),
        }
    }
    wanted.version = all.into_iter().collect();
}

fn absorb(wanted: &mut FrameworkWanted, requirement: &Requirement) {
    if let Some(VersionOrUrl::VersionSpecifier(specifiers)) = &requirement.version_or_url {
        narrow(wanted, specifiers);
    }
    for extra in requirement.extras.iter().map(ToString::to_string) {
        match extra.as_str() {
            local if local.ends_with("-local") => wanted.variant = Some("local".into()),
            "cuda12" | "cuda13" => wanted.variant = Some(extra),
            "cuda" | "and-cuda" => {}
            _ => wanted.extras.push(extra),
        }
    }
}

fn check_variant(framework: Framework, wanted: &FrameworkWanted, node: &Node) -> Result<()> {
    let Some(variant) = &wanted.variant else { return Ok(()) };
    let (known, fix) = match framework {
        Framework::Torch => {
            let digits = variant.strip_prefix("cu").unwrap_or_default();
            (digits.len() == 3 && digits.bytes().all(|b| b.is_ascii_digit()), "name a CUDA build such as `cu128`")
        }
        Framework::Jax => {
            (["cuda12", "cuda13", "local"].contains(&variant.as_str()), "use `cuda12`, `cuda13` or `local`")
        }
        _ => (false, "remove it: only torch and jax have variants"),
    };
    if known { Ok(()) } else { Err(node.error(format!("{framework} has no CUDA variant `{variant}`"), fix)) }
}

pub fn plain_requirement(item: &Node) -> Result<Requirement> {
    // pep508_rs panics on a name or an extra that ends with a mark.
    static ENDS_WITH_MARK: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[A-Za-z0-9._-]*[._-]([^A-Za-z0-9._-]|$)|^[^;]*\[[^;]*[._-]([^A-Za-z0-9._-]|$)")
            .expect("a literal pattern")
    });
    let text = item.text()?;
    if text.contains("://") || text.contains('@') {
        return Err(item.error("expected a name and versions here", "a URL is an item of `pip`: `NAME @ https://…`"));
    }
    if text.starts_with(['<', '>', '=', '!', '~']) {
        return Err(item.split_at_comma("numpy>=1.26,<2"));
    }
    if text.starts_with('-') {
        return Err(item.error("`pip` takes requirements and `-r FILE`, and no other option", "remove this line"));
    }
    if text.len() > MOST_REQUIREMENT_BYTES {
        return Err(item.error(format!("a requirement is at most {MOST_REQUIREMENT_BYTES} bytes long"), "shorten it"));
    }
    let wrong =
        |why: String| item.error(format!("`{text}` is not a requirement: {why}"), "write it as in `numpy>=1.26,<3`");
    if text.starts_with(['.', '/']) {
        return Err(item.error("`pip` takes names, not paths", "`copy` the project, and install it in a `run` step"));
    }
    if ENDS_WITH_MARK.is_match(text) {
        return Err(wrong("a name ends with a letter or a digit".into()));
    }
    text.parse().map_err(|error: pep508_rs::Pep508Error| wrong(error.message.to_string()))
}

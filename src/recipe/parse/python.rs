//! The keys about Python: its version, the frameworks and `pip`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use pep440_rs::{Operator, VersionSpecifier, VersionSpecifiers};
use pep508_rs::{MarkerTree, PackageName, Requirement, VersionOrUrl};
use regex::Regex;

use super::keys;
use crate::model::facts::{Arch, Framework, TORCH_FAMILY};
use crate::model::upstream::is_cuda_variant;
use crate::model::version::{PythonVersion, VersionReq};
use crate::model::{Ident, Result};
use crate::recipe::markers::Environment;
use crate::recipe::torch_index::{self, IndexLine};
use crate::recipe::yaml::node::Node;
use crate::recipe::{Extension, ExtensionSource, RequestedFramework, base, extension};

/// Brackets nest no deeper than a line is long, and the parser of markers recurses.
const MAX_REQUIREMENT_BYTES: usize = 500;

type Frameworks = BTreeMap<Framework, RequestedFramework>;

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
    let wanted: VersionReq<_> = written.read("give a version such as `3.12`")?;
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

/// The frameworks, wherever they are named, and the other requirements. `python` is the image's, if that is known.
pub fn packages(
    tree: &Node,
    arch: Arch,
    python: Option<&PythonVersion>,
    overrides: &[Requirement],
) -> Result<Packages> {
    let mut packages =
        Packages { frameworks: frameworks(tree)?, pip: Vec::new(), indexes: BTreeMap::new(), extensions: Vec::new() };
    let image = Environment::new(arch, python);
    let platform = Environment::new(arch, None).as_marker();
    let mut index_lines = Vec::new();
    for item in tree.items_of("pip") {
        match torch_index::index_line(item)? {
            Some(line) => index_lines.push((item, line)),
            None => packages.add(item, &image, &platform)?,
        }
    }
    for extension in &mut packages.extensions {
        let plain =
            packages.pip.iter().find(|it| it.name == extension.name && it.marker.negate().is_disjoint(&platform));
        if let ExtensionSource::Index(versions) = &mut extension.source
            && let Some(VersionOrUrl::VersionSpecifier(pinned)) = plain.and_then(|it| it.version_or_url.as_ref())
            && versions.is_empty()
        {
            *versions = pinned.clone();
        }
    }
    packages.override_frameworks(overrides, &image);
    packages.follow_torch_index(&index_lines)?;
    Ok(packages)
}

fn frameworks(tree: &Node) -> Result<Frameworks> {
    let mut frameworks = Frameworks::new();
    for entry in tree.get("frameworks").map(Node::entries).transpose()?.unwrap_or_default() {
        let framework = entry.key_node().choice("framework")?;
        entry.node.allow(&keys::FRAMEWORK)?;
        let mut wanted = RequestedFramework { from_base: base::is_from_base(&entry.node)?, ..Default::default() };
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
    Ok(frameworks)
}

impl Packages {
    /// `platform` is what is true of the image whatever its Python.
    fn add(&mut self, item: &Node, image: &Environment, platform: &MarkerTree) -> Result<()> {
        let extension::Item { mut requirement, index, extension } = extension::item(item)?;
        let name = requirement.name.clone();
        if let Some(role) = index {
            self.indexes.insert(name.clone(), role);
        }
        let framework = Framework::of_project(name.as_ref());
        if framework.is_none() && extension.is_none() {
            if TORCH_FAMILY.contains(&name.as_ref()) && !requirement.marker.is_disjoint(platform) {
                self.frameworks.entry(Framework::Torch).or_default();
            }
            self.pip.push(requirement);
            return Ok(());
        }
        // uv follows the conditions of other packages. These two kinds are chosen before it runs.
        let applies = image.holds(&requirement.marker, &[]).ok_or_else(|| {
            let message = format!("whether {name} is installed depends on a version of Python that is not known yet");
            item.error(message, "state it as `python.version`, with a patch number if the condition has one")
        })?;
        if !applies {
            return Ok(());
        }
        let Some(framework) = framework else {
            extension.into_iter().for_each(|extension| add_extension(&mut self.extensions, extension));
            return Ok(());
        };
        if let Some(extension) = extension {
            let published = match &extension.source {
                ExtensionSource::Url(address) => torch_index::version_of_wheel(address),
                _ => None,
            };
            let version = published.ok_or_else(|| {
                let fix = "name it under `frameworks`, with `from: base` for a build of your own";
                item.error(format!("cudabox chooses {name}'s build itself"), fix)
            })?;
            let exactly = VersionSpecifier::equals_version(version).into();
            requirement.version_or_url = Some(VersionOrUrl::VersionSpecifier(exactly));
        }
        let wanted = self.frameworks.entry(framework).or_default();
        absorb(wanted, &requirement);
        check_variant(framework, wanted, item)
    }

    /// The rules must judge the version that will be installed. A pin that the override allows is kept.
    fn override_frameworks(&mut self, overrides: &[Requirement], image: &Environment) {
        for line in overrides.iter().filter(|it| image.holds(&it.marker, &[]) == Some(true)) {
            let wanted = Framework::of_project(line.name.as_ref()).and_then(|it| self.frameworks.get_mut(&it));
            let (Some(wanted), Some(VersionOrUrl::VersionSpecifier(range))) = (wanted, &line.version_or_url) else {
                continue;
            };
            let is_allowed_pin =
                |it: &VersionSpecifier| *it.operator() == Operator::Equal && range.contains(it.version());
            wanted.version = wanted.version.iter().filter(|it| is_allowed_pin(it)).cloned().collect();
            narrow(wanted, range);
        }
    }

    /// Takes torch, and what is built for one build of it, from PyTorch's index if a line names that.
    fn follow_torch_index(&mut self, lines: &[(&Node, IndexLine)]) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        self.choose_torch_variant(lines)?;
        let variant = self.frameworks.get(&Framework::Torch).and_then(|torch| torch.variant.as_deref());
        let line = IndexLine { variant, is_extra: lines.iter().all(|(_, line)| line.is_extra) };
        for requirement in &self.pip {
            if let Some(role) = torch_index::role_beside_torch(requirement, &line) {
                self.indexes.entry(requirement.name.clone()).or_insert(Ident::known(&role));
            }
        }
        Ok(())
    }

    /// A line with PyTorch's index names the build of torch, unless the recipe or a version in torch's family does.
    fn choose_torch_variant(&mut self, lines: &[(&Node, IndexLine)]) -> Result<()> {
        let family = self.pip.iter().filter(|it| TORCH_FAMILY.contains(&it.name.as_ref()));
        if let Some(variant) = family.filter_map(torch_index::variant_in_version).next() {
            self.frameworks.entry(Framework::Torch).or_default().variant.get_or_insert(variant);
        }
        let mut named = lines.iter().filter_map(|(item, line)| Some((item, line.variant?, line.is_extra)));
        let Some((_, variant, is_extra)) = named.next() else { return Ok(()) };
        let torch = self.frameworks.entry(Framework::Torch).or_default();
        if torch.variant.is_some() || torch.from_base {
            return Ok(());
        }
        if let Some((item, other, _)) = named.find(|(_, other, _)| *other != variant) {
            let message = format!("PyTorch's index is named for both {variant} and {other}");
            return Err(item.error(message, "keep one, or choose with `frameworks: {torch: {variant: …}}`"));
        }
        // pip too takes a release from the default index if a further one lacks it.
        let mut fitting = Framework::Torch.builds().iter().filter(|it| torch.version.contains(&it.version)).peekable();
        let is_absent = fitting.peek().is_some() && fitting.all(|build| build.variant != variant);
        if !(is_extra && is_absent) {
            torch.variant = Some(variant.into());
        }
        Ok(())
    }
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
fn narrow(wanted: &mut RequestedFramework, specifiers: &VersionSpecifiers) {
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

fn absorb(wanted: &mut RequestedFramework, requirement: &Requirement) {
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

fn check_variant(framework: Framework, wanted: &RequestedFramework, node: &Node) -> Result<()> {
    let Some(variant) = &wanted.variant else { return Ok(()) };
    let (known, fix) = match framework {
        Framework::Torch => (is_cuda_variant(variant), "name a CUDA build such as `cu128`"),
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
        return Err(item.error(
            "`pip` takes requirements, `-r FILE`, `-c FILE` and PyTorch's index, and no other option",
            "remove this line",
        ));
    }
    if text.len() > MAX_REQUIREMENT_BYTES {
        return Err(item.error(format!("a requirement is at most {MAX_REQUIREMENT_BYTES} bytes long"), "shorten it"));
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

//! Parses the keys `python`, `frameworks` and `pip` of a recipe (an image's YAML description).
//!
//! A framework is a GPU library for Python whose build cudabox chooses, such as torch or jax. A
//! variant is one of its CUDA builds, such as `cu128`. An extension is a Python package that is
//! compiled from source or downloaded from a URL, such as flash-attn. A marker is a PEP 508
//! condition, such as `sys_platform == 'linux'`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use pep440_rs::{Operator, VersionSpecifier};
use pep508_rs::{MarkerTree, PackageName, Requirement, VersionOrUrl};
use regex::Regex;

use super::frameworks::{
    Frameworks, add_requirement, add_specifiers, check_variant, parse_frameworks,
};
use super::keys;
use crate::model::facts::{Arch, Framework, TORCH_FAMILY};
use crate::model::version::{PythonVersion, VersionReq};
use crate::model::{Ident, Result};
use crate::recipe::markers::MarkerContext;
use crate::recipe::torch_index::{self, TorchIndexOption};
use crate::recipe::yaml::node::Node;
use crate::recipe::{Extension, ExtensionSource, extension};

/// The limit on a requirement's length. It also limits how deeply the marker parser recurses.
const MAX_REQUIREMENT_BYTES: usize = 500;

/// The Python packages of a recipe, grouped by how they are installed.
pub struct PythonPackages {
    pub frameworks: Frameworks,
    pub pip: Vec<Requirement>,
    pub indexes: BTreeMap<PackageName, Ident>,
    pub extensions: Vec<Extension>,
}

/// Parses the value of `python`, and returns the version that it asks for.
pub fn parse_version(node: &Node, is_from_conda: bool) -> Result<Option<PythonVersion>> {
    node.check_keys(&keys::PYTHON)?;
    // Evaluating a recipe's file replaces these keys with the project's requirements. If they
    // are still here, they were written where they have no effect.
    if let Some(project) = node.get("project") {
        return Err(project.error(
            "`project` works only at the top of a recipe's own file",
            "write it there",
        ));
    }

    for key in ["extras", "groups", "install-project"] {
        if let Some(value) = node.get(key) {
            return Err(value.error(format!("`{key}` needs a `project`"), "add `project: .`"));
        }
    }
    let Some(version_node) = node.get("version") else {
        let has_other_keys = [
            "from",
            "constraints",
            "overrides",
            "resolve",
            "install-last",
        ]
        .iter()
        .any(|key| node.get(key).is_some());
        if !has_other_keys {
            // This fails, because there is no `version`.
            node.required("version", "3.12")?;
        }
        return Ok(None);
    };

    let oldest_minor = if is_from_conda { 7 } else { 8 };
    let request: VersionReq<_> = version_node.parse_value("give a version such as `3.12`")?;
    match request.version() {
        Some(version)
            if version.major() == 3
                && (version.parts().len() == 1 || version.minor() >= oldest_minor) =>
        {
            Ok(Some(version.clone()))
        }
        Some(version) => Err(version_node.error(
            format!("Python {version} is too old"),
            "use 3.8 or later, or 3.7 with `conda`; 3.10 is written `3.10`",
        )),
        // The request has no version number, as in `latest`. Version `3` means any Python 3.
        None => Ok(Some(PythonVersion::new(&[3]))),
    }
}

/// Parses `frameworks` and `pip`. A framework may be named under either key. `python` is the
/// image's version, if that is known.
pub fn parse_packages(
    tree: &Node,
    arch: Arch,
    python: Option<&PythonVersion>,
    overrides: &[Requirement],
) -> Result<PythonPackages> {
    let mut packages = PythonPackages {
        frameworks: parse_frameworks(tree)?,
        pip: Vec::new(),
        indexes: BTreeMap::new(),
        extensions: Vec::new(),
    };
    let image = MarkerContext::new(arch, python);
    // What is known about the image apart from its Python version, as one marker.
    let platform_marker = MarkerContext::new(arch, None).as_marker();
    let mut index_options = Vec::new();
    for item in tree.items_of("pip") {
        match torch_index::parse_index_option(item)? {
            Some(option) => index_options.push((item, option)),
            None => packages.add_pip_item(item, &image, &platform_marker)?,
        }
    }
    packages.inherit_extension_versions(&platform_marker);
    packages.override_frameworks(overrides, &image);
    packages.apply_torch_index_options(&index_options)?;
    Ok(packages)
}

impl PythonPackages {
    /// Gives an extension without a version the version of an ordinary requirement on the same
    /// package. With `flash-attn==2.8.3` and `{name: flash-attn, from: source}`, 2.8.3 is compiled.
    fn inherit_extension_versions(&mut self, platform_marker: &MarkerTree) {
        for extension in &mut self.extensions {
            // If a marker's negation is impossible on this platform, the requirement always
            // applies.
            let plain_requirement = self.pip.iter().find(|requirement| {
                requirement.name == extension.name
                    && requirement.marker.negate().is_disjoint(platform_marker)
            });
            if let ExtensionSource::Index(versions) = &mut extension.source
                && let Some(plain_requirement) = plain_requirement
                && let Some(VersionOrUrl::VersionSpecifier(pinned)) =
                    &plain_requirement.version_or_url
                && versions.is_empty()
            {
                *versions = pinned.clone();
            }
        }
    }

    /// Adds one item of `pip`. `platform_marker` describes the image without its Python version.
    fn add_pip_item(
        &mut self,
        item: &Node,
        image: &MarkerContext,
        platform_marker: &MarkerTree,
    ) -> Result<()> {
        let extension::PipItem {
            mut requirement,
            index,
            extension,
        } = extension::parse_pip_item(item)?;
        let name = requirement.name.clone();
        if let Some(index_name) = index {
            self.indexes.insert(name.clone(), index_name);
        }
        // `of_project` returns the framework that a package name stands for, if any.
        let framework = Framework::of_project(name.as_ref());
        if framework.is_none() && extension.is_none() {
            // torchvision and torchaudio imply torch, unless their marker rules this platform out.
            if TORCH_FAMILY.contains(&name.as_ref())
                && !requirement.marker.is_disjoint(platform_marker)
            {
                self.frameworks.entry(Framework::Torch).or_default();
            }
            self.pip.push(requirement);
            return Ok(());
        }

        // uv evaluates the markers of other packages. Frameworks and extensions are chosen before
        // uv runs, so their markers are evaluated here.
        let applies = image.evaluate(&requirement.marker, &[]).ok_or_else(|| {
            let message = format!(
                "whether {name} is installed depends on a version of Python that \
                 is not known yet"
            );
            item.error(
                message,
                "state it as `python.version`, with a patch number if the condition has one",
            )
        })?;
        if !applies {
            return Ok(());
        }

        let Some(framework) = framework else {
            if let Some(extension) = extension {
                add_extension(&mut self.extensions, extension);
            }
            return Ok(());
        };
        if let Some(extension) = extension {
            // A framework cannot be an extension. The URL of a wheel on PyTorch's index is
            // accepted, and is turned into an exact version such as `2.3.1+cu118`.
            let wheel_version = match &extension.source {
                ExtensionSource::Url(url) => torch_index::version_of_wheel(url),
                _ => None,
            };
            let version = wheel_version.ok_or_else(|| {
                let fix = "name it under `frameworks`, with `from: base` for a build of your own";
                item.error(format!("cudabox chooses {name}'s build itself"), fix)
            })?;
            let exact_version = VersionSpecifier::equals_version(version).into();
            requirement.version_or_url = Some(VersionOrUrl::VersionSpecifier(exact_version));
        }

        let request = self.frameworks.entry(framework).or_default();
        add_requirement(request, &requirement);
        check_variant(framework, request, item)
    }

    /// Applies `python.overrides` to the frameworks, so that the compatibility rules check the
    /// version that will be installed. An exact version within the override's range is kept.
    fn override_frameworks(&mut self, overrides: &[Requirement], image: &MarkerContext) {
        for requirement in overrides
            .iter()
            .filter(|requirement| image.evaluate(&requirement.marker, &[]) == Some(true))
        {
            let request = Framework::of_project(requirement.name.as_ref())
                .and_then(|framework| self.frameworks.get_mut(&framework));
            let (Some(request), Some(VersionOrUrl::VersionSpecifier(range))) =
                (request, &requirement.version_or_url)
            else {
                continue;
            };
            let is_allowed_pin = |specifier: &VersionSpecifier| {
                *specifier.operator() == Operator::Equal && range.contains(specifier.version())
            };
            request.version = request
                .version
                .iter()
                .filter(|specifier| is_allowed_pin(specifier))
                .cloned()
                .collect();
            add_specifiers(request, range);
        }
    }

    /// Takes torch, and the packages that are tied to one build of it, from PyTorch's index if an
    /// option names that index.
    fn apply_torch_index_options(&mut self, options: &[(&Node, TorchIndexOption)]) -> Result<()> {
        if options.is_empty() {
            return Ok(());
        }
        self.choose_torch_variant(options)?;
        let variant = self
            .frameworks
            .get(&Framework::Torch)
            .and_then(|torch| torch.variant.as_deref());
        let combined = TorchIndexOption {
            variant,
            also_searches_default_index: options
                .iter()
                .all(|(_, option)| option.also_searches_default_index),
        };
        for requirement in &self.pip {
            if let Some(index_name) = torch_index::torch_index_for(requirement, &combined) {
                self.indexes
                    .entry(requirement.name.clone())
                    .or_insert(Ident::new_unchecked(&index_name));
            }
        }
        Ok(())
    }

    /// Chooses torch's CUDA build from the index options, unless the recipe or the version of a
    /// package such as torchvision already names one.
    fn choose_torch_variant(&mut self, options: &[(&Node, TorchIndexOption)]) -> Result<()> {
        let torch_packages = self
            .pip
            .iter()
            .filter(|requirement| TORCH_FAMILY.contains(&requirement.name.as_ref()));
        if let Some(variant) = torch_packages
            .filter_map(torch_index::variant_in_version)
            .next()
        {
            self.frameworks
                .entry(Framework::Torch)
                .or_default()
                .variant
                .get_or_insert(variant);
        }
        let mut named_variants = options.iter().filter_map(|(item, option)| {
            Some((item, option.variant?, option.also_searches_default_index))
        });
        let Some((_, variant, is_extra_index)) = named_variants.next() else {
            return Ok(());
        };
        let torch = self.frameworks.entry(Framework::Torch).or_default();
        if torch.variant.is_some() || torch.from_base {
            return Ok(());
        }

        if let Some((item, other, _)) = named_variants.find(|(_, other, _)| *other != variant) {
            let message = format!("PyTorch's index is named for both {variant} and {other}");
            return Err(item.error(
                message,
                "keep one, or choose with `frameworks: {torch: {variant: …}}`",
            ));
        }
        // Like pip, fall back on the default index if an extra index lacks the release.
        let mut matching_builds = Framework::Torch
            .builds()
            .iter()
            .filter(|build| torch.version.contains(&build.version))
            .peekable();
        let index_lacks_release = matching_builds.peek().is_some()
            && matching_builds.all(|build| build.variant != variant);
        if !(is_extra_index && index_lacks_release) {
            torch.variant = Some(variant.into());
        }
        Ok(())
    }
}

/// Adds an extension, replacing an earlier item for the same package. The new build options win.
/// The old URL is kept unless the new item has one, or has `wheels`. The old version is kept if the
/// new item has no version and no URL.
fn add_extension(extensions: &mut Vec<Extension>, mut new: Extension) {
    if let Some(index) = extensions.iter().position(|old| old.name == new.name) {
        let old = extensions.remove(index);
        let keeps_old_source = match (&new.source, &old.source) {
            (ExtensionSource::Index(versions), ExtensionSource::Index(_)) => versions.is_empty(),
            (ExtensionSource::Index(_), _) => new.wheels.is_none(),
            _ => false,
        };
        if keeps_old_source {
            new.source = old.source;
        }
    }
    extensions.push(new);
}

/// Parses a PEP 508 requirement that has no URL.
pub fn parse_requirement(item: &Node) -> Result<Requirement> {
    // pep508_rs panics on a name or an extra that ends with punctuation. The pattern matches both
    // cases, as in `numpy->=1` and `jax[cuda-]`.
    static ENDS_WITH_PUNCTUATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"^[A-Za-z0-9._-]*[._-]([^A-Za-z0-9._-]|$)|^[^;]*\[[^;]*[._-]([^A-Za-z0-9._-]|$)",
        )
        .expect("the regex is a valid literal")
    });
    let text = item.text()?;
    if text.contains("://") || text.contains('@') {
        return Err(item.error(
            "expected a name and versions here",
            "a URL is an item of `pip`: `NAME @ https://…`",
        ));
    }

    if text.starts_with(['<', '>', '=', '!', '~']) {
        return Err(item.comma_split_error("numpy>=1.26,<2"));
    }
    if text.starts_with('-') {
        return Err(item.error(
            "`pip` takes requirements, `-r FILE`, `-c FILE` and PyTorch's index, \
             and no other option",
            "remove this line",
        ));
    }

    if text.len() > MAX_REQUIREMENT_BYTES {
        return Err(item.error(
            format!("a requirement is at most {MAX_REQUIREMENT_BYTES} bytes long"),
            "shorten it",
        ));
    }
    let invalid = |reason: String| {
        item.error(
            format!("`{text}` is not a requirement: {reason}"),
            "write it as in `numpy>=1.26,<3`",
        )
    };
    if text.starts_with(['.', '/']) {
        return Err(item.error(
            "expected a name here, not a path",
            "a folder is an item of `pip` at the top of a recipe's own file",
        ));
    }

    if ENDS_WITH_PUNCTUATION.is_match(text) {
        return Err(invalid("a name must end with a letter or a digit".into()));
    }
    text.parse()
        .map_err(|error: pep508_rs::Pep508Error| invalid(error.message.to_string()))
}

//! What a recipe takes from its base image, and what that image or its name tells of it.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::yaml::load::{Lists, merge};
use super::yaml::node::Node;
use super::{Base, CudnnInstallMethod, InstallMethod, Recipe};
use crate::model::Result;
use crate::model::version::{CudaVersion, PythonVersion};

/// What a base image says of itself, for the keys that a recipe on it leaves out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct BaseAnswers {
    /// These three are from the lock in an image that cudabox built.
    pub os: Option<String>,
    pub cuda: Option<CudaVersion>,
    pub profile: Option<String>,
    /// A Python that has packages worth keeping.
    pub python: Option<PythonVersion>,
    /// Whether that Python is in `/opt/venv`, where a new one would go.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_venv: bool,
}

impl BaseAnswers {
    pub(super) fn fill_system(&self, tree: &mut Node) {
        if let (Some(cuda), Some(profile)) = (&self.cuda, &self.profile)
            && (leaves_cuda_open(tree) || tree.get("cuda.from").is_some_and(names_base))
        {
            fill(tree, "cuda.from", "base");
            fill(tree, "cuda.version", &cuda.series().to_string());
            fill(tree, "cuda.profile", profile);
        }
        if let Some(os) = &self.os {
            fill(tree, "os", os);
        }
    }

    /// Takes the base's Python, unless the recipe asks for another.
    pub(super) fn fill_python(&self, tree: &mut Node) -> Result<()> {
        let Some(python) = &self.python else { return Ok(()) };
        let stated = tree.get("python.version").and_then(|node| PythonVersion::leading(node.text().ok()?));
        let wants_new = tree.get("python.from").is_some_and(|from| !names_base(from));
        if !gives_python(tree)? && (wants_new || stated.as_ref().is_some_and(|stated| !stated.covers(python))) {
            let Some(node) = tree.get("python").filter(|_| self.has_venv) else { return Ok(()) };
            let message = format!("the base has Python {python} in /opt/venv, which another cannot replace");
            return Err(node.error(message, format!("use `python: {}`, or start from another base", python.series())));
        }
        if stated.is_none_or(|stated| stated.parts().len() < 2) {
            set(tree, &["python", "version"], &python.series().to_string());
        }
        if tree.get("python.from").is_none() {
            set(tree, &["python", "from"], "base");
            let stages = tree.get("stages").map(Node::entries).transpose()?.unwrap_or_default();
            let elsewhere =
                stages.iter().filter(|it| it.node.get("base").is_some() && it.node.get("python.from").is_none());
            for name in Vec::from_iter(elsewhere.map(|stage| stage.key.clone())) {
                set(tree, &["stages", &name, "python", "from"], "new");
            }
        }
        Ok(())
    }
}

/// Gives a key a value that stands where `base` is written.
fn set(tree: &mut Node, keys: &[&str], text: &str) {
    let value = Node::text_at(text, &tree.get("base").unwrap_or(tree).place);
    merge(tree, keys.iter().rfold(value, |node, key| node.under(key)), Lists::Replace);
}

fn fill(tree: &mut Node, key: &str, text: &str) {
    if tree.get(key).is_none() {
        set(tree, &Vec::from_iter(key.split('.')), text);
    }
}

fn leaves_cuda_open(tree: &Node) -> bool {
    // With an `os`, a `cuda` that has neither of these has always meant the newest from NVIDIA.
    tree.get("cuda").is_none() || ["os", "cuda.version", "cuda.from"].iter().all(|key| tree.get(key).is_none())
}

/// The tree with `os`, `cuda` and `cuda.profile`, where they are unsaid and a tag such as NVIDIA's has them.
pub fn completed(tree: &Node, base: &Base) -> Node {
    static TAG: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [r":.*(ubuntu\d\d\.\d\d|debian\d\d)", r"(?:/cuda:|:.*cuda)(\d\d\.\d+(?:\.\d+)?)", r":.*-(runtime|base)\b"]
            .map(|pattern| Regex::new(pattern).expect("a literal pattern"))
    });
    let mut whole = tree.clone();
    let Base::Image(image) = base else { return whole };
    let name = format!("{}:{}", image.repository().replace(':', "_"), image.tag());
    let [os, cuda, runtime] = TAG.each_ref().map(|it| Some(it.captures(&name)?.get(1)?.as_str()));
    if let Some(os) = os {
        fill(&mut whole, "os", os);
    }
    if (leaves_cuda_open(tree) && cuda.is_some()) || tree.get("cuda.from").is_some_and(names_base) {
        fill(&mut whole, "cuda.from", "base");
        if let Some(cuda) = cuda {
            fill(&mut whole, "cuda.version", cuda);
        }
        if runtime.is_some() {
            fill(&mut whole, "cuda.profile", "runtime");
        }
    }
    whole
}

fn names_base(from: &Node) -> bool {
    from.text().is_ok_and(|text| text.eq_ignore_ascii_case("base"))
}

pub fn is_named_for_python(tree: &Node) -> bool {
    tree.get("python.from").is_some_and(names_base)
}

/// Whether Python is the base's, as it also is for a framework from there.
pub fn gives_python(tree: &Node) -> Result<bool> {
    let is_new = |from: &Node| from.text().is_ok_and(|text| text.eq_ignore_ascii_case("new"));
    if let Some(from) = tree.get("python.from").filter(|from| !names_base(from) && !is_new(from)) {
        return Err(from.unknown("source", &["base", "new"]));
    }
    let frameworks = tree.get("frameworks").map(Node::entries).transpose()?.unwrap_or_default();
    let mut wanted = frameworks.iter().filter(|it| it.node.get("version").and_then(Node::as_flag) != Some(false));
    Ok(is_named_for_python(tree) || wanted.any(|it| it.node.get("from").is_some_and(names_base)))
}

/// For the frameworks, whose `from` has no other value.
pub fn is_from_base(node: &Node) -> Result<bool> {
    match node.get("from") {
        Some(from) if !names_base(from) => Err(from.unknown("source", &["base"])),
        from => Ok(from.is_some()),
    }
}

pub fn refuse_without_image(recipe: &Recipe, tree: &Node) -> Result<()> {
    if recipe.takes_from_base() && !matches!(recipe.base, Base::Image(_)) {
        let written = ["cuda.from", "cudnn.from", "python.from"].into_iter().filter_map(|key| tree.get(key));
        let node = { written }.find(|from| names_base(from)).or(tree.get("frameworks")).unwrap_or(tree);
        return Err(node.error("`from: base` needs a base that has it", "name that image as `base`"));
    }
    Ok(())
}

impl Recipe {
    pub fn has_cuda_from_base(&self) -> bool {
        self.cuda.toolkits[0].from == InstallMethod::Base
    }

    pub fn has_cudnn_from_base(&self) -> bool {
        self.cudnn
            .as_ref()
            .is_some_and(|it| it.from.map_or(self.has_cuda_from_base(), |from| from == CudnnInstallMethod::Base))
    }

    /// The versions that it leaves to its base, which only a lock can read.
    pub fn unread_versions(&self) -> Vec<String> {
        let open = [
            ("cuda", self.has_cuda_from_base() && self.cuda.toolkits[0].version.version().is_none()),
            ("cudnn", self.has_cudnn_from_base()),
            ("python", self.python_from_base && self.python.as_ref().is_none_or(|it| it.parts().len() < 2)),
        ];
        let frameworks = self.frameworks.iter().filter(|(_, it)| it.from_base && it.version.is_empty());
        let names = open.into_iter().filter(|(_, is_open)| *is_open).map(|(name, _)| name.to_owned());
        names.chain(frameworks.map(|(name, _)| name.to_string())).collect()
    }

    pub fn takes_from_base(&self) -> bool {
        self.has_cuda_from_base() || self.has_cudnn_from_base() || self.python_from_base
    }
}

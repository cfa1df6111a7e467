//! The packages that apt and pip install in a stage, and the keys that install them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::base::{Base, Kind};
use crate::import::{Draft, text};
use crate::model::facts::Framework;
use crate::model::pattern;
use crate::recipe::Recipe;

#[derive(Clone, Default, PartialEq)]
pub struct Packages {
    /// Each with the line that names it.
    pub apt: Vec<(String, usize)>,
    /// The items of `pip`, each with its project's name.
    pip: Vec<(String, Value)>,
    /// Such as `cu126`, from the address of PyTorch's index.
    pub variant: Option<String>,
    pub python: Option<String>,
    /// `project` and `extras`.
    pub project: Option<Value>,
    pub wants_python: bool,
    wants_python_headers: bool,
    /// The line that installs the distro's pip with what it recommends: a compiler and Python's headers.
    pub pip_recommends: Option<usize>,
    /// Whether a toolkit is installed on top of the base, by apt or by conda.
    pub wants_nvcc: bool,
    /// Whether the toolkit is the distro's `nvidia-cuda-toolkit`, on a base that has none.
    pub has_distros_toolkit: bool,
    /// `cudnn`, `nccl` and `tensorrt`.
    libraries: BTreeMap<&'static str, String>,
}

/// Whether a recipe takes `value` under `key`. Its own parser decides, so that the two cannot disagree.
pub fn takes(key: &str, value: &Value) -> bool {
    Recipe::from_text("trial", &text::trial(key, value)).is_ok()
}

/// The name in an item of `pip`, as indexes spell it. `-r FILE` stands for itself.
pub fn project_of(item: &Value) -> String {
    let requirement = item.as_str().or(item["name"].as_str()).unwrap_or_default();
    let name = pattern!(r"\A([A-Za-z0-9][\w.-]*)(?:[^+:\w.-]|\z)").value(requirement);
    name.map_or(requirement.into(), |name| name.to_lowercase().replace(['_', '.'], "-"))
}

impl Packages {
    pub fn of(base: &Base) -> Self {
        let mut packages = Self { python: base.python().map(String::from), ..Self::default() };
        packages.wants_python = matches!(base.kind, Kind::Python { .. });
        if let Kind::Pytorch(version) = &base.kind {
            let torch = version.as_ref().map_or("torch".into(), |version| format!("torch=={version}"));
            [&torch, "torchvision", "torchaudio"].into_iter().for_each(|name| packages.require(name.into()));
            packages.variant = base.cuda.as_ref().map(|cuda| format!("cu{}{}", cuda.major(), cuda.minor()));
            packages.variant.take_if(|variant| variant.len() != "cu126".len());
        }
        packages
    }

    pub fn takes_as_python(&mut self, package: &str) -> bool {
        let python = pattern!(
            r"^(?:lib)?python(3\.\d\d?|3|)(?:-(?:dev|venv|pip|distutils|wheel|setuptools|full|minimal|is-python3))?(?:=|$)",
            "^pip()$"
        );
        let Some(version) = python.value(package) else { return false };
        self.wants_python = true;
        if let Some(tool) = pattern!(r"-(setuptools|wheel)\b").value(package) {
            self.require(tool.into());
        }
        self.wants_python_headers |= package.contains("-dev");
        self.python = Some(version.to_owned()).filter(|it| it.contains('.')).or(self.python.take());
        true
    }

    pub fn install(&mut self, package: &str, line: usize) {
        let (name, version) = package.split_once('=').unwrap_or((package, ""));
        let pinned = pattern!(r"^(\d+\.\d+\.\d+)").value(version);
        let cudnn = pattern!(r"^(?:lib)?cudnn([89])(?:-dev)?(?:-cuda-\d+)?$").value(name);
        let tensorrt = pattern!(r"^tensorrt(?:-dev|-libs)?()$|^libnv(?:infer(?:-plugin)?|onnxparsers)(?:-dev|(\d+))$");
        let library = match (cudnn, tensorrt.groups(name).next()) {
            (Some(major), _) => Some(("cudnn", major)),
            (_, Some(major)) => {
                Some(("tensorrt", major.first().copied().filter(|it| !it.is_empty()).unwrap_or("latest")))
            }
            _ => ["libnccl2", "libnccl-dev"].contains(&name).then_some(("nccl", "latest")),
        };
        match library.map(|(key, open)| (key, pinned.unwrap_or(open))).filter(|(key, it)| takes(key, &json!(it))) {
            Some((key, version)) => {
                // Siblings are named together, and one may say more than another.
                let known = self.libraries.entry(key).or_insert(version.into());
                if version != "latest" && !known.starts_with(version) {
                    *known = version.into();
                }
            }
            None if self.takes_as_python(name) || self.apt.iter().any(|(known, _)| known == package) => {}
            None => self.apt.push((package.into(), line)),
        }
    }

    /// A later requirement replaces an earlier one of its project, as a later `pip install` does. What the earlier one's
    /// extras brought would stay installed, so they are kept.
    pub fn require(&mut self, item: Value) {
        let name = project_of(&item);
        self.wants_python = true;
        let Some((_, earlier)) = self.pip.iter_mut().find(|(known, _)| *known == name) else {
            return self.pip.push((name, item));
        };
        let with_extras = pattern!(r"\A[\w.-]+ *\[([^\]]*)\](.*)");
        let earlier_extras = earlier.as_str().and_then(|text| with_extras.value(text));
        match (item.as_str(), earlier_extras) {
            (Some(text), _) if text.len() == name.len() => {}
            (Some(text), Some(earlier_extras)) => {
                let parts = with_extras.groups(text).next().unwrap_or(vec!["", text.get(name.len()..).unwrap_or("")]);
                let extras = earlier_extras.split(',').chain(parts[0].split(',')).map(str::trim);
                let extras: BTreeSet<_> = extras.filter(|extra| !extra.is_empty()).collect();
                *earlier = format!("{name}[{}]{}", Vec::from_iter(extras).join(","), parts[1]).into();
            }
            _ => *earlier = item,
        }
    }

    /// The item of `pip` for a project.
    pub fn requirement(&self, name: &str) -> Option<&Value> {
        self.pip.iter().find(|(known, _)| known == name).map(|(_, item)| item)
    }

    /// Whether any Python package or any part of CUDA is among them.
    pub fn may_use_cuda(&self) -> bool {
        let has_toolkit = self.wants_nvcc || self.has_distros_toolkit;
        has_toolkit || !self.pip.is_empty() || self.project.is_some() || !self.libraries.is_empty()
    }

    pub fn take_python_of(&mut self, other: &Self) {
        other.pip.iter().for_each(|(_, item)| self.require(item.clone()));
        self.variant = other.variant.clone().or(self.variant.take());
        self.python = other.python.clone().or(self.python.take());
        self.project = other.project.clone().or(self.project.take());
        self.wants_python = true;
    }

    /// `of_base` is the base's own packages that a step goes on to use.
    pub fn describe(&self, has_nvcc: bool, of_base: &[&str], draft: &mut Draft) {
        self.libraries.iter().for_each(|(key, version)| draft.set(key, version.as_str()));
        let mut pip = Vec::new();
        let mut frameworks = serde_json::Map::new();
        for (name, item) in &self.pip {
            let requirement = item.as_str().unwrap_or_default();
            let version = pattern!(r"^[\w-]+(?:==([\d.]*\d)(?:\.\*)?)?$").groups(requirement).next();
            match (Framework::of_project(name), version) {
                (Some(framework), Some(version)) if framework.to_string() == *name => {
                    // Under `frameworks`, 2.5 is any 2.5.
                    let is_exact = !requirement.ends_with('*');
                    let version = match version.first() {
                        Some(version) if is_exact && version.split('.').count() == 2 => format!("{version}.0"),
                        version => version.copied().unwrap_or("latest").into(),
                    };
                    frameworks.insert(name.clone(), version.into());
                }
                _ => pip.push(item.clone()),
            }
        }
        let names_its_variant = self.pip.iter().any(|(name, item)| name == "torch" && item.to_string().contains('+'));
        if let Some(variant) = self.variant.as_ref().filter(|_| !names_its_variant) {
            let version = frameworks.remove("torch").unwrap_or("latest".into());
            frameworks.insert("torch".into(), json!({"version": version, "variant": variant}));
        }
        draft.set("frameworks", frameworks);
        draft.set("pip", pip);
        let own = draft.keys["os"]
            .as_str()
            .and_then(crate::model::facts::Distro::find)
            .map(|os| os.python_default.to_string());
        // With nvcc, an image has a compiler and Python's headers anyway; so has a standalone Python its headers.
        let mut implied = of_base.to_vec();
        if let Some(line) = self.pip_recommends.filter(|_| !has_nvcc) {
            draft.guessed(format!("line {line}: python3-pip brings a compiler and Python's headers"));
            implied.push("build-essential");
        }
        let wants_headers = self.wants_python_headers || self.pip_recommends.is_some();
        if wants_headers && !has_nvcc && (self.python.is_none() || self.python == own) {
            implied.push("python3-dev");
        }
        let named = Vec::from_iter(self.apt.iter().map(|(package, _)| package.as_str()));
        implied.retain(|package| !named.contains(package));
        draft.set("apt", [named, implied].concat());
        let python = match self.python.clone() {
            Some(old) if crate::model::version::leading_numbers(&old) < vec![3, 8] => {
                draft.guessed(format!("the OS's Python stands in for {old}, which no recipe can install"));
                own
            }
            python => python.or(own.filter(|_| self.wants_python && self.project.is_none())),
        };
        let mut keys = self.project.clone();
        keys.iter_mut().zip(&python).for_each(|(keys, version)| keys["version"] = json!(version));
        draft.set("python", keys.unwrap_or(python.into()));
        if let Some((name, line)) = self.apt.iter().find(|(name, _)| name.starts_with("python3-") && self.wants_python)
        {
            draft.not_carried(format!(
                "line {line}: the Python in /opt/venv does not see apt's packages, such as {name}; name them under `pip`"
            ));
        }
    }
}

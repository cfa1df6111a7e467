//! What was chosen for a recipe, as far as the tables can tell. The lock makes it exact.

use std::collections::BTreeMap;

use pep440_rs::VersionSpecifiers;

use crate::model::facts::{Arch, CodeArch, Distro, Framework, FrameworkBuild, Sm};
use crate::model::version::{CudaVersion, CudnnVersion, GccVersion, OfCudnn, PythonVersion, VersionReq};
use crate::recipe::{CudnnInstallMethod, FileLocation, InstallMethod};

#[derive(Clone, Debug)]
pub struct Stack {
    pub os: &'static Distro,
    pub arch: Arch,
    /// The first is the default.
    pub toolkits: Vec<Toolkit>,
    pub cudnn: Option<ResolvedCudnn>,
    pub python: Option<ResolvedPython>,
    pub frameworks: Vec<ResolvedFramework>,
    pub archs: Vec<CodeArch>,
}

#[derive(Clone, Debug)]
pub struct Toolkit {
    pub version: CudaVersion,
    pub from: InstallMethod,
    pub file: Option<FileLocation>,
    /// Its host compiler, if it has nvcc.
    pub gcc: Option<GccVersion>,
}

#[derive(Clone, Debug)]
pub struct ResolvedCudnn {
    pub wanted: VersionReq<OfCudnn>,
    /// The first release that is too new for one of the targets, or for a framework that loads it.
    pub below: Option<CudnnVersion>,
    /// The newest in the tables that fits, or else what the recipe says.
    pub version: CudnnVersion,
    pub from: CudnnInstallMethod,
    pub file: Option<FileLocation>,
    /// Whether the wheel among the Python packages serves the whole image. Only a lock can tell.
    pub shared: bool,
}

impl ResolvedCudnn {
    pub fn admits(&self, version: &CudnnVersion) -> bool {
        self.wanted.admits(version) && self.below.as_ref().is_none_or(|limit| version.is_below(limit))
    }
}

#[derive(Clone, Debug)]
pub struct ResolvedPython {
    pub version: PythonVersion,
    /// Whether the distro lacks it.
    pub standalone: bool,
}

#[derive(Clone, Debug)]
pub struct ResolvedFramework {
    pub framework: Framework,
    /// The newest in the tables that fits.
    pub build: Option<&'static FrameworkBuild>,
    /// Every version that fits as well, since an index may lack the newest.
    pub versions: VersionSpecifiers,
    pub cuda_major: u32,
    /// The folder of PyTorch's index, if it does not come from the default one.
    pub torch_index: Option<String>,
    /// Whether it loads the image's CUDA, and brings none.
    pub uses_toolkit: bool,
}

impl Stack {
    pub fn toolkit(&self) -> &Toolkit {
        &self.toolkits[0]
    }

    /// A build has no GPU to ask, so without targets these stand in: code for each major up to 9, and PTX for the rest.
    pub fn extension_archs(&self) -> Vec<CodeArch> {
        if !self.archs.is_empty() {
            return self.archs.clone();
        }
        let last = if self.toolkit().version.is_below(&CudaVersion::new(&[11, 8])) { 80 } else { 90 };
        let known = [75, 80, 90].into_iter().filter(|sm| *sm <= last);
        known.map(|sm| CodeArch { sm: Sm(sm), suffix: None, ptx: sm == last }).collect()
    }

    /// Names and versions, in the order of the chain.
    pub fn summary(&self) -> Vec<(String, String)> {
        let mut rows = vec![("os".into(), self.os.id()), ("arch".into(), self.arch.to_string())];
        let mut add = |name: &str, value: Option<String>| rows.extend(value.map(|value| (name.to_owned(), value)));
        let spaced = |words: Vec<String>| Some(words.join(" ")).filter(|text| !text.is_empty());
        add("cuda", Some(self.toolkit().version.to_string()));
        add("other-cuda", spaced(self.toolkits[1..].iter().map(|toolkit| toolkit.version.to_string()).collect()));
        add("gcc", self.toolkit().gcc.as_ref().map(ToString::to_string));
        add("cudnn", self.cudnn.as_ref().map(|cudnn| cudnn.version.to_string()));
        add("python", self.python.as_ref().map(|python| python.version.to_string()));
        for chosen in &self.frameworks {
            let asked = || match chosen.versions.to_string() {
                text if text.is_empty() => "latest".into(),
                text => text.trim_start_matches("==").trim_end_matches(".*").to_owned(),
            };
            // The build stands in for a patch release that the tables leave out.
            let listed = chosen.build.filter(|build| chosen.versions.contains(&build.version));
            add(&chosen.framework.to_string(), Some(listed.map_or_else(asked, |build| build.version.to_string())));
            if chosen.framework == Framework::Torch {
                add("torch-variant", chosen.torch_index.clone().or(chosen.build.map(|build| build.variant.clone())));
            }
        }
        add("archs", spaced(self.archs.iter().map(ToString::to_string).collect()));
        rows
    }

    pub fn as_map(&self) -> BTreeMap<String, String> {
        self.summary().into_iter().collect()
    }
}

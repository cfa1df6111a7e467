//! What an image's name says that it holds, and the keys that give the same.

use serde_json::json;

use crate::import::Draft;
use crate::import::stack::route_without_packages;
use crate::model::facts::{CudnnRelease, Distro, Family, ToolkitRelease};
use crate::model::pattern;
use crate::model::version::{CudaVersion, leading_numbers};
use crate::recipe::Profile;

#[derive(Clone, Debug)]
pub struct Base {
    /// As the tag spells it, such as `ubuntu22.04` or `ubi9`.
    os: Option<String>,
    pub cuda: Option<CudaVersion>,
    pub profile: Profile,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Nvidia {
        cudnn: Option<u32>,
        has_libraries: bool,
        has_opengl: bool,
    },
    /// With its torch's version.
    Pytorch(Option<String>),
    /// Ubuntu's or Debian's own image.
    Plain,
    /// Python's own image. Unless it is slim, it has compilers and git.
    Python {
        version: Option<String>,
        is_slim: bool,
    },
    Scratch,
}

impl Base {
    /// On any registry, since mirrors keep the names.
    pub fn of(image: &str) -> Option<Self> {
        let image = image.split('@').next()?.to_lowercase();
        let (name, tag) = image.rsplit_once(':').filter(|it| !it.1.contains('/')).unwrap_or((&image, "latest"));
        let is = |repository: &str| name == repository || name.ends_with(&format!("/{repository}"));
        let profile = if tag.contains("runtime") || tag.contains("base") { Profile::Runtime } else { Profile::Devel };
        if is("nvidia/cuda") || is("nvidia/cudagl") {
            // The tags stopped numbering cuDNN with 9.
            let cudnn = pattern!(r"cudnn(\d?)").value(tag).map(|major| major.parse().unwrap_or(9));
            let os = pattern!(r"-((?:ubuntu|ubi|rockylinux|centos|oraclelinux|amzn|azl|opensuse|cm)[\d.]+)").value(tag);
            let kind = Kind::Nvidia { cudnn, has_libraries: !tag.contains("base"), has_opengl: is("nvidia/cudagl") };
            return Some(Self { os: os.map(String::from), cuda: CudaVersion::leading(tag), profile, kind });
        }
        if is("pytorch/pytorch") {
            let cuda = pattern!(r"cuda(\d+\.\d+)").value(tag).and_then(CudaVersion::leading);
            let torch = pattern!(r"^(\d\.\d\d?(?:\.\d\d?)?)-").value(tag).map(String::from);
            let profile = if tag.contains("devel") { Profile::Devel } else { Profile::Runtime };
            return Some(Self { os: None, cuda, profile, kind: Kind::Pytorch(torch) });
        }
        let without_cuda = |os, kind| Some(Self { os, cuda: None, profile: Profile::Runtime, kind });
        if name == "scratch" {
            return without_cuda(None, Kind::Scratch);
        }
        if (name == "python" || name == "docker.io/python" || is("library/python"))
            && !tag.contains("alpine")
            && !tag.contains("windows")
        {
            let version = pattern!(r"\A(3\.\d\d?)\b").value(tag).map(String::from);
            let os = pattern!(r"(stretch|buster|bullseye|bookworm|trixie)").value(tag).map(|it| format!("debian {it}"));
            return without_cuda(os, Kind::Python { version, is_slim: tag.contains("slim") });
        }
        let family = ["ubuntu", "debian"].into_iter().find(|family| is(family))?;
        without_cuda(Some(format!("{family} {}", tag.split('-').next()?)), Kind::Plain)
    }

    /// Whether the image is one of NVIDIA's or PyTorch's.
    pub fn is_for_cuda(&self) -> bool {
        matches!(self.kind, Kind::Nvidia { .. } | Kind::Pytorch(_))
    }

    pub fn with(self, cuda: Option<CudaVersion>, profile: Profile) -> Self {
        Self { cuda, profile, ..self }
    }

    /// The OS and the Python of PyTorch's images are not in their tags, and have moved with torch's releases.
    fn of_pytorch(&self) -> Option<(&'static str, &'static str)> {
        let Kind::Pytorch(version) = &self.kind else { return None };
        Some(match version.as_deref().map(leading_numbers).as_deref() {
            Some([0 | 1, ..=12, ..]) => ("ubuntu 20.04", "3.8"),
            Some([1, ..] | [2, ..=1, ..]) => ("ubuntu 20.04", "3.10"),
            Some([2, ..=3, ..]) => ("ubuntu 22.04", "3.10"),
            Some([2, ..=9, ..]) => ("ubuntu 22.04", "3.11"),
            _ => ("ubuntu 24.04", "3.12"),
        })
    }

    pub fn python(&self) -> Option<&str> {
        match &self.kind {
            Kind::Python { version, .. } => version.as_deref(),
            _ => self.of_pytorch().map(|(_, python)| python),
        }
    }

    pub fn describe(&self, draft: &mut Draft) {
        let cuda = self.release(draft);
        let os = self.distro(cuda.as_ref(), draft);
        draft.set("os", os.id());
        let version = cuda.as_ref().map_or("auto".into(), ToString::to_string);
        let mut keys = json!({"version": version, "profile": self.profile.to_string()});
        if let Some(cuda) = cuda.filter(|cuda| !os.has_packages_of(cuda)) {
            let from = route_without_packages(&cuda);
            draft.guessed(format!("CUDA {version} comes `from: {from}`, since {os} has no packages of it"));
            keys["from"] = from.to_string().into();
        }
        draft.set("cuda", keys);
        match &self.kind {
            Kind::Nvidia { cudnn, has_libraries, .. } => {
                let oldest = CudnnRelease::all()[0].cudnn.major();
                if let Some(cudnn) = cudnn.filter(|cudnn| *cudnn < oldest) {
                    draft.guessed(format!("cuDNN {oldest} stands in for {cudnn}, which no recipe can install"));
                }
                draft.set("cudnn", cudnn.map(|cudnn| cudnn.max(oldest).to_string()));
                match has_libraries {
                    true => draft.set("nccl", "latest"),
                    false if self.profile.has_nvcc() => {}
                    false => draft.guessed("`profile: runtime`, the smallest, stands in for the `base` image"),
                }
            }
            _ if self.profile.has_nvcc() => {}
            _ => draft.guessed("the base has no toolkit, but a recipe needs one: it has CUDA's libraries and no nvcc"),
        }
    }

    fn release(&self, draft: &mut Draft) -> Option<CudaVersion> {
        let Some(cuda) = &self.cuda else {
            draft.guessed("the newest CUDA that fits, since the base's tag names none");
            return None;
        };
        let oldest = ToolkitRelease::all()[0].cuda.major();
        if cuda.major() < oldest {
            draft.guessed(format!("CUDA {oldest} stands in for {cuda}, which no recipe can install"));
            if matches!(self.kind, Kind::Pytorch(_)) && self.profile.has_nvcc() {
                draft.warn(format!("an nvcc for torch's CUDA {cuda}"), "take a newer torch to compile extensions");
            }
            return Some(CudaVersion::new(&[oldest]));
        }
        let is_release = ToolkitRelease::all().iter().any(|release| release.cuda == *cuda);
        Some(if is_release { cuda.clone() } else { cuda.series() })
    }

    fn distro(&self, cuda: Option<&CudaVersion>, draft: &mut Draft) -> &'static Distro {
        if let Some((os, python)) = self.of_pytorch() {
            draft.guessed(format!("{os} and Python {python}, which the tags of pytorch/pytorch do not name"));
            return Distro::find(os).expect("a row of the table");
        }
        if let Some(os) = self.os.as_deref().and_then(Distro::find) {
            return os;
        }
        if matches!(self.kind, Kind::Python { .. }) {
            draft.guessed("debian 12, since the base's tag names no release on which an image is built");
            return Distro::find("debian 12").expect("a row of the table");
        }
        let ubuntus = Distro::all().iter().filter(|os| os.family == Family::Ubuntu && os.lists_complete);
        let is_older = self.os.as_ref().is_some_and(|os| os.starts_with("ubuntu1") || os.starts_with("ubuntu 1"));
        let likeness = |os: &&Distro| {
            let age = i64::from(os.glibc.minor());
            (cuda.is_none_or(|cuda| os.has_packages_of(cuda)), if is_older { -age } else { age })
        };
        let os = ubuntus.max_by_key(likeness).expect("the table has rows");
        draft.guessed(match &self.os {
            Some(other) => {
                format!("{os} stands in for {other}, on which no image is built; packages' names may differ")
            }
            None => format!("{os}, since the base's tag names no OS"),
        });
        os
    }
}

//! What Python packages need and do not declare: the torch that they were built for, and the CUDA that they load.

use std::sync::LazyLock;

use pep440_rs::{Operator, Version, VersionSpecifier, VersionSpecifiers, release_specifiers_to_ranges};
use pep508_rs::PackageName;
use serde::Deserialize;

use super::{Framework, load};

/// Releases of a project that are compiled against torch.
#[derive(Debug, Deserialize)]
pub struct Companion {
    pub project: PackageName,
    pub versions: VersionSpecifiers,
    pub torch: VersionSpecifiers,
}

impl Companion {
    /// By project, oldest first.
    pub fn all() -> &'static [Self] {
        static TABLE: LazyLock<Vec<Companion>> = LazyLock::new(|| load(include_str!("tables/companions.csv")));
        &TABLE
    }

    pub fn of(project: &PackageName, version: &Version) -> Option<&'static Self> {
        Self::all().iter().find(|row| row.project == *project && row.versions.contains(&release_of(version)))
    }

    /// The newest releases of `project` that were built for one of these versions of torch.
    pub fn newest_for(project: &PackageName, torch: &VersionSpecifiers) -> Option<&'static Self> {
        Self::all().iter().rfind(|row| row.project == *project && overlap(&row.torch, torch))
    }

    /// The torch that those of its releases which are among `versions` were built for.
    pub fn torch_for(&self, versions: &VersionSpecifiers) -> VersionSpecifiers {
        if !self.is_numbered_as_torch() {
            return self.torch.clone();
        }
        match versions.iter().find(|it| *it.operator() == Operator::Equal) {
            Some(pin) => VersionSpecifier::equals_version(release_of(pin.version())).into(),
            None => self.torch.iter().chain(versions.iter()).cloned().collect(),
        }
    }

    /// Whether every release of the project requires its torch, so that a resolver needs no help.
    pub fn declares_its_torch(&self) -> bool {
        self.project.as_ref() == "torchvision"
    }

    /// Whether each release has the number of its torch.
    pub fn is_numbered_as_torch(&self) -> bool {
        self.versions == self.torch && upper_bound(&self.versions).is_some()
    }
}

/// Releases of a project that load one major of CUDA's libraries, and bring no copy.
#[derive(Debug, Deserialize)]
pub struct CudaUser {
    pub project: PackageName,
    pub versions: VersionSpecifiers,
    pub cuda: u32,
}

impl CudaUser {
    /// The rows of `cuda_users.csv` and the frameworks' `releases`, by project, oldest first.
    pub fn all() -> &'static [Self] {
        static TABLE: LazyLock<Vec<CudaUser>> = LazyLock::new(|| {
            let mut rows = load(include_str!("tables/cuda_users.csv"));
            for spec in Framework::all().map(Framework::spec) {
                rows.extend(spec.releases.iter().map(|releases| CudaUser {
                    project: spec.project.for_cuda(releases.cuda).parse().expect("a test reads every row"),
                    versions: releases.versions(),
                    cuda: releases.cuda,
                }));
            }
            rows
        });
        &TABLE
    }

    pub fn rows(project: &str) -> impl Iterator<Item = &'static Self> {
        Self::all().iter().filter(move |row| row.project.as_ref() == project)
    }

    pub fn of(project: &str, version: &Version) -> Option<&'static Self> {
        Self::rows(project).find(|row| row.versions.contains(&release_of(version)))
    }

    pub fn for_cuda(project: &str, major: u32) -> Option<&'static Self> {
        Self::rows(project).find(|row| row.cuda == major)
    }
}

/// The CUDA major in a word such as `cu12`, `cu118`, `cuda12x` or `cuda120`.
pub fn cuda_in_word(word: &str) -> Option<u32> {
    let digits = word.strip_prefix("cuda").or(word.strip_prefix("cu"))?.trim_end_matches('x');
    if !matches!(digits.len(), 2 | 3) || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    digits[..2].parse().ok().filter(|major| (10..20).contains(major))
}

/// The CUDA major in a name such as `cudf-cu12` or `jax-cuda12-plugin`.
pub fn cuda_in_name(project: &str) -> Option<u32> {
    project.split('-').skip(1).find_map(cuda_in_word)
}

/// Whether a package is one of CUDA's own libraries or comes with them, so that it runs beside any toolkit.
pub fn brings_its_cuda(project: &str) -> bool {
    let is_library = project.starts_with("nvidia-") && !project.contains("-cuda1");
    is_library || project.starts_with("jax-cuda")
}

/// `2.9.1` for `2.9.1+cu126` and for `2.9.1a0`.
pub fn release_of(version: &Version) -> Version {
    Version::new(version.release())
}

/// Whether some release meets both.
pub fn overlap(a: &VersionSpecifiers, b: &VersionSpecifiers) -> bool {
    !release_specifiers_to_ranges(a.clone()).is_disjoint(&release_specifiers_to_ranges(b.clone()))
}

pub fn upper_bound(versions: &VersionSpecifiers) -> Option<&VersionSpecifier> {
    versions.iter().find(|specifier| *specifier.operator() == Operator::LessThan)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_states_its_cuda_in_many_spellings() {
        for (name, major) in [
            ("cudf-cu12", Some(12)),
            ("cupy-cuda13x", Some(13)),
            ("cupy-cuda117", Some(11)),
            ("spconv-cu118", Some(11)),
            ("nvidia-dali-cuda120", Some(12)),
            ("tensorrt-cu12-libs", Some(12)),
            ("numba-cuda", None),
            ("cuda-python", None),
            ("scikit-cu2", None),
            ("lib-cuda2024", None),
        ] {
            assert_eq!(cuda_in_name(name), major, "{name}");
        }
    }

    #[test]
    fn no_release_is_in_two_rows() {
        let companions = Companion::all().iter().map(|row| (&row.project, &row.versions));
        let rows: Vec<_> = companions.chain(CudaUser::all().iter().map(|row| (&row.project, &row.versions))).collect();
        for (position, (project, versions)) in rows.iter().enumerate() {
            let mut earlier = rows[..position].iter().filter(|(other, _)| other == project);
            assert!(earlier.all(|(_, other)| !overlap(other, versions)), "{project}{versions}");
        }
    }
}

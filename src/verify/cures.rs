//! Says what is wrong with a package of an image, and which change to its recipe cures that.
//!
//! The recipe is the YAML description that the image was built from. Where there is one answer, the
//! fix quotes it as a line of YAML.

use std::collections::BTreeSet;

use pep440_rs::{Version, VersionSpecifier};

use super::packages::TargetGpu;
use super::runner::ProbeRunner;
use crate::audit::{AuditedPackage, CudaLibrary, Fault, PackageKind, PythonDistribution};
use crate::model::facts::{Distro, Framework, SystemLibrary, TorchCompanion, release_of};
use crate::model::{Cause, Finding, file_name, join_words, pluralize};
use crate::plan::dockerfile::syntax::shell_quote;
use crate::plan::lock::LockedConda;
use crate::recipe::Recipe;

/// The start of a missing library's name, and the line of a recipe that installs it.
const LINES_FOR_LIBRARIES: [(&str, &str); 6] = [
    ("libavcodec.", "apt: [ffmpeg]"),
    ("libavutil.", "apt: [ffmpeg]"),
    ("libc10.", "frameworks: [torch]"),
    ("libnccl.", "nccl: latest"),
    ("libnvinfer.", "tensorrt: latest"),
    ("libtorch.", "frameworks: [torch]"),
];

/// Something that is wrong with one package.
pub struct PackageProblem {
    /// The name under which a recipe waives the problem.
    pub package: String,
    pub cause: Cause,
    /// A sentence that starts with the package.
    pub message: String,
    pub fix: String,
    /// The lines of a program's output that show the problem.
    pub output: Vec<String>,
}

impl PackageProblem {
    pub fn into_note(self) -> Finding {
        Finding::note(self.cause, self.message).with_fix(self.fix)
    }
}

/// What is known about an image that decides which fix is right.
pub struct Cures<'a> {
    recipe: Option<&'a Recipe>,
    conda: Option<&'a LockedConda>,
    os: Option<&'static Distro>,
    toolkit_major: Option<u32>,
    distributions: &'a [PythonDistribution],
}

impl<'a> Cures<'a> {
    pub fn new(runner: &'a ProbeRunner, distributions: &'a [PythonDistribution]) -> Self {
        let toolkit = runner.inventory.toolkits.first();
        Self {
            recipe: runner.recipe.as_ref(),
            conda: runner.lock.as_ref().and_then(|lock| lock.conda.as_ref()),
            os: runner.inventory.os,
            toolkit_major: toolkit.and_then(|toolkit| Some(toolkit.version.as_ref()?.major())),
            distributions,
        }
    }

    pub fn for_fault(&self, package: &AuditedPackage, fault: &Fault) -> PackageProblem {
        let (cause, complaint, fix) = match fault {
            Fault::MissingCuda(names) | Fault::MissingLibraries(names) => {
                let (cause, fix) = self.for_libraries(&package.name, package.kind, names);
                let names = join_words(names, "and");
                (cause, format!("needs {names}, which the image lacks"), fix)
            }
            Fault::UnreachableCuda { path } => (
                Cause::CudaLibraryMissing,
                format!(
                    "opens {}, and does not look where it is: {path}",
                    file_name(path)
                ),
                self.add_lines(&[step_to_register(path)]),
            ),
            Fault::MissingVersion { library, version } => {
                let is_from_os = ["GLIBC", "CXXABI", "GCC_", "GOMP_"]
                    .iter()
                    .any(|it| version.starts_with(it));
                let (cause, fix) = if is_from_os {
                    (
                        Cause::GlibcTooOld,
                        "set a newer `os`, or use a build for this one".into(),
                    )
                } else {
                    (
                        Cause::SymbolMissing,
                        format!("install the {library} that it was built with"),
                    )
                };
                (
                    cause,
                    format!("needs {version} of {library}, and the image's is older"),
                    fix,
                )
            }
            Fault::MissingSymbols {
                file,
                symbols,
                linked,
            } => {
                let count = pluralize(symbols.len(), "symbol");
                let first = symbols.first().map_or("", String::as_str);
                let complaint = format!(
                    "cannot load {file}: nothing defines {count} that it needs, such as {first}"
                );
                (
                    Cause::SymbolMissing,
                    complaint,
                    self.for_symbols(package, linked, first),
                )
            }
        };
        problem(package, cause, &complaint, fix)
    }

    pub fn for_missing_kernels(
        &self,
        package: &AuditedPackage,
        gpus: &[&TargetGpu],
    ) -> PackageProblem {
        let complaint = format!(
            "has code for {}, and none for {}",
            join_words(&package.gpu_code, "and"),
            join_words(gpus.iter().map(|gpu| &gpu.name), "or")
        );
        let name = &package.name;
        let is_extension = self.recipe.is_some_and(|recipe| {
            (recipe.extensions.iter())
                .any(|it| it.name.as_ref() == name && it.needs_compiling() && it.wheels.is_none())
        });
        let has_targets = self
            .recipe
            .is_some_and(|recipe| recipe.gpus().next().is_some());
        let is_compiled_here = is_extension || package.kind != PackageKind::Python;
        let fix = if self.is_from_conda(package) {
            "choose a version or a build under `conda` that has such code".into()
        } else if !has_targets && (is_compiled_here || Framework::of_wheel(name).is_some()) {
            let archs = BTreeSet::from_iter(gpus.iter().map(|gpu| gpu.sm.to_string()));
            self.add_lines(&[list_line("targets", archs)])
        } else if is_compiled_here {
            "compile it for $CUDAARCHS or $TORCH_CUDA_ARCH_LIST, which follow the recipe's `archs` or \
             `targets`"
                .into()
        } else if Framework::of_wheel(name).is_some() {
            format!(
                "remove the version of {name} from the recipe, so that cudabox chooses a build that fits"
            )
        } else {
            format!(
                "choose a release that has such code, or compile it with `pip: [{{name: {name}, from: source}}]`"
            )
        };
        problem(package, Cause::NoKernelImage, &complaint, fix)
    }

    /// Returns a warning if the package finds its CUDA libraries only after another has loaded them.
    pub fn for_unreachable_libraries(&self, package: &AuditedPackage) -> Option<Finding> {
        let paths = &package.unreachable_libraries;
        let message = format!(
            "{} opens {} by name, which works only after another package has loaded it",
            package.label(),
            file_name(paths.first()?)
        );
        let fix = self.add_lines(&[step_to_register(&paths[0])]);
        Some(Finding::warning(Cause::CudaLibraryMissing, message).with_fix(fix))
    }

    /// Returns the cause and the fix for a package that lacks the libraries `names`.
    pub fn for_libraries(
        &self,
        package: &str,
        kind: PackageKind,
        names: &[String],
    ) -> (Cause, String) {
        let (cuda, others): (Vec<_>, Vec<_>) = names
            .iter()
            .partition(|name| CudaLibrary::of(name).is_some());
        let mut lines = self.lines_for_cuda(package, kind, &cuda);
        let mut apt = BTreeSet::new();
        let mut unknown = Vec::new();
        for name in &others {
            let line = LINES_FOR_LIBRARIES
                .iter()
                .find(|(start, _)| name.starts_with(start));
            match (SystemLibrary::find(name).zip(self.os), line) {
                (Some((library, os)), _) => drop(apt.insert(library.package(os))),
                (None, Some((_, line))) => lines.push(line.to_string()),
                (None, None) => unknown.push(name),
            }
        }
        if !apt.is_empty() {
            lines.push(list_line("apt", apt));
        }
        lines.dedup();

        let mut fixes = Vec::from_iter((!lines.is_empty()).then(|| self.add_lines(&lines)));
        if !unknown.is_empty() {
            let names = join_words(unknown, "and");
            fixes.push(format!(
                "install {names}, with `apt` if a package has it, or else with a step"
            ));
        }
        let fix = fixes.join("; also ");
        let is_cudnn = |name: &&String| name.starts_with("libcudnn");
        let cause = match (cuda.is_empty(), cuda.iter().all(is_cudnn)) {
            (true, _) => Cause::SystemLibraryMissing,
            (false, true) => Cause::CudnnMissing,
            (false, false) => Cause::CudaLibraryMissing,
        };
        (cause, fix)
    }

    /// Returns the fix for a package that imports `module` without requiring it.
    pub fn for_module(&self, module: &str) -> String {
        match module {
            // Both came with every Python environment before 3.12.
            "setuptools" | "distutils" => self.add_lines(&["pip: [setuptools]".into()]),
            "pkg_resources" => self.add_lines(&["pip: [\"setuptools<81\"]".into()]),
            _ => format!("add the package that has the module `{module}` under `pip`"),
        }
    }

    /// Returns the fix for a package whose `modules` fail to import for an unknown reason.
    pub fn for_import(&self, package: &str, modules: &[String]) -> String {
        match self.line_for_torch_companion(package) {
            Some(line) => self.add_lines(&[line]),
            None => format!(
                "`python -c 'import {}'` in `cudabox shell` shows more",
                modules.join(", ")
            ),
        }
    }

    /// Returns the lines of a recipe that give a package the core CUDA libraries `names`.
    fn lines_for_cuda(&self, package: &str, kind: PackageKind, names: &[&String]) -> Vec<String> {
        if names.is_empty() {
            return Vec::new();
        }
        // A package for another CUDA was also built for another torch, so its libraries would not help.
        if let Some(line) = self.line_for_torch_companion(package) {
            return vec![line];
        }
        let libraries = names.iter().filter_map(|name| CudaLibrary::of(name));
        let (cudnn, others): (Vec<_>, Vec<_>) =
            libraries.partition(|(library, _)| library.is_cudnn());
        let mut lines = Vec::from_iter(cudnn.first().map(|(_, major)| format!("cudnn: {major}")));
        let named_major = names.iter().find_map(|name| CudaLibrary::cuda_major(name));
        let Some(major) = named_major
            .or(self.toolkit_major)
            .filter(|_| !others.is_empty())
        else {
            return lines;
        };

        let has_libraries = self
            .recipe
            .is_none_or(|it| it.cuda.profile.has_libraries() || it.has_cuda_from_base());
        lines.push(if Some(major) == self.toolkit_major && !has_libraries {
            "cuda: {profile: devel}".into()
        } else if kind == PackageKind::Python {
            let wheel = |(library, own_major): &(&CudaLibrary, u32)| match major {
                ..13 => format!("{}-cu{major}", library.wheel),
                // From CUDA 13 on, the wheels have no suffix, and are numbered as their libraries.
                _ => format!("{}=={own_major}.*", library.wheel),
            };
            list_line("pip", others.iter().map(wheel))
        } else {
            format!("cuda: {{version: {major}}}")
        });
        lines
    }

    /// Returns the fix for a package that needs `symbol`, and links against the packages `linked`.
    fn for_symbols(&self, package: &AuditedPackage, linked: &[String], symbol: &str) -> String {
        let name = &package.name;
        if self.is_from_conda(package) {
            return "a library may be newer than the one that it was built with: set \
                    `conda.exclude-newer` to a date near its release"
                .into();
        }
        if let Some(line) = self.line_for_torch_companion(name) {
            return self.add_lines(&[line]);
        }
        if package.kind != PackageKind::Python {
            return "build it against the same libraries as the image has".into();
        }
        // The wheel `nvidia-nccl-cu12` has the symbols that start with `nccl`.
        let has_symbol = |other: &&String| {
            let library = other
                .strip_prefix("nvidia-")
                .and_then(|rest| rest.split('-').next());
            library.is_some_and(|library| {
                symbol
                    .to_lowercase()
                    .trim_start_matches('_')
                    .starts_with(library)
            })
        };
        let framework = linked
            .iter()
            .find(|other| Framework::of_wheel(other).is_some());
        match (linked.iter().find(has_symbol), framework) {
            (None, Some(framework)) => format!(
                "it was built for another {framework}: choose its release for {}, or compile it with \
                 `pip: [{{name: {name}, from: source}}]`",
                self.label(framework)
            ),
            (provider, _) => {
                let providers = linked
                    .iter()
                    .filter(|other| provider.is_none_or(|it| it == *other));
                format!(
                    "it was built for another release of {}: install the one that it requires",
                    join_words(providers.map(|other| self.label(other)), "or")
                )
            }
        }
    }

    /// Returns the line that asks for the release of `package` that was built for the image's torch,
    /// if the tables know one and it is not the installed one.
    fn line_for_torch_companion(&self, package: &str) -> Option<String> {
        let version_of = |name| {
            Some(release_of(
                &self.distribution(name)?.version.parse::<Version>().ok()?,
            ))
        };
        let torch = VersionSpecifier::equals_version(version_of("torch")?).into();
        let companion = TorchCompanion::newest_for(&package.parse().ok()?, &torch)?;
        let versions = if companion.is_numbered_as_torch() {
            &torch
        } else {
            &companion.versions
        };
        let requirement = format!("\"{package}{}\"", versions.to_string().replace(' ', ""));
        (!versions.contains(&version_of(package)?)).then(|| list_line("pip", [requirement]))
    }

    fn is_from_conda(&self, package: &AuditedPackage) -> bool {
        let locked = self.conda.iter().flat_map(|conda| &conda.packages);
        let mut provided = locked.flat_map(|locked| locked.provides.keys());
        package.kind == PackageKind::Conda || provided.any(|name| name.as_ref() == package.name)
    }

    fn add_lines(&self, lines: &[String]) -> String {
        let lines = join_words(lines.iter().map(|line| format!("`{line}`")), "and");
        if self.recipe.is_some() {
            format!("put {lines} in the recipe")
        } else {
            format!("put {lines} in a recipe that has this image as its `base`")
        }
    }

    fn distribution(&self, name: &str) -> Option<&PythonDistribution> {
        self.distributions.iter().find(|it| it.name == name)
    }

    fn label(&self, name: &str) -> String {
        self.distribution(name)
            .map_or(name.into(), PythonDistribution::label)
    }
}

fn problem(package: &AuditedPackage, cause: Cause, complaint: &str, fix: String) -> PackageProblem {
    PackageProblem {
        package: package.name.clone(),
        cause,
        message: format!("{} {complaint}", package.label()),
        fix,
        output: Vec::new(),
    }
}

/// Returns the line of a recipe that lets the loader find the library at `path`, after all others.
fn step_to_register(path: &str) -> String {
    let folder = path.trim_end_matches(file_name(path)).trim_end_matches('/');
    let folder = shell_quote(folder);
    let command = format!("echo {folder} >> /etc/ld.so.conf.d/zz-added.conf && ldconfig");
    format!("steps: [{{run: {}}}]", serde_json::Value::from(command))
}

fn list_line(key: &str, items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    format!("{key}: [{}]", items.join(", "))
}

#[cfg(test)]
#[path = "cures_tests.rs"]
mod tests;

//! Converts the apt commands in a `RUN` instruction to the recipe's `apt` and related keys.
//!
//! A recipe is the YAML file from which cudabox builds an image. A stage is a `FROM` and the
//! instructions after it. A step is a command, copy or download in the recipe's `steps` list. A
//! CUDA series is a major and minor version, such as 12.9.

use serde_json::json;

use super::packages::recipe_accepts;
use super::pitfalls;
use super::run::{Disposition, RunState};
use super::stage::DockerfileStage;
use crate::model::pattern;
use crate::model::version::CudaVersion;

impl DockerfileStage {
    /// Imports an apt command. `words` are the arguments of `apt` or `apt-get`.
    pub fn import_apt(&mut self, words: &[String], state: &RunState) -> Disposition {
        match parse_apt_command(words) {
            Some(("update", _)) if self.history.has_changed_apt_state => Disposition::ShellSetup,
            Some(("update", names)) if names.is_empty() => Disposition::Dropped,
            Some(("clean" | "autoclean" | "autoremove", names)) if names.is_empty() => {
                // `state.kept` holds the earlier commands of this `RUN` that stay in the step.
                if state.kept.is_empty() && !self.history.has_changed_apt_state {
                    Disposition::Dropped
                } else {
                    Disposition::Cleanup
                }
            }
            Some(("upgrade" | "dist-upgrade" | "full-upgrade", _)) => {
                self.draft.note_omission(format!(
                    "line {}: apt's upgrade, which would undo the lock",
                    state.line
                ));
                Disposition::Dropped
            }
            Some(("install", names)) if !self.history.has_changed_apt_state => {
                self.import_apt_install(names, words, state.line);
                Disposition::Dropped
            }
            // An earlier step changed apt's sources or packages, so this command stays a step. If
            // it installs a Python, the recipe gets a Python of the same version for later
            // commands.
            Some(("install", names)) => {
                for name in names {
                    self.packages.record_python_package(name);
                }
                Disposition::Kept
            }
            _ => Disposition::Kept,
        }
    }

    /// Adds the packages of an `apt install` to the stage. `words` are all of its arguments.
    fn import_apt_install(&mut self, mut names: Vec<&str>, words: &[String], line: usize) {
        if self.base.as_ref().is_some_and(|base| !base.is_for_cuda()) {
            self.infer_cuda_from_packages(&mut names);
        }
        names.retain(|name| pitfalls::check_package(name, line, &mut self.draft));
        // Without an option such as `--no-install-recommends`, pip also brings a compiler.
        if names.contains(&"python3-pip")
            && !words
                .iter()
                .any(|word| word.to_lowercase().contains("recommends"))
        {
            self.packages.pip_with_recommends_line = Some(line);
        }

        for name in names {
            let python_before = self.packages.python.clone();
            if self.installs_base_toolkit(name) {
                self.packages.wants_nvcc = true;
            } else {
                self.packages.add_apt_package(name, line);
            }
            if let Some(earlier) = python_before
                && Some(&earlier) != self.packages.python.as_ref()
            {
                self.draft.note_guess(format!(
                    "line {line}: {name} replaces Python {earlier}, since an image has one"
                ));
            }
        }
    }

    /// Infers the CUDA version from the installed packages, for a base image that has no CUDA.
    fn infer_cuda_from_packages(&mut self, packages: &mut Vec<&str>) {
        self.packages.has_distro_toolkit |= packages.contains(&"nvidia-cuda-toolkit");
        packages.retain(|name| *name != "nvidia-cuda-toolkit");
        // Captures the series in a package name, such as `12-9` in `libcublas-dev-12-9`.
        let nvidia_package = pattern!(r"\A(?:cuda|libcu|libnpp|libnv)[a-z-]*-(\d\d-\d)(?:=|\z)");
        let series = packages.iter().find_map(|name| {
            CudaVersion::parse_prefix(&nvidia_package.value(name)?.replace('-', "."))
        });
        if let Some(base) = self.base.as_mut().filter(|base| base.cuda.is_none()) {
            base.cuda = series;
        }
    }

    /// Returns whether `package` installs nvcc for the base image's own CUDA series.
    fn installs_base_toolkit(&self, package: &str) -> bool {
        // Captures `12-9` in a name such as `cuda-toolkit-12-9` or `cuda-nvcc-12-9`.
        let series =
            pattern!(r"^cuda-(?:toolkit|nvcc|compiler|minimal-build)-(\d+-\d)").value(package);
        let base_cuda = self.base.as_ref().and_then(|base| base.cuda.as_ref());
        series.zip(base_cuda).is_some_and(|(series, base_cuda)| {
            series.replace('-', ".") == base_cuda.series().to_string()
        })
    }
}

/// Splits apt's arguments into the subcommand and the packages. Returns `None` if an option could
/// change what is installed, or if a recipe cannot list the packages.
fn parse_apt_command(words: &[String]) -> Option<(&str, Vec<&str>)> {
    // Matches the options that can be ignored, such as `-y` and `--no-install-recommends`.
    let harmless_option = pattern!(
        r"^-[yqfV]+$|^--(yes|assume-yes|quiet|fix-missing|no-upgrade|force-yes|purge|(no-)?install-(recommends|suggests))$",
        r"^--allow-(downgrades|change-held-packages|unauthenticated|releaseinfo-change)$"
    );
    let mut positional = Vec::new();
    let mut words = words.iter().map(String::as_str);
    while let Some(word) = words.next() {
        match word {
            // `-o` and the configuration setting after it are skipped.
            "-o" => drop(words.next()),
            _ if harmless_option.is_match(word) => {}
            _ => positional.push(word),
        }
    }
    let (verb, names) = positional.split_first()?;
    // A trailing `-` asks apt to remove the package.
    let is_name = |name: &&str| !name.ends_with('-') && !name.ends_with(".deb");
    if !names.iter().all(is_name) || !recipe_accepts("apt", &json!(names)) {
        return None;
    }
    Some((*verb, names.to_vec()))
}

//! The commands of a `RUN` that call apt.

use serde_json::json;

use super::faults;
use super::packages::takes;
use super::run::{Chain, Fate};
use super::stage::Stage;
use crate::model::pattern;
use crate::model::version::CudaVersion;

impl Stage {
    /// What follows `apt` or `apt-get`.
    pub fn apt(&mut self, words: &[String], chain: &Chain) -> Fate {
        match apt_command(words) {
            Some(("update", _)) if self.past.steers_apt => Fate::Prepares,
            Some(("update", names)) if names.is_empty() => Fate::Gone,
            Some(("clean" | "autoclean" | "autoremove", names)) if names.is_empty() => {
                if chain.kept.is_empty() && !self.past.steers_apt { Fate::Gone } else { Fate::Tidies }
            }
            Some(("upgrade" | "dist-upgrade" | "full-upgrade", _)) => {
                self.draft.not_carried(format!("line {}: apt's upgrade, which would undo the lock", chain.line));
                Fate::Gone
            }
            Some(("install", mut names)) if !self.past.steers_apt => {
                let lacks_cuda = self.base.as_ref().is_some_and(|base| !base.is_for_cuda());
                if lacks_cuda {
                    self.take_cuda_of(&mut names);
                }
                names.retain(|name| faults::keeps_package(name, chain.line, &mut self.draft));
                if names.contains(&"python3-pip")
                    && !words.iter().any(|word| word.to_lowercase().contains("recommends"))
                {
                    self.packages.pip_recommends = Some(chain.line);
                }
                for name in names {
                    let python = self.packages.python.clone();
                    if self.is_own_toolkit(name) {
                        self.packages.wants_nvcc = true;
                    } else {
                        self.packages.install(name, chain.line);
                    }
                    if let Some(earlier) = python.filter(|earlier| Some(earlier) != self.packages.python.as_ref()) {
                        let line = chain.line;
                        self.draft
                            .guessed(format!("line {line}: {name} replaces Python {earlier}, since an image has one"));
                    }
                }
                Fate::Gone
            }
            // The step installs the distro's Python, and later commands get the recipe's of the same version.
            Some(("install", names)) => {
                names.iter().for_each(|name| _ = self.packages.takes_as_python(name));
                Fate::Kept
            }
            _ => Fate::Kept,
        }
    }

    /// On a base without CUDA, these packages say which CUDA the image has.
    fn take_cuda_of(&mut self, packages: &mut Vec<&str>) {
        self.packages.has_distros_toolkit |= packages.contains(&"nvidia-cuda-toolkit");
        packages.retain(|name| *name != "nvidia-cuda-toolkit");
        let of_nvidia = pattern!(r"\A(?:cuda|libcu|libnpp|libnv)[a-z-]*-(\d\d-\d)(?:=|\z)");
        let series = packages.iter().find_map(|name| CudaVersion::leading(&of_nvidia.value(name)?.replace('-', ".")));
        if let Some(base) = self.base.as_mut().filter(|base| base.cuda.is_none()) {
            base.cuda = series;
        }
    }

    fn is_own_toolkit(&self, package: &str) -> bool {
        let series = pattern!(r"^cuda-(?:toolkit|nvcc|compiler|minimal-build)-(\d+-\d)").value(package);
        let own = self.base.as_ref().and_then(|base| base.cuda.as_ref());
        series.zip(own).is_some_and(|(series, own)| series.replace('-', ".") == own.series().to_string())
    }
}

/// What follows `apt-get`: its verb and its packages, if its options change nothing that is installed.
fn apt_command(words: &[String]) -> Option<(&str, Vec<&str>)> {
    let harmless = pattern!(
        r"^-[yqfV]+$|^--(yes|assume-yes|quiet|fix-missing|no-upgrade|force-yes|purge|(no-)?install-(recommends|suggests))$",
        r"^--allow-(downgrades|change-held-packages|unauthenticated|releaseinfo-change)$"
    );
    let (mut plain, mut words) = (Vec::new(), words.iter().map(String::as_str));
    while let Some(word) = words.next() {
        match word {
            "-o" => drop(words.next()),
            _ if harmless.is_in(word) => {}
            _ => plain.push(word),
        }
    }
    let (verb, names) = plain.split_first()?;
    // A name that ends with `-` is removed.
    let is_name = |name: &&str| !name.ends_with('-') && !name.ends_with(".deb");
    (names.iter().all(is_name) && takes("apt", &json!(names))).then(|| (*verb, names.to_vec()))
}

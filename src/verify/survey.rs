//! What an image has of CUDA, and which GPUs it sees, as `probes/survey.sh` reports it.

use std::collections::BTreeSet;

use super::check::file_name;
use crate::host::docker::{Exec, Sandbox};
use crate::model::facts::{Distro, Framework, Gpu, Sm};
use crate::model::version::CudaVersion;
use crate::model::{Cause, Error, Result, counted};
use crate::recipe::Tool;

#[derive(Debug, Default)]
pub struct Survey {
    pub os: Option<&'static Distro>,
    /// The default comes first.
    pub toolkits: Vec<Toolkit>,
    pub nvcc_on_path: bool,
    /// What `NVCC_PREPEND_FLAGS` and `NVCC_APPEND_FLAGS` add to every compilation.
    pub nvcc_flags: String,
    pub library_path: String,
    /// The toolkit's link-time stand-in for the driver.
    pub stub: Option<String>,
    pub tools: BTreeSet<Tool>,
    pub python: Option<String>,
    pub frameworks: BTreeSet<Framework>,
    /// Empty when the container has no working nvidia-smi.
    pub cards: Vec<Card>,
    pub nodes: usize,
    /// Those that the loader finds by name.
    loadable: Vec<Library>,
}

#[derive(Debug, Default)]
pub struct Toolkit {
    pub is_default: bool,
    pub version: Option<CudaVersion>,
    pub nvcc: Option<String>,
    libraries: Vec<Library>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Library {
    pub name: String,
    /// Where it is, if the loader must be told.
    pub folder: Option<String>,
}

#[derive(Debug)]
pub struct Card {
    pub name: String,
    pub driver: String,
    pub sm: Option<Sm>,
    /// It takes one process at a time.
    pub exclusive: bool,
}

impl Toolkit {
    /// `nvcc` for the default toolkit, and `nvcc-11.8` for another.
    pub fn name_of(&self, check: &str) -> String {
        match &self.version {
            _ if self.is_default => check.into(),
            Some(version) => format!("{check}-{version}"),
            None => format!("{check}-other"),
        }
    }
}

impl Survey {
    pub async fn take(sandbox: &Sandbox<'_>) -> Result<Self> {
        let script = format!("exec 2>/dev/null\n{}", include_str!("probes/survey.sh"));
        let specs = Framework::all().map(Framework::spec);
        let frameworks = specs.map(|spec| format!("{}:{}", spec.name, spec.gpu_build_glob.unwrap_or_default()));
        let ran = sandbox.run(Exec::script(&script, &[]).args(frameworks)).await?;
        if ran.output.lines().last() != Some("end") {
            let fix = "see whether `nvcc --version`, `python3` or `nvidia-smi` hangs in `cudabox shell`";
            return Err(
                Error::refused(Cause::CheckFailed, "the image could not be surveyed", fix).with_output(&ran.output)
            );
        }
        Ok(Self::parse(&ran.output))
    }

    fn parse(text: &str) -> Self {
        let mut survey = Self::default();
        let (mut found, mut os_release, mut stated) = (Vec::new(), String::new(), None);
        for line in text.lines() {
            match line.split('\t').collect::<Vec<_>>()[..] {
                ["env", "CUDA_VERSION", value] => stated = CudaVersion::leading(value),
                ["env", "LD_LIBRARY_PATH", value] => survey.library_path = value.into(),
                ["env", "NVCC_FLAGS", value] => survey.nvcc_flags = value.into(),
                ["os", line] => os_release += &format!("{line}\n"),
                ["nvcc-on-path"] => survey.nvcc_on_path = true,
                ["toolkit", root, nvcc] => {
                    let release = nvcc.strip_prefix("nvcc ");
                    let named = || CudaVersion::leading(file_name(root).strip_prefix("cuda-")?);
                    let version = release.and_then(CudaVersion::leading).or_else(named);
                    found.push(Toolkit {
                        version,
                        nvcc: release.map(|_| format!("{root}/bin/nvcc")),
                        ..Toolkit::default()
                    });
                }
                ["library", folder, name] => {
                    if let Some(toolkit) = found.last_mut() {
                        toolkit.libraries.push(Library { name: name.into(), folder: Some(folder.into()) });
                    }
                }
                ["loadable", _, name] => survey.loadable.push(Library { name: name.into(), folder: None }),
                ["stub", path] => survey.stub = survey.stub.or(Some(path.into())),
                ["tool", name] => survey.tools.extend(name.parse::<Tool>()),
                ["python", path] => survey.python = Some(path.into()),
                ["framework", name] => survey.frameworks.extend(name.parse::<Framework>()),
                ["node", _] => survey.nodes += 1,
                ["card", fields] => survey.cards.extend(Card::parse(fields)),
                _ => {}
            }
        }
        survey.os = Distro::of_os_release(&os_release);
        survey.settle(found, stated);
        survey
    }

    /// Keeps one toolkit of each release, and none that is only an empty folder.
    fn settle(&mut self, mut found: Vec<Toolkit>, stated: Option<CudaVersion>) {
        found.retain(|toolkit| toolkit.nvcc.is_some() || self.library("cudart", toolkit).is_some());
        if found.is_empty() && !self.loadable.is_empty() {
            found.push(Toolkit::default());
        }
        for mut toolkit in found {
            let of_runtime = || {
                let names = toolkit.libraries.iter().chain(&self.loadable);
                names.filter_map(|library| CudaVersion::leading(library.name.strip_prefix("libcudart.so.")?)).max()
            };
            let version = toolkit.version.clone().or_else(|| stated.clone()).or_else(of_runtime);
            toolkit.version = version.map(|version| version.series());
            toolkit.is_default = self.toolkits.is_empty();
            if self.toolkits.iter().all(|kept| kept.version != toolkit.version) {
                self.toolkits.push(toolkit);
            }
        }
    }

    /// The library that goes with a toolkit: for the default as the loader finds it, and for another its own.
    pub fn library(&self, stem: &str, toolkit: &Toolkit) -> Option<Library> {
        // cuDNN and NCCL have majors of their own.
        let major = toolkit.version.as_ref().filter(|_| ["cudart", "cublas"].contains(&stem)).map(CudaVersion::major);
        let start = format!("lib{stem}.so.");
        let best = |libraries: &[Library]| {
            let ranked = libraries.iter().filter_map(|library| {
                let version = crate::model::version::leading_numbers(library.name.strip_prefix(&start)?);
                let own = *version.first().filter(|own| major.is_none_or(|major| major == **own))?;
                // Programs ask for the shortest name.
                Some(((std::cmp::Reverse(own), version.len()), library))
            });
            ranked.min_by_key(|(rank, _)| *rank).map(|(_, library)| library.clone())
        };
        let (loadable, own) = (best(&self.loadable), best(&toolkit.libraries));
        if toolkit.is_default { loadable.or(own) } else { own.or(loadable) }
    }

    /// nvprof refuses capability 8.0 and later.
    pub fn outgrew_nvprof(&self) -> bool {
        self.cards.iter().any(|card| card.sm >= Some(Sm(80)))
    }

    pub fn describe_gpus(&self) -> String {
        match &self.cards[..] {
            [] => "a GPU".into(),
            [card] => format!("{} (driver {})", card.name, card.driver),
            [card, ..] => format!("{} (driver {})", counted(self.cards.len(), "GPU"), card.driver),
        }
    }
}

impl Card {
    fn parse(fields: &str) -> Option<Self> {
        let mut fields = fields.split(", ");
        let (name, mode, driver) = (fields.next()?, fields.next()?, fields.next()?);
        let sm = fields.next().and_then(|text| text.parse().ok()).or_else(|| Some(Gpu::matching(name).first()?.sm));
        Some(Self { name: name.into(), driver: driver.into(), sm, exclusive: mode.starts_with("Exclusive") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey(text: &str) -> Survey {
        Survey::parse(&text.replace('|', "\t"))
    }

    fn library(name: &str, folder: Option<&str>) -> Option<Library> {
        Some(Library { name: name.into(), folder: folder.map(String::from) })
    }

    #[test]
    fn each_toolkit_is_listed_once_and_has_its_own_libraries() {
        let survey = survey(
            "toolkit|/usr/local/cuda-12.9|nvcc 12.9\ntoolkit|/usr/local/cuda-12.9|nvcc 12.9\n\
             toolkit|/usr/local/cuda-11.8|nvcc 11.8\nlibrary|/old|libcublas.so.11.11.3.6\nlibrary|/old|libcublas.so.11\n\
             toolkit|/usr/local/cuda-13.0|\n\
             loadable|/new|libcublas.so.12\nloadable|/old|libcublas.so.11\n\
             loadable|/lib|libcudnn.so.8\nloadable|/lib|libcudnn.so.9",
        );
        let [new, old] = &survey.toolkits[..] else { panic!("{:?}", survey.toolkits) };
        assert_eq!([new.name_of("nvcc"), old.name_of("nvcc")], ["nvcc", "nvcc-11.8"]);
        assert_eq!(survey.library("cublas", new), library("libcublas.so.12", None));
        assert_eq!(survey.library("cublas", old), library("libcublas.so.11", Some("/old")));
        assert_eq!(survey.library("cudnn", new), library("libcudnn.so.9", None));
        assert_eq!(survey.library("nccl", new), None);
    }

    #[test]
    fn a_runtime_without_a_toolkit_folder_is_known_by_its_library() {
        let survey = survey("loadable|/lib|libcudart.so.11.0\nloadable|/lib|libcudart.so.11.8.89");
        assert_eq!(survey.toolkits[0].version, "11.8".parse().ok());
        assert_eq!(survey.library("cudart", &survey.toolkits[0]), library("libcudart.so.11.0", None));
    }

    #[test]
    fn a_card_that_an_old_driver_cannot_describe_is_looked_up() {
        let survey = survey("card|Tesla T4, Exclusive_Process, 470.256.02\ncard|NVIDIA H200, Default, 580.1, 9.0");
        let cards: Vec<_> = survey.cards.iter().map(|card| (card.sm, card.exclusive)).collect();
        assert_eq!(cards, [(Some(Sm(75)), true), (Some(Sm(90)), false)]);
    }

    proptest::proptest! {
        #![proptest_config(crate::tests::seeded(256))]
        #[test]
        fn any_report_gives_one_default_and_distinct_names(
            lines in proptest::collection::vec(
                "(toolkit\\|/cuda(-1[12]\\.[0-2])?\\|(nvcc (1[12]\\.[0-2])?)?|(library|loadable)\\|/l\\|libcudart\\.so\\.[0-2.]{0,5}|.{0,9})",
                0..9,
            )
        ) {
            let toolkits = survey(&lines.join("\n")).toolkits;
            let names: BTreeSet<_> = toolkits.iter().map(|toolkit| toolkit.name_of("hello")).collect();
            assert_eq!(names.len(), toolkits.len());
            assert_eq!(names.contains("hello"), !toolkits.is_empty());
        }
    }
}

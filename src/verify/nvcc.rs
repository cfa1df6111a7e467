//! Compiles the probes: with the image's own nvcc, or with that of a sibling image.

use std::collections::BTreeSet;

use super::bench::{Bench, FOLDER};
use super::check::{Check, file_name, last_line};
use super::survey::Toolkit;
use crate::host::docker::{Engine, Entry, Exec, Ran};
use crate::model::facts::{Distro, Sm};
use crate::model::version::CudaVersion;
use crate::model::{Cause, Error, ImageRef, Result, listed};
use crate::recipe::Tool;

/// The compiled probes in the sandbox, or why there are none.
pub type Probes = Result<Programs, String>;

#[derive(Clone)]
pub struct Programs {
    pub plain: String,
    /// Compiled with `-g -G`, if cuda-gdb will want it.
    pub debug: Option<String>,
}

impl Programs {
    fn wanted(bench: &Bench, toolkit: &Toolkit) -> Self {
        let plain = format!("{FOLDER}/{}", toolkit.name_of("probe"));
        let debugged = toolkit.is_default && bench.has_gpu && bench.tools().contains(&Tool::CudaGdb);
        Self { debug: debugged.then(|| format!("{plain}-debug")), plain }
    }

    fn each(&self) -> impl Iterator<Item = (&String, &'static [&'static str])> {
        [(&self.plain, &[][..])].into_iter().chain(self.debug.iter().map(|path| (path, &["-g", "-G"][..])))
    }
}

/// Compiles in `workshop` for the GPUs of `bench`. Gives the run that failed, if one did.
async fn compile(workshop: &Bench<'_>, nvcc: &str, programs: &Programs, bench: &Bench<'_>) -> Result<Option<Ran>> {
    let mut code = Vec::new();
    if bench.has_gpu && !names_architecture(&workshop.survey.nvcc_flags) {
        let known = workshop.sandbox.run(Exec::new([nvcc, "--list-gpu-arch"])).await?.output;
        let known = known.lines().filter_map(|line| line.trim().parse().ok()).collect();
        code = code_for(&bench.survey.cards.iter().filter_map(|card| card.sm).collect(), &known);
    }
    let runs = programs.each().map(|(path, flags)| {
        let exec = Exec::new([nvcc, &format!("{FOLDER}/probe.cu"), "-o", path, "-ldl"]);
        workshop.run(exec.args(flags.iter().copied()).args(&code).env("TMPDIR", FOLDER))
    });
    Ok(futures::future::try_join_all(runs).await?.into_iter().find(|ran| !ran.succeeded()))
}

/// An image that chooses its architectures gets just those, as its user's programs would.
fn names_architecture(flags: &str) -> bool {
    let options = ["-arch", "--gpu-architecture", "-gencode", "--generate-code"];
    flags.split([' ', '=']).any(|word| options.contains(&word))
}

/// A cubin for each card, which any driver of the major runs. PTX only for a card newer than nvcc.
fn code_for(cards: &BTreeSet<Sm>, known: &BTreeSet<Sm>) -> Vec<String> {
    let flag = |Sm(sm): &Sm, form: &str| format!("-gencode=arch=compute_{sm},code={form}_{sm}");
    if cards.is_empty() {
        let majors = known.iter().filter(|sm| !known.iter().any(|other| other < sm && other.cubin_runs_on(**sm)));
        return majors.map(|sm| flag(sm, "sm")).chain(known.last().map(|sm| flag(sm, "compute"))).collect();
    }
    let flags = cards.iter().filter_map(|card| {
        let nearest = known.range(..=card).next_back()?;
        Some(flag(nearest, if nearest.cubin_runs_on(*card) { "sm" } else { "compute" }))
    });
    flags.collect::<BTreeSet<_>>().into_iter().collect()
}

/// The `nvcc` check, which needs no GPU.
pub async fn check(bench: &Bench<'_>, toolkit: &Toolkit, nvcc: &str) -> Result<(Check, Probes)> {
    let (name, programs) = (toolkit.name_of("nvcc"), Programs::wanted(bench, toolkit));
    let (failed, linked) = futures::try_join!(compile(bench, nvcc, &programs, bench), link(bench, toolkit, nvcc))?;
    if let Some(ran) = failed {
        return Ok((bench.failure(&name, &ran), Err(format!("`{name}` could not compile the probe"))));
    }
    let check = match linked {
        Err(check) => check,
        Ok(_) if bench.recipe.is_some() && toolkit.is_default && !bench.survey.nvcc_on_path => {
            let fix = "keep `$PATH` in the recipe's `env.PATH`";
            Check::failed(&name, Cause::NvccNotOnPath, &format!("{nvcc} is not on PATH"), fix)
        }
        Ok(libraries) => {
            let release = toolkit.version.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
            let against = listed(["the runtime"].into_iter().chain(libraries), "and");
            Check::passed(&name, format!("nvcc{release} compiled a kernel and linked against {against}"))
        }
    };
    Ok((check, Ok(programs)))
}

/// Links against the libraries whose headers are there, and names them.
async fn link(bench: &Bench<'_>, toolkit: &Toolkit, nvcc: &str) -> Result<Result<Vec<&'static str>, Check>> {
    let (name, recipe) = (toolkit.name_of("nvcc"), bench.recipe.as_ref());
    let libraries = [
        ("cuBLAS", "cublas_v2.h", recipe.is_some_and(|recipe| recipe.cuda.profile.has_libraries())),
        ("cuDNN", "cudnn.h", recipe.is_some_and(|recipe| recipe.cudnn.is_some())),
        ("NCCL", "nccl.h", recipe.is_some_and(|recipe| recipe.nccl.is_some())),
    ];
    // The image's cuDNN and NCCL are built for its default toolkit.
    let libraries = &libraries[..if toolkit.is_default { 3 } else { 1 }];
    let switches = libraries.iter().map(|(library, ..)| format!("-DWITH_{}", library.to_uppercase()));
    let base = Exec::new([nvcc, &format!("{FOLDER}/link.cpp")]).args(switches).env("TMPDIR", FOLDER);

    let includes = bench.sandbox.run(base.clone().args(["-M"])).await?;
    if !includes.succeeded() {
        return Ok(Err(bench.failure(&name, &includes)));
    }
    let mut found = Vec::new();
    for (library, header, promised) in libraries {
        if includes.output.split_whitespace().any(|path| file_name(path) == *header) {
            found.push(*library);
        } else if *promised {
            let cause = if *library == "cuDNN" { Cause::CudnnMissing } else { Cause::CudaLibraryMissing };
            return Ok(Err(Check::broken_promise(&name, cause, header)));
        }
    }
    let flags = found.iter().map(|library| format!("-l{}", library.to_lowercase()));
    let ran = bench.run(base.args(["-o", &format!("{FOLDER}/{}", toolkit.name_of("linked"))]).args(flags)).await?;
    Ok(if ran.succeeded() { Ok(found) } else { Err(bench.failure(&name, &ran)) })
}

/// Probes from a sibling image, for a toolkit that has no nvcc while there is a GPU to run them on.
pub async fn borrow(
    bench: &Bench<'_>,
    toolkit: &Toolkit,
    engine: &Engine,
    compiler_image: &impl AsyncFn(&'static Distro, &CudaVersion) -> Result<ImageRef>,
) -> Result<Option<Probes>> {
    if toolkit.nvcc.is_some() || !bench.has_gpu {
        return Ok(None);
    }
    let programs = Programs::wanted(bench, toolkit);
    let compiled = async {
        let cannot = |why: &str| Error::refused(Cause::NotTested, why, "");
        let os = bench.survey.os.ok_or_else(|| cannot("the image's system is not one that cudabox builds on"))?;
        let cuda = toolkit.version.as_ref().ok_or_else(|| cannot("the image's CUDA release is unknown"))?;
        let reference = compiler_image(os, cuda).await?;
        let image = engine.image(&reference).await?.ok_or_else(|| cannot("the compiler's image is gone"))?;
        let workshop = Bench::set_up(engine.sandbox(&image.id, None).await?, bench.terminal, false).await?;
        let nvcc = workshop.survey.toolkits.iter().find_map(|toolkit| toolkit.nvcc.as_ref());
        let nvcc = nvcc.ok_or_else(|| cannot("the compiler's image has no nvcc either"))?;
        if let Some(ran) = compile(&workshop, nvcc, &programs, bench).await? {
            return Err(cannot(&last_line(&ran.output).unwrap_or_else(|| "nvcc failed".into())));
        }
        let mut files = Vec::new();
        for (path, _) in programs.each() {
            files
                .push((path, workshop.sandbox.container.get(path).await?.ok_or_else(|| cannot("nvcc wrote nothing"))?));
        }
        Ok(files)
    };
    match compiled.await {
        Ok(files) => {
            let entries: Vec<_> = files.iter().map(|(path, bytes)| Entry::Program(path, bytes)).collect();
            bench.sandbox.container.put(&entries).await?;
            Ok(Some(Ok(programs.clone())))
        }
        Err(error) => {
            let why = Vec::from_iter([&error.finding.message].into_iter().chain(error.finding.output.last()).cloned());
            Ok(Some(Err(format!("there is no nvcc to compile the probe ({})", why.join(": ")))))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(cards: &[u16], known: &[u16]) -> String {
        let set = |numbers: &[u16]| numbers.iter().copied().map(Sm).collect();
        code_for(&set(cards), &set(known)).join(" ").replace("-gencode=arch=", "")
    }

    #[test]
    fn a_card_gets_a_cubin_unless_nvcc_predates_it() {
        let known = [75, 80, 86, 90];
        assert_eq!(code(&[90], &known), "compute_90,code=sm_90");
        assert_eq!(code(&[86, 89], &known), "compute_86,code=sm_86");
        assert_eq!(code(&[120], &known), "compute_90,code=compute_90");
        assert_eq!(code(&[70], &known), "");
        assert_eq!(
            code(&[], &known),
            "compute_75,code=sm_75 compute_80,code=sm_80 compute_90,code=sm_90 compute_90,code=compute_90"
        );
    }

    #[test]
    fn the_images_own_choice_of_architecture_is_noticed() {
        for flags in ["-arch=sm_100", " -O2 -arch sm_100", "--generate-code=arch=compute_90,code=sm_90"] {
            assert!(names_architecture(flags), "{flags}");
        }
        assert!(!names_architecture("-ccbin /usr/bin/g++-12 -Xcompiler -march=native"));
    }
}

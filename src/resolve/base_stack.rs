//! `from: base`: finds what the base image has, and makes the recipe ask for just that, so that the rules judge it.

use std::borrow::Cow;

use pep440_rs::Version;

use super::wheels::Present;
use super::{base, base_answers};
use crate::formats::wheel::Provided;
use crate::host::Context;
use crate::host::docker::{Exec, ImageId};
use crate::model::facts::{Arch, Framework, TORCH_FAMILY};
use crate::model::version::{CudaVersion, CudnnVersion, Kind, PythonVersion, Version as Dotted};
use crate::model::{Cause, Error, ImageRef, Result};
use crate::plan::layers::VENV_LAYER;
use crate::plan::lock::{BasePins, BaseStack, Lock, LockedBase};
use crate::recipe::Recipe;

pub async fn survey(
    context: &Context,
    recipe: &Recipe,
    previous: Option<&LockedBase>,
    update: bool,
) -> Result<(BaseStack, Present)> {
    let reference = recipe.base_image().expect("`from: base` is refused without an image");
    if Arch::of_this_machine() != Some(recipe.arch) {
        let message =
            format!("`from: base` runs {reference} to see what it has, and this machine is not {}", recipe.arch);
        return Err(Error::refused(Cause::BaseMismatch, message, format!("lock it on an {} machine", recipe.arch)));
    }
    let (locked, _) = base::pin(context, recipe.arch, &reference, previous, update).await?;
    let (_, image) = base::obtain(context, &locked, recipe.arch).await?;
    let found = look_inside(context, &reference, &image.id).await?;
    let record = base_answers::record(context, &reference, &image.id).await?;
    let (stack, present) = read(recipe, &found, record.as_ref()).map_err(|Lack { key, what, fix }| {
        Error::refused(Cause::BaseMismatch, format!("the base {reference} has {what}"), fix)
            .at(recipe.place(&key).or(recipe.place("base")))
    })?;
    if let Some(note) = stack.pins.note() {
        context.terminal.emit(note);
    }
    Ok((stack, present))
}

/// What `base_stack.sh` printed in an image.
pub struct Found(String);

pub async fn look_inside(context: &Context, name: &ImageRef, image: &ImageId) -> Result<Found> {
    let sandbox = context.engine().await?.sandbox(image, None).await?;
    let ran = sandbox.run(Exec::script(include_str!("base_stack.sh"), &[include_str!("base_stack.py")])).await?;
    if !ran.output.ends_with("end: \n") {
        let error = Error::refused(
            Cause::BaseMismatch,
            format!("the base {name} cannot be surveyed"),
            "try it in `cudabox shell`",
        );
        return Err(error.with_output(&ran.output));
    }
    Ok(Found(ran.output))
}

impl Found {
    fn said(&self, label: &'static str) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(move |line| line.strip_prefix(label)?.strip_prefix(": "))
    }

    pub fn has(&self, label: &'static str) -> bool {
        self.said(label).next().is_some()
    }

    fn packages(&self) -> Vec<Provided> {
        self.said("package").filter_map(|json| serde_json::from_str(json).ok()).collect()
    }

    /// Its Python, if that is more than a part of the OS, and pip can add to it.
    pub fn python_with_packages(&self) -> Option<PythonVersion> {
        let has_pip = self.packages().iter().any(|package| package.name.as_ref() == "pip");
        let is_in_use = self.has("venv") || self.has("added");
        self.said("python").find_map(PythonVersion::leading).filter(|_| has_pip && is_in_use)
    }
}

/// A lock that did not use the base's Python has its own copies of the base's packages, which are not worth keeping.
pub fn yielding_to_base<'a>(lock: &'a Lock, present: &Present) -> Cow<'a, Lock> {
    let provided = &present.given.provided;
    if provided.is_empty() || lock.stack.base.as_ref().is_some_and(|base| base.python.is_some()) {
        return Cow::Borrowed(lock);
    }
    let mut lock = lock.clone();
    lock.wheels.retain(|wheel| wheel.layer != VENV_LAYER || provided.iter().all(|package| package.name != wheel.name));
    Cow::Owned(lock)
}

#[derive(Debug)]
struct Lack {
    key: String,
    what: String,
    fix: String,
}

fn lack(key: impl Into<String>, what: impl Into<String>, fix: impl Into<String>) -> Lack {
    Lack { key: key.into(), what: what.into(), fix: fix.into() }
}

/// What was found, if it agrees with what is wanted as far as both go.
fn agreed<K: Kind>(
    key: &str,
    wanted: Option<&Dotted<K>>,
    found: Option<Dotted<K>>,
    install: &str,
) -> Result<Dotted<K>, Lack> {
    match (wanted, found) {
        (_, None) => Err(lack(key, format!("no {}", K::NAME), install)),
        (Some(wanted), Some(found)) if !wanted.covers(&found) && !found.covers(wanted) => {
            Err(lack(key, format!("{} {found}, not {wanted}", K::NAME), format!("set that version, or {install}")))
        }
        (_, Some(found)) => Ok(found),
    }
}

/// `record` is the base's own lock.
fn read(recipe: &Recipe, found: &Found, record: Option<&Lock>) -> Result<(BaseStack, Present), Lack> {
    let said = |label| found.said(label);
    let cuda = |label| said(label).find_map(CudaVersion::leading).map(|version| version.series());
    let (mut stack, mut present) = (BaseStack::default(), Present::default());
    if recipe.has_cuda_from_base() {
        let recorded = record.and_then(|lock| lock.stack.cuda.first());
        // A distro's runtime libraries are among the system's, and leave nothing in the toolkit's home.
        let of_home = cuda("home").filter(|home| recorded.is_some_and(|recorded| home.covers(recorded)));
        let series = cuda("nvcc").or(cuda("runtime")).or(of_home).or(cuda("torch-cuda"));
        let mut stated = recorded.cloned().into_iter().chain(said("stated").filter_map(CudaVersion::leading));
        let exact = stated.find(|it| Some(it.series()) == series);
        let wanted = recipe.cuda.toolkits[0].version.version();
        stack.cuda = Some(agreed("cuda", wanted, exact.or(series), "install it with `from: nvidia`")?);
        if recipe.cuda.profile.has_nvcc() && cuda("nvcc").is_none() {
            let what = format!("no nvcc, which `profile: {}` needs", recipe.cuda.profile);
            return Err(lack("cuda", what, "set `profile: runtime` under `cuda`, or start from a `devel` image"));
        }
    }
    if let Some(wanted) = recipe.cudnn.as_ref().filter(|_| recipe.has_cudnn_from_base()) {
        let found = said("cudnn").filter_map(CudnnVersion::leading).max_by_key(|it| wanted.version.admits(it));
        stack.cudnn =
            Some(agreed("cudnn", wanted.version.version(), found, "install it with `from: nvidia` under `cudnn`")?);
    }
    if !recipe.python_from_base {
        return Ok((stack, present));
    }
    let install = "remove `from: base` to install one";
    stack.python =
        Some(agreed("python", recipe.python.as_ref(), said("python").find_map(PythonVersion::leading), install)?);
    let packages = found.packages();
    if packages.iter().all(|it| it.name.as_ref() != "pip") {
        return Err(lack("python", "no pip in its Python", install));
    }
    let mut is_replaced = false;
    for (framework, wanted) in &recipe.frameworks {
        let key = format!("frameworks.{framework}");
        let has_cuda = *framework != Framework::Torch || cuda("torch-cuda").is_some();
        let fits = |it: &Version| wanted.version.contains(&Version::new(it.release()));
        match packages.iter().find(|it| Framework::of_wheel(it.name.as_ref()) == Some(*framework)).map(|it| &it.version)
        {
            Some(_) if !has_cuda && wanted.from_base => {
                return Err(lack(key, "a torch that was built without CUDA", install));
            }
            Some(found) if fits(found) && has_cuda && (wanted.from_base || wanted.variant.is_none()) => {
                stack.frameworks.insert(framework.to_string(), found.clone());
            }
            Some(found) if wanted.from_base => {
                return Err(lack(key, format!("{framework} {found}, not {}", wanted.version), install));
            }
            None if wanted.from_base => return Err(lack(key, format!("no {framework}"), install)),
            _ => {}
        }
        is_replaced |= !stack.frameworks.contains_key(&framework.to_string());
    }
    stack.torch_cuda = cuda("torch-cuda").filter(|_| stack.frameworks.contains_key("torch"));
    let framework_of =
        |name: &str| Framework::of_wheel(name).or(TORCH_FAMILY.contains(&name).then_some(Framework::Torch));
    let is_cudas = |name: &str| (name.starts_with("nvidia-") && name != "nvidia-ml-py") || name == "triton";
    let is_replaced_framework = |name: &str| {
        framework_of(name)
            .is_some_and(|it| recipe.frameworks.contains_key(&it) && !stack.frameworks.contains_key(&it.to_string()))
    };
    // The first of a name is the one that Python imports.
    for mut package in packages.into_iter().rev().filter(|package| !is_replaced_framework(package.name.as_ref())) {
        let name = package.name.as_ref();
        let is_held = framework_of(name).is_some() || (!is_replaced && is_cudas(name));
        // What these need is there, often under versions that no index has. cudabox's own were resolved together.
        if is_held && record.is_none_or(|lock| lock.wheels.iter().all(|wheel| wheel.name != package.name)) {
            package.requires.clear();
        }
        present.add(package, is_held);
    }
    let mut pins = BasePins::of(record, said("constraint"));
    super::base_pins::apply(&mut pins, recipe, &mut present, |name| {
        is_replaced_framework(name.as_ref()) || (is_replaced && is_cudas(name.as_ref()))
    });
    stack.pins = pins;
    Ok((stack, present))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PYTORCH: &str = r#"stated:
python: 3.11.10
package: {"name": "pip", "version": "24.2", "requires": []}
package: {"name": "torch", "version": "2.5.1+cu124", "requires": ["sympy"]}
torch-cuda: 12.4
package: {"name": "Old.Egg", "version": "not one", "requires": []}
package: {"name": "nvidia-cudnn-cu12", "version": "9.1.0.70", "requires": []}
"#;

    fn settled(keys: &str, output: &str) -> Result<(Recipe, Present), Lack> {
        let recipe = Recipe::from_text("r.yaml", &format!("os: jammy\nbase: team/image\n{keys}")).unwrap();
        read(&recipe, &Found(output.into()), None).map(|(stack, present)| (stack.settle(&recipe), present))
    }

    #[test]
    fn the_rules_judge_what_was_found() {
        let keys = "cuda: {from: base, profile: runtime}\nframeworks: {torch: {from: base}}\ntargets: ";
        let (recipe, present) = settled(&format!("{keys}[L4]"), PYTORCH).unwrap();
        let stack = crate::check::check(&recipe).stack.as_map();
        assert_eq!([&stack["python"], &stack["torch"], &stack["torch-variant"]], ["3.11.10", "2.5.1", "cu124"]);
        let held: Vec<_> = present.held.iter().map(ToString::to_string).collect();
        assert_eq!(held, ["nvidia-cudnn-cu12==9.1.0.70", "torch==2.5.1+cu124"]);

        let findings = crate::check::check(&settled(&format!("{keys}[RTX 5090]"), PYTORCH).unwrap().0).findings;
        assert!(findings.iter().any(|it| it.is_error() && it.cause == Cause::GpuTooNewForFramework), "{findings:?}");
    }

    #[test]
    fn what_the_base_lacks_is_named() {
        let toolkit = "nvcc: 12.4, V12.4.131\nstated: 12.4.1\ncudnn: 8.9.7\n";
        for (keys, output, what) in [
            ("cuda: {from: base}", "stated: 12.4.1\n", "no CUDA"),
            ("cuda: {from: base}", PYTORCH, "no nvcc, which `profile: devel` needs"),
            ("cuda: {version: 12.4.0, from: base}", toolkit, "CUDA 12.4.1, not 12.4.0"),
            ("cuda: {from: base}\ncudnn: 9", toolkit, "cuDNN 8.9.7, not 9"),
            ("cuda: 12\npython: {version: 3.12, from: base}", PYTORCH, "Python 3.11.10, not 3.12"),
            ("cuda: 12\nframeworks: {torch: {version: 2.6, from: base}}", PYTORCH, "torch 2.5.1+cu124, not ==2.6.*"),
            ("cuda: 12\nframeworks: {jax: {from: base}}", PYTORCH, "no jax"),
        ] {
            assert_eq!(settled(keys, output).err().unwrap().what, what);
        }
    }
}

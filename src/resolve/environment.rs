//! Locks Python's environment: what pip would choose, corrected where a package needs more than it declares.

use pep440_rs::{Version, VersionSpecifier, VersionSpecifiers};
use pep508_rs::PackageName;

use super::extensions::Sourced;
use super::python::Release;
use super::sdists::SdistResolver;
use super::undeclared::{self, Mismatch};
use super::{Locker, cuda_major};
use crate::check::{self, Stack, Verdict};
use crate::formats::wheel::Platform;
use crate::model::facts::{Companion, Framework, FrameworkBuild, TORCH_FAMILY, release_of};
use crate::model::{Cause, Error, Finding, Result, with_versions};
use crate::plan::layers::{self, VENV_LAYER, Wheels};
use crate::plan::lock::Wheel;
use crate::recipe::{Recipe, RequestedFramework};

#[derive(Default)]
pub struct Environment {
    pub wheels: Vec<Wheel>,
    /// The packages that have no wheel, and that the recipe does not ask to compile.
    pub sdists: Vec<Sourced>,
}

/// What was asked of uv, and its answer.
struct Resolution {
    wanted: Wheels,
    releases: Vec<Release>,
}

impl Resolution {
    fn release(&self, name: &str) -> Option<&Release> {
        self.releases.iter().find(|release| release.name.as_ref() == name)
    }
}

impl Locker<'_> {
    pub(super) async fn environment(&self, stack: &Stack, platform: &Platform) -> Result<Environment> {
        let Some(wanted) = self.wanted(self.recipe, stack) else { return Ok(Environment::default()) };
        let before = self.previous_wheels(VENV_LAYER);
        let mut given = self.present.given.clone();
        given.overrides.extend(wanted.overrides.iter().cloned());
        given.prefer(before.iter().map(|wheel| (wheel.name.clone(), wheel.version.clone())));
        let unasked = self.previous.iter().flat_map(|lock| lock.unasked());
        given.prefer(unasked.filter_map(|sdist| Some((sdist.name.clone(), sdist.version.clone()?))));

        let mut resolver = SdistResolver::new(self, platform, given);
        let resolution = resolve(&mut resolver, wanted.clone()).await;
        self.weigh_torchs_range(&mut resolver, wanted, &resolution, stack).await?;
        let resolution = resolution?;
        let resolution = self.choose_unnamed_torch(&mut resolver, resolution, stack).await?;
        let Resolution { wanted, mut releases } = self.remedy_mismatches(&mut resolver, resolution, stack).await?;

        releases.retain(|release| !self.present.given.provides(release));
        let sdists = resolver.take_sdists(&wanted, &mut releases)?;
        let wheels = self.lock_files(&wanted, &releases, VENV_LAYER, &before, platform).await?;
        refuse_two_majors(&wheels).map_err(|error| error.at(self.recipe.place("pip")))?;
        Ok(Environment { wheels, sdists })
    }

    fn wanted(&self, recipe: &Recipe, stack: &Stack) -> Option<Wheels> {
        let mut wanted = layers::parts(recipe, stack).into_iter().find(|part| part.layer == VENV_LAYER)?.wheels?;
        // uv gives each requirement its newest release in turn. With torch or numpy first, vllm would go back years.
        wanted.requirements.sort_by_key(|line| !recipe.pip.iter().any(|own| own.name == line.name));
        wanted.requirements.extend(self.present.requirements.iter().cloned());
        wanted.constraints.extend(self.present.held.iter().cloned());
        Some(wanted)
    }

    /// The range that suits the toolkit may shut out the newest release of a package that pins torch.
    async fn weigh_torchs_range(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        mut wanted: Wheels,
        found: &Result<Resolution>,
        stack: &Stack,
    ) -> Result<()> {
        let is_open = |torch: &&RequestedFramework| {
            !torch.from_base && torch.variant.is_none() && !torch.version.iter().any(check::is_pin)
        };
        let Some(torch) = self.recipe.frameworks.get(&Framework::Torch).filter(is_open) else { return Ok(()) };
        if self.named().next().is_none() || found.as_ref().is_err_and(|error| !error.is(Cause::PackageConflict)) {
            return Ok(());
        }
        for line in wanted.requirements.iter_mut().filter(|line| line.name.as_ref() == "torch") {
            *line = with_versions(&line.name, torch.version.clone());
        }
        wanted.constraints.retain(|line| !is_companion(&line.name) || self.recipe.constraints.contains(line));
        wanted.torch_index = None;
        let Ok(free) = resolve(resolver, wanted).await else { return Ok(()) };
        let Some(build) = free.release("torch").and_then(|torch| default_build(&torch.version)) else { return Ok(()) };
        let reason = match found {
            Err(_) => format!("the Python packages need {build}"),
            Ok(found) => {
                let Some((newest, held)) = self.moved_back(&free, found) else { return Ok(()) };
                let reason = format!("{} {} needs {build}", newest.name, newest.version);
                if !cuda_major::can_hold_back(self.recipe, stack, build.cuda.major()) {
                    let message = format!("{} is held back to {}: {reason}", held.name, held.version);
                    let fix = format!("`cuda: {}` with `torch: {}` allows it", build.cuda.major(), build.version);
                    self.context.terminal.emit(Finding::warning(Cause::HeldBack, message).fix(fix));
                }
                reason
            }
        };
        cuda_major::hold_back(self.recipe, stack, build.cuda.major(), reason)
    }

    /// A torch that only another package asks for must suit the toolkit and the targets too.
    async fn choose_unnamed_torch(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        found: Resolution,
        stack: &Stack,
    ) -> Result<Resolution> {
        let is_unnamed = !self.recipe.frameworks.contains_key(&Framework::Torch);
        let torch = found.release("torch").filter(|torch| is_unnamed && !self.present.given.provides(torch));
        let Some(version) = torch.map(|torch| release_of(&torch.version)) else { return Ok(found) };
        let Some(build) = default_build(&version) else { return Ok(found) };
        let cuda = stack.toolkit().version.major();
        let runs = build.is_on_default_index(self.recipe.arch) && check::build_runs(self.recipe, build);
        if runs && build.cuda.major() == cuda {
            return Ok(found);
        }

        let (recipe, verdict) = self.with_torch(stack, VersionSpecifiers::empty());
        if let Some(wanted) = self.wanted(&recipe, &verdict.stack).filter(|_| verdict.is_possible())
            && let Some(held) = unless_conflict(resolve(resolver, wanted).await)?
            && !(runs && self.moved_back(&found, &held).is_some())
        {
            self.tell_unnamed_torch(&held);
            return Ok(held);
        }
        if runs {
            cuda_major::hold_back(self.recipe, stack, build.cuda.major(), format!("the Python packages need {build}"))?;
            let message = format!(
                "the Python packages bring {build}, which runs on its own CUDA {} and not on the toolkit's {cuda}",
                build.cuda.major()
            );
            let fix = format!("set `cuda: {}`, or name torch under `frameworks`", build.cuda.major());
            self.context.terminal.emit(Finding::warning(Cause::FrameworkToolkitMismatch, message).fix(fix));
            return Ok(found);
        }

        // The packages insist on this release, so only another build of it can help.
        let (recipe, verdict) = self.with_torch(stack, VersionSpecifier::equals_version(version).into());
        if let Some(finding) = verdict.findings.iter().find(|finding| finding.is_error()) {
            let message = format!("the Python packages need a torch that cannot work here: {}", finding.message);
            let fix = "choose other versions of the packages that need torch, or other `targets`";
            return Err(Error::refused(finding.cause, message, fix).at(self.recipe.place("pip")));
        }
        let Some(wanted) = self.wanted(&recipe, &verdict.stack) else { return Ok(found) };
        let rebuilt = resolve(resolver, wanted).await?;
        self.tell_unnamed_torch(&rebuilt);
        Ok(rebuilt)
    }

    /// The recipe as if it named torch, and the verdict on it with the toolkits and the Python that are chosen.
    fn with_torch(&self, stack: &Stack, version: VersionSpecifiers) -> (Recipe, Verdict) {
        let mut recipe = self.recipe.clone();
        recipe.frameworks.insert(Framework::Torch, RequestedFramework { version, ..RequestedFramework::default() });
        recipe.python = stack.python.as_ref().map(|python| python.version.clone());
        recipe.stages.clear();
        let toolkits: Vec<_> = stack.toolkits.iter().map(|toolkit| Some(vec![toolkit.version.clone()])).collect();
        let verdict = check::check_among(&recipe, &toolkits);
        (recipe, verdict)
    }

    fn tell_unnamed_torch(&self, resolution: &Resolution) {
        let Some(torch) = resolution.release("torch") else { return };
        let message = format!("the Python packages need torch, and get {} to suit CUDA and the targets", torch.version);
        self.context
            .terminal
            .emit(Finding::note(Cause::HeldBack, message).fix("to choose, name it under `frameworks`"));
    }

    /// The packages of `pip`, but for those that follow torch.
    fn named(&self) -> impl Iterator<Item = &PackageName> {
        self.recipe.pip.iter().map(|line| &line.name).filter(|name| !is_companion(name))
    }

    /// The first named package that is older in `after`, as it is in each.
    fn moved_back<'a>(&self, before: &'a Resolution, after: &'a Resolution) -> Option<(&'a Release, &'a Release)> {
        let mut pairs = self.named().filter_map(|name| before.release(name.as_ref()).zip(after.release(name.as_ref())));
        pairs.find(|(before, after)| after.version < before.version)
    }

    async fn remedy_mismatches(
        &self,
        resolver: &mut SdistResolver<'_, '_>,
        mut resolution: Resolution,
        stack: &Stack,
    ) -> Result<Resolution> {
        let mut seen = Vec::new();
        loop {
            let mut mismatches = undeclared::mismatches(&resolution.releases, stack);
            // What the base has is its maker's choice.
            mismatches.retain(|it| !it.culprits.iter().all(|release| self.present.given.provides(release)));
            let Some(mismatch) = mismatches.into_iter().find(|it| !seen.contains(&it.message)) else {
                return Ok(resolution);
            };
            let Mismatch { message, remedies, refusal, .. } = mismatch;
            seen.push(message.clone());
            let mut remedied = None;
            for remedy in remedies {
                let mut wanted = resolution.wanted.clone();
                wanted.constraints.push(remedy.clone());
                remedied = unless_conflict(resolve(resolver, wanted).await)?;
                if let Some(remedied) = &remedied {
                    let version = remedied.release(remedy.name.as_ref()).map(|release| &release.version);
                    let note = version.map(|version| format!("{} is held to {version}: {message}", remedy.name));
                    note.into_iter().for_each(|note| self.context.terminal.emit(Finding::note(Cause::HeldBack, note)));
                    break;
                }
            }
            match (remedied, refusal) {
                (Some(remedied), _) => resolution = remedied,
                (None, Some(cause)) if self.recipe.as_is => {
                    self.context.terminal.emit(Finding::warning(cause, message))
                }
                (None, Some(cause)) => {
                    let fix = "loosen the version of one of them, or move it to another image";
                    return Err(Error::refused(cause, message, fix).at(self.recipe.place("pip")));
                }
                (None, None) => {}
            }
        }
    }
}

fn is_companion(name: &PackageName) -> bool {
    TORCH_FAMILY.contains(&name.as_ref()) || Companion::all().iter().any(|row| row.project == *name)
}

fn default_build(torch: &Version) -> Option<&'static FrameworkBuild> {
    Framework::Torch.builds().iter().find(|build| build.on_default_index && build.version == release_of(torch))
}

/// Resolves until every package that has an index of its own has come from there.
///
/// uv takes an index for direct requirements only, so one that turns up among the dependencies is made direct.
async fn resolve(resolver: &mut SdistResolver<'_, '_>, mut wanted: Wheels) -> Result<Resolution> {
    loop {
        let releases = resolver.resolve(&wanted).await?;
        let moved_index = undeclared::send_torchcodec_after_torch(&releases, &mut wanted);
        let has_index = |release: &&Release| {
            wanted.indexes.contains_key(&release.name)
                || (wanted.torch_index.is_some() && TORCH_FAMILY.contains(&release.name.as_ref()))
        };
        let is_direct =
            |release: &&Release| wanted.requirements.iter().any(|it| it.name == release.name && it.marker.is_true());
        let strays: Vec<_> = releases.iter().filter(has_index).filter(|release| !is_direct(release)).collect();
        if strays.is_empty() && !moved_index {
            return Ok(Resolution { wanted, releases });
        }
        wanted.requirements.extend(strays.iter().map(|stray| with_versions(&stray.name, VersionSpecifiers::empty())));
    }
}

fn unless_conflict(result: Result<Resolution>) -> Result<Option<Resolution>> {
    match result {
        Err(error) if error.is(Cause::PackageConflict) => Ok(None),
        result => result.map(Some),
    }
}

/// The `-cu12` and `-cu13` wheels of a library have different names and the same files, so pip sees no conflict.
fn refuse_two_majors(wheels: &[Wheel]) -> Result<()> {
    fn library(wheel: &Wheel) -> Option<&str> {
        let (library, _) = wheel.name.as_ref().strip_prefix("nvidia-")?.rsplit_once("-cu1")?;
        // The two wheels of this one are made to be installed together, and vllm requires both.
        (library != "cutlass-dsl-libs").then_some(library)
    }
    let mut neighbours = wheels.iter().zip(wheels.iter().skip(1));
    let Some((a, b)) = neighbours.find(|(a, b)| library(a).is_some() && library(a) == library(b)) else {
        return Ok(());
    };
    let message = format!("{} and {} would overwrite each other's files", a.name, b.name);
    let fix = "keep the Python packages to one CUDA major, and name each framework under `frameworks`";
    Err(Error::refused(Cause::FrameworkConflict, message, fix))
}

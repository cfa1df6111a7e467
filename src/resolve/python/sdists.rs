//! Resolves among wheels and sdists without running an sdist's code on this machine.
//!
//! uv stops at each sdist that it would have to build. cudabox then reads that sdist's
//! requirements, passes them to uv, and runs it again.
//!
//! An sdist is a Python source archive, and uv is the Python package manager that resolves the
//! requirements. An implicit sdist is a source archive that the resolver chose because a package
//! has no suitable wheel. An extension is a package that the recipe explicitly takes from source or
//! from a URL. A blob is the size and SHA-256 of a file, not its content.

use std::collections::BTreeMap;

use pep440_rs::Version;
use pep508_rs::{PackageName, Requirement};

use super::build_tools::declared_build_tools;
use super::extensions::FetchedSource;
use super::resolution::{CompileOutcome, KnownSdists};
use super::{Distribution, PackageRelease, UvInputs};
use crate::formats::wheel::{Platform, ProvidedPackage, Toolchain};
use crate::host::store::Download;
use crate::model::{Cause, Error, Finding, Result, SafeName, join_words, pinned_requirement};
use crate::plan::layers::WheelRequirements;
use crate::plan::lock::LockedExtension;
use crate::recipe::{Extension, parse_package_requirement};
use crate::resolve::Locker;

/// The most sdists to read in one resolution. Each costs a download, and a resolver that backtracks
/// through more is unlikely to succeed.
const MAX_SDISTS: usize = 200;

/// The build tools that cannot work without a network, each with the reason.
const ONLINE_TOOLS: [(&str, &str); 4] = [
    ("maturin", "needs Rust and its crates"),
    ("setuptools-rust", "needs Rust and its crates"),
    ("wheel-stub", "only downloads a wheel from NVIDIA's index"),
    ("nvidia-stub", "only downloads a wheel from NVIDIA's index"),
];

/// Runs uv repeatedly until it needs no more sdist metadata, and remembers the sdists that it has
/// read across resolutions.
pub struct SdistResolver<'a, 'l> {
    locker: &'a Locker<'l>,
    platform: &'a Platform,
    inputs: UvInputs,
    known: KnownSdists,
    fetched: BTreeMap<(PackageName, Version), FetchedSource>,
    /// For each package in `known.wheels_only`, the version whose sdist cannot be built, and why.
    unbuildable: BTreeMap<PackageName, (Version, &'static str)>,
}

impl<'a, 'l> SdistResolver<'a, 'l> {
    pub fn new(locker: &'a Locker<'l>, platform: &'a Platform, inputs: UvInputs) -> Self {
        Self {
            locker,
            platform,
            inputs,
            known: KnownSdists::default(),
            fetched: BTreeMap::new(),
            unbuildable: BTreeMap::new(),
        }
    }

    /// Resolves `requested`. Every sdist in the result has been downloaded and read.
    pub async fn resolve(&mut self, requested: &WheelRequirements) -> Result<Vec<PackageRelease>> {
        let uv = self.locker.uv().await?;
        loop {
            let outcome = uv
                .resolve_with_sdists(requested, self.platform, &self.inputs, &self.known)
                .await;
            match outcome.map_err(|error| self.mention_unbuildable_sdist(error))? {
                CompileOutcome::NeedsSdistMetadata(name, version) => {
                    self.read_sdist(requested, name, version).await?
                }
                CompileOutcome::Resolved(releases) => {
                    // uv may have taken an sdist's requirements from its own cache. Cached
                    // requirements come from a build for this machine's Python, so the sdist must
                    // still be read.
                    let mut unread: Vec<_> = releases
                        .iter()
                        .filter(|release| self.is_sdist(release))
                        .collect();
                    unread.retain(|sdist| {
                        !self
                            .fetched
                            .contains_key(&(sdist.name.clone(), sdist.version.clone()))
                    });
                    if unread.is_empty() {
                        return Ok(releases);
                    }
                    for release in unread {
                        self.read_sdist(requested, release.name.clone(), release.version.clone())
                            .await?;
                    }
                }
            }
        }
    }

    /// Makes `line` replace every other requirement on its package in later resolutions. Returns
    /// false if the package is overridden already.
    pub fn add_override(&mut self, line: &Requirement) -> bool {
        let overrides = &mut self.inputs.overrides;
        let is_new = overrides.iter().all(|other| other.name != line.name);
        if is_new {
            overrides.push(line.clone());
        }
        is_new
    }

    /// Returns what the last resolution told uv, so that it can be repeated.
    pub fn uv_inputs(&self) -> (&UvInputs, &KnownSdists) {
        (&self.inputs, &self.known)
    }

    fn is_sdist(&self, release: &PackageRelease) -> bool {
        !self.inputs.provides(release)
            && release
                .best_file(self.platform)
                .is_ok_and(|file| !file.is_wheel())
    }

    /// Downloads an sdist, and records either its requirements or that it cannot be built offline.
    async fn read_sdist(
        &mut self,
        requested: &WheelRequirements,
        name: PackageName,
        version: Version,
    ) -> Result<()> {
        let key = (name.clone(), version.clone());
        if self.fetched.len() == MAX_SDISTS || self.fetched.contains_key(&key) {
            let count = self.fetched.len();
            let message =
                format!("the resolver gave up at {name} {version}, after reading {count} sdists");
            return Err(Error::refused(
                Cause::PackageConflict,
                message,
                format!("give {name} a lower bound"),
            ));
        }

        let locker = self.locker;
        let extension = Extension::implicit(locker.recipe, &name, &version);
        let with_requirement_span = |error: Error| error.with_span(extension.span.clone());
        let only_this_sdist = WheelRequirements {
            requirements: vec![pinned_requirement(&name, &version)],
            constraints: Vec::new(),
            ..requested.clone()
        };
        let file = locker
            .find_sdist(&extension, only_this_sdist, self.platform)
            .await
            .map_err(with_requirement_span)?;
        let locked = locker.fetch_sdist(&file).await?;
        let mut metadata = locker.read_metadata(&extension, &locked).await?;

        let build_tools = declared_build_tools(&extension, &metadata)?;
        let online_tool = ONLINE_TOOLS
            .iter()
            .find(|(tool, _)| build_tools.iter().any(|line| line.name.as_ref() == *tool));
        if let Some((_, why)) = online_tool {
            self.known.wheels_only.push(name.clone());
            self.unbuildable.insert(name, (version, why));
        } else {
            if metadata.requires.is_none() {
                locker
                    .ask_backend(&extension, &locked, &mut metadata, self.platform)
                    .await
                    .map_err(with_requirement_span)?;
            }
            let requires = metadata.requires.clone().unwrap_or_default();
            // Only validate the lines. Those with `@` are URL requirements, and are not checked.
            for line in requires.iter().filter(|line| !line.contains('@')) {
                parse_package_requirement(line, &extension.span)
                    .map_err(|error| attribute_to_sdist(&locked, error))?;
            }
            self.known.metadata.push(ProvidedPackage {
                name,
                version,
                requires,
            });
        }
        let locked = LockedExtension {
            // Setting `needs`, the toolchain for the build, marks the entry as an implicit sdist.
            needs: Some(metadata.toolchain),
            ..locked
        };
        self.fetched.insert(
            key,
            FetchedSource {
                extension,
                locked,
                metadata,
            },
        );
        Ok(())
    }

    /// Adds the likely reason to a conflict that mentions a package whose sdist was ruled out.
    fn mention_unbuildable_sdist(&self, mut error: Error) -> Error {
        if error.has_cause(Cause::PackageConflict) {
            let output = error.finding.output.join("\n");
            if let Some((name, (version, why))) = self
                .unbuildable
                .iter()
                .find(|(name, _)| output.contains(name.as_ref()))
            {
                error.finding.message +=
                    &format!("; the sdist of {name} {version} {why}, and a build has no network");
                error.finding.fix =
                    format!("choose a `python` that {name} has a wheel for, or give it an `index`");
            }
        }
        error
    }

    /// Moves the implicit sdists out of `releases`, and tells the user what will be built.
    ///
    /// Those in `requested.from_source` stay, because their layer installs them itself.
    pub fn take_sdists(
        mut self,
        requested: &WheelRequirements,
        releases: &mut Vec<PackageRelease>,
    ) -> Vec<FetchedSource> {
        self.warn_of_unbuildable_releases(releases);
        let is_implicit = |release: &mut PackageRelease| {
            self.is_sdist(release) && !requested.from_source.contains(&release.name.to_string())
        };
        let implicit: Vec<_> = releases.extract_if(.., is_implicit).collect();
        let sdists: Vec<_> = implicit
            .into_iter()
            .filter_map(|release| self.fetched.remove(&(release.name, release.version)))
            .collect();
        self.report_builds(&sdists);
        sdists
    }

    /// Warns of each package whose newer release was passed over because it cannot be built.
    fn warn_of_unbuildable_releases(&self, releases: &[PackageRelease]) {
        for release in releases {
            if let Some((version, why)) = self.unbuildable.get(&release.name)
                && *version > release.version
            {
                let message = format!(
                    "{} is held back to {}: {version} has no wheel for {}, and its sdist {why}",
                    release.name, release.version, self.platform
                );
                self.locker
                    .context
                    .terminal
                    .emit(Finding::warning(Cause::HeldBack, message));
            }
        }
    }

    fn report_builds(&self, sdists: &[FetchedSource]) {
        let terminal = &self.locker.context.terminal;
        let (pure_python, compiled): (Vec<_>, Vec<_>) = sdists
            .iter()
            .partition(|sdist| sdist.metadata.toolchain == Toolchain::Python);
        if !pure_python.is_empty() {
            let files = join_words(pure_python.iter().map(|sdist| &sdist.locked.file), "and");
            terminal.emit(Finding::note(
                Cause::Guessed,
                format!("the build makes wheels from {files}"),
            ));
        }
        for FetchedSource { extension, .. } in compiled {
            let message = format!(
                "{extension} has no wheel for {}, so the build compiles it",
                self.platform
            );
            let fix = format!(
                "another version or Python may have one; `{{name: {}, env: {{…}}}}` sets variables \
                 for the compiler",
                extension.name
            );
            terminal.emit(Finding::warning(Cause::Guessed, message).with_fix(fix));
        }
    }
}

/// Attributes an error in a requirement to the sdist that declares it.
fn attribute_to_sdist(locked: &LockedExtension, mut error: Error) -> Error {
    error
        .finding
        .message
        .insert_str(0, &format!("in {}, ", locked.file));
    error.finding.fix = format!("choose another version of {}", locked.name);
    error
}

impl Locker<'_> {
    /// Finds the sdist that meets `requested`, which must require only `extension`.
    pub(super) async fn find_sdist(
        &self,
        extension: &Extension,
        requested: WheelRequirements,
        platform: &Platform,
    ) -> Result<Distribution> {
        let name = &extension.name;
        let requested = WheelRequirements {
            from_source: vec![name.to_string()],
            without_dependencies: true,
            ..requested
        };
        let preferred = self
            .previous_extension(name)
            .and_then(|locked| Some((name.clone(), locked.version.clone()?)));
        let inputs = UvInputs {
            preferred: preferred.into_iter().collect(),
            ..UvInputs::default()
        };
        let no_sdist_error = || {
            let fix = "to take its wheel, write its name alone; \
                       to compile a commit, `NAME @ git+https://…`";
            Error::refused(
                Cause::PackageNotFound,
                format!("the index has no `.tar.gz` of {extension}"),
                fix,
            )
        };
        let releases = match self
            .uv()
            .await?
            .resolve(&requested, platform, &inputs)
            .await
        {
            Err(error) if error.has_cause(Cause::PackageConflict) => {
                return Err(no_sdist_error().with_output(&error.finding.output.join("\n")));
            }
            result => result?,
        };
        let is_sdist = |file: &Distribution| {
            [".tar.gz", ".zip"]
                .iter()
                .any(|suffix| file.address.file_name().ends_with(suffix))
        };
        releases
            .into_iter()
            .flat_map(|release| release.files)
            .find(is_sdist)
            .ok_or_else(no_sdist_error)
    }

    /// Downloads an sdist into the cache, and returns its entry in the lock.
    pub(super) async fn fetch_sdist(&self, sdist: &Distribution) -> Result<LockedExtension> {
        let file = SafeName::sanitize(&sdist.address.file_name());
        let is_same = |locked: &&LockedExtension| {
            locked.file == file && sdist.sha256.is_none_or(|hash| hash == locked.blob.sha256)
        };
        let blob = match self.previous_extension(&sdist.name).filter(is_same) {
            Some(previous) => previous.blob,
            None => self.size_and_hash(sdist).await?,
        };
        self.context
            .store
            .fetch(&Download::new(blob, sdist.address.clone()))
            .await?;
        Ok(LockedExtension {
            version: Some(sdist.version.clone()),
            ..LockedExtension::new(&sdist.name, file, blob)
        })
    }
}

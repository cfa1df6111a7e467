//! Resolves among wheels and sdists. uv stops at each sdist that it would have to build, and is told what that needs.

use std::collections::BTreeMap;

use pep440_rs::Version;
use pep508_rs::{PackageName, Requirement};

use super::Locker;
use super::extensions::Sourced;
use super::python::{Distribution, Given, Outcome, Release, Sdists};
use crate::formats::wheel::{Metadata, Platform, Provided, Toolchain};
use crate::host::store::Download;
use crate::model::{Cause, Error, Finding, Result, SafeName, exactly, listed};
use crate::plan::layers::Wheels;
use crate::plan::lock::LockedExtension;
use crate::recipe::{Extension, foreign_requirement};

/// A resolver that backs through more has lost its way, and each costs a download.
const MAX_SDISTS: usize = 200;

/// Build tools that cannot work without a network, and why.
const ONLINE_TOOLS: [(&str, &str); 4] = [
    ("maturin", "needs Rust and its crates"),
    ("setuptools-rust", "needs Rust and its crates"),
    ("wheel-stub", "only downloads a wheel from NVIDIA's index"),
    ("nvidia-stub", "only downloads a wheel from NVIDIA's index"),
];

pub struct SdistResolver<'a, 'l> {
    locker: &'a Locker<'l>,
    platform: &'a Platform,
    given: Given,
    told: Sdists,
    read: BTreeMap<(PackageName, Version), Sourced>,
    /// The sdist that put each project among `told.avoided`, and what is wrong with it.
    unbuildable: BTreeMap<PackageName, (Version, &'static str)>,
}

impl<'a, 'l> SdistResolver<'a, 'l> {
    pub fn new(locker: &'a Locker<'l>, platform: &'a Platform, given: Given) -> Self {
        Self { locker, platform, given, told: Sdists::default(), read: BTreeMap::new(), unbuildable: BTreeMap::new() }
    }

    pub async fn resolve(&mut self, wanted: &Wheels) -> Result<Vec<Release>> {
        let uv = self.locker.uv().await?;
        loop {
            let outcome = uv.resolve_with_sdists(wanted, self.platform, &self.given, &self.told).await;
            match outcome.map_err(|error| self.explained(error))? {
                Outcome::Unread(name, version) => self.read(wanted, name, version).await?,
                Outcome::Resolved(releases) => {
                    // uv may have had an sdist's requirements in its cache, from a build for this machine's Python.
                    let mut unread: Vec<_> = releases.iter().filter(|release| self.is_sdist(release)).collect();
                    unread.retain(|it| !self.read.contains_key(&(it.name.clone(), it.version.clone())));
                    if unread.is_empty() {
                        return Ok(releases);
                    }
                    for release in unread {
                        self.read(wanted, release.name.clone(), release.version.clone()).await?;
                    }
                }
            }
        }
    }

    fn is_sdist(&self, release: &Release) -> bool {
        !self.given.provides(release) && release.best_file(self.platform).is_ok_and(|file| !file.is_wheel())
    }

    async fn read(&mut self, wanted: &Wheels, name: PackageName, version: Version) -> Result<()> {
        let key = (name.clone(), version.clone());
        if self.read.len() == MAX_SDISTS || self.read.contains_key(&key) {
            let message = format!("the resolver gives up at the sdist of {name} {version}, after {}", self.read.len());
            return Err(Error::refused(Cause::PackageConflict, message, format!("give {name} a lower bound")));
        }
        let locker = self.locker;
        let extension = Extension::unasked(locker.recipe, &name, &version);
        let blame = |error: Error| error.at(extension.place.clone());
        let alone = Wheels { requirements: vec![exactly(&name, &version)], constraints: Vec::new(), ..wanted.clone() };
        let file = locker.find_sdist(&extension, alone, self.platform).await.map_err(blame)?;
        let locked = locker.fetch_sdist(&file).await?;
        let mut metadata = locker.metadata(&extension, &locked).await?;

        let declared = declared_tools(&extension, &metadata)?;
        let online = ONLINE_TOOLS.iter().find(|(tool, _)| declared.iter().any(|it| it.name.as_ref() == *tool));
        if let Some((_, why)) = online {
            self.told.avoided.push(name.clone());
            self.unbuildable.insert(name, (version, why));
        } else {
            if metadata.requires.is_none() {
                locker.ask_backend(&extension, &locked, &mut metadata, self.platform).await.map_err(blame)?;
            }
            let requires = metadata.requires.clone().unwrap_or_default();
            for line in requires.iter().filter(|line| !line.contains('@')) {
                foreign_requirement(line, &extension.place).map_err(|error| in_sdist(&locked, error))?;
            }
            self.told.read.push(Provided { name, version, requires });
        }
        let locked = LockedExtension { needs: Some(metadata.toolchain), ..locked };
        self.read.insert(key, Sourced { extension, locked, metadata });
        Ok(())
    }

    fn explained(&self, mut error: Error) -> Error {
        if error.is(Cause::PackageConflict) {
            let output = error.finding.output.join("\n");
            if let Some((name, (version, why))) = self.unbuildable.iter().find(|(it, _)| output.contains(it.as_ref())) {
                error.finding.message += &format!("; the sdist of {name} {version} {why}, and a build has no network");
                error.finding.fix = format!("choose a `python` that {name} has a wheel for, or give it an `index`");
            }
        }
        error
    }

    /// Moves the sdists out of `releases`, but for those that a part installs itself, and says what will be built.
    pub fn take_sdists(mut self, wanted: &Wheels, releases: &mut Vec<Release>) -> Result<Vec<Sourced>> {
        let terminal = &self.locker.context.terminal;
        for release in releases.iter() {
            let newer = self.unbuildable.get(&release.name).filter(|(version, _)| *version > release.version);
            if let Some((version, why)) = newer {
                let message = format!(
                    "{} is held back to {}: {version} has no wheel for {}, and its sdist {why}",
                    release.name, release.version, self.platform
                );
                terminal.emit(Finding::warning(Cause::HeldBack, message));
            }
        }
        let is_unasked = |it: &mut Release| self.is_sdist(it) && !wanted.from_source.contains(&it.name.to_string());
        let chosen: Vec<_> = releases.extract_if(.., is_unasked).collect();
        let sdists: Vec<_> = chosen.into_iter().filter_map(|it| self.read.remove(&(it.name, it.version))).collect();

        let (plain, compiled): (Vec<_>, Vec<_>) =
            sdists.iter().partition(|it| it.metadata.toolchain == Toolchain::Python);
        if !plain.is_empty() {
            let files = listed(plain.iter().map(|sdist| &sdist.locked.file), "and");
            terminal.emit(Finding::note(Cause::Guessed, format!("the build makes wheels from {files}")));
        }
        for sdist in compiled {
            let Extension { name, .. } = &sdist.extension;
            let message = format!("{} has no wheel for {}, so the build compiles it", sdist.extension, self.platform);
            let fix =
                format!("another version or Python may have one; `{{name: {name}, env: {{…}}}}` steers the compiler");
            terminal.emit(Finding::warning(Cause::Guessed, message).fix(fix));
        }
        Ok(sdists)
    }
}

fn in_sdist(locked: &LockedExtension, mut error: Error) -> Error {
    error.finding.message.insert_str(0, &format!("in {}, ", locked.file));
    error.finding.fix = format!("choose another version of {}", locked.name);
    error
}

pub fn declared_tools(extension: &Extension, metadata: &Metadata) -> Result<Vec<Requirement>> {
    let tool = |line: &String| {
        foreign_requirement(line, &extension.place).map_err(|mut error| {
            error.finding.message.insert_str(0, &format!("among the build tools of {}, ", extension.name));
            error
        })
    };
    metadata.build_requires.iter().map(tool).collect()
}

impl Locker<'_> {
    /// The sdist that meets `wanted`, which asks for `extension` alone.
    pub(super) async fn find_sdist(
        &self,
        extension: &Extension,
        wanted: Wheels,
        platform: &Platform,
    ) -> Result<Distribution> {
        let name = &extension.name;
        let wanted = Wheels { from_source: vec![name.to_string()], without_dependencies: true, ..wanted };
        let preferred = self.earlier(name).and_then(|it| Some((name.clone(), it.version.clone()?)));
        let given = Given { preferred: preferred.into_iter().collect(), ..Given::default() };
        let no_sdist = || {
            let fix = "to take its wheel, write its name alone; to compile a commit, `NAME @ git+https://…`";
            Error::refused(Cause::PackageNotFound, format!("the index has no `.tar.gz` of {extension}"), fix)
        };
        let releases = match self.uv().await?.resolve(&wanted, platform, &given).await {
            Err(error) if error.is(Cause::PackageConflict) => {
                return Err(no_sdist().with_output(&error.finding.output.join("\n")));
            }
            result => result?,
        };
        let is_sdist =
            |file: &Distribution| [".tar.gz", ".zip"].iter().any(|it| file.address.file_name().ends_with(it));
        releases.into_iter().flat_map(|release| release.files).find(is_sdist).ok_or_else(no_sdist)
    }

    /// Puts it in the store.
    pub(super) async fn fetch_sdist(&self, sdist: &Distribution) -> Result<LockedExtension> {
        let file = SafeName::of(&sdist.address.file_name());
        let is_same = |it: &&LockedExtension| it.file == file && sdist.sha256.is_none_or(|hash| hash == it.blob.sha256);
        let blob = match self.earlier(&sdist.name).filter(is_same) {
            Some(earlier) => earlier.blob,
            None => self.blob(sdist).await?,
        };
        self.context.store.fetch(&Download::new(blob, sdist.address.clone())).await?;
        Ok(LockedExtension { version: Some(sdist.version.clone()), ..LockedExtension::new(&sdist.name, file, blob) })
    }
}

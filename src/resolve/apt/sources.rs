//! Gathers every deb that is available to a recipe, and finds which CUDA toolkits are among them.
//!
//! An installer is a `.deb` file that the recipe specifies, usually one from NVIDIA with a whole
//! repository inside. A catalog is the package list of one apt index, in a form that is quick to
//! search. The stack is the chosen versions of CUDA, cuDNN, Python and the frameworks. A blob is
//! the size and SHA-256 of a file, not its content.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::{Catalog, Mirrors, PackageIndex, Repositories, nvidia_key, pins};
use crate::check::Stack;
use crate::formats::deb::{self, DebPackage, Origin};
use crate::host::store::run_blocking;
use crate::model::version::CudaVersion;
use crate::model::{
    Blob, Cause, DebVersion, Error, Finding, Ident, LogError, PLACEHOLDER_CONTROL, Result,
    SafeName, join_words,
};
use crate::plan::layers::{Component, LayerFiles, LayerSpec};
use crate::plan::lock::{LockedBase, LockedFile};
use crate::recipe::InstallMethod;
use crate::resolve::Locker;
use crate::resolve::base::read_base_packages;

/// The packages inside each local `.deb` installer, by the name of its layer.
type InstallerContents = BTreeMap<String, Vec<DebPackage>>;

/// The debs that the base image has and that can be installed, and what the lock records about
/// where they come from.
pub struct DebSources {
    pub base: Option<LockedBase>,
    pub base_debs: BTreeMap<SafeName, DebVersion>,
    pub index: PackageIndex,
    pub installers: InstallerContents,
    pub installer_files: Vec<LockedFile>,
    /// NVIDIA's signing key, in ASCII armour.
    pub nvidia_key: Option<String>,
    /// The signing key of each of the recipe's `apt-sources`, in ASCII armour.
    pub apt_keys: BTreeMap<Ident, String>,
    /// The name of the `apt-sources` entry that serves each deb, by the deb's size and hash.
    pub repositories: HashMap<Blob, Ident>,
}

impl Locker<'_> {
    /// Reads the base image's packages, the repositories and the installers that `specs` need.
    pub async fn read_deb_sources(&self, stack: &Stack, specs: &[LayerSpec]) -> Result<DebSources> {
        let Self {
            context, recipe, ..
        } = *self;
        let previous_base = self.previous.and_then(|lock| lock.base.as_ref());
        let base = read_base_packages(context, recipe, previous_base, self.update).await?;
        let mirrors = Mirrors::new(
            &context.settings,
            recipe.os,
            recipe.arch,
            &base.apt_sources,
            Timestamp::now(),
        );
        if mirrors.is_snapshot {
            let message = "no Debian mirror is set, so packages come from the snapshot \
                           archive, which is slow";
            context
                .terminal
                .emit(Finding::note(Cause::Network, message).with_fix("set CUDABOX_DEBIAN_MIRROR"));
        }

        let repositories = Repositories {
            context,
            mirrors: &mirrors,
            os: recipe.os,
            arch: recipe.arch,
        };
        let (distro, (nvidia_key, nvidia), (installers, installer_files)) = tokio::try_join!(
            repositories.distro(),
            read_nvidia_if_needed(&repositories, specs),
            self.read_installers(specs),
        )?;
        let mut sources = DebSources {
            base: base.locked,
            base_debs: (base.installed.iter())
                .map(|package| (SafeName::sanitize(&package.name), package.version.clone()))
                .collect(),
            index: PackageIndex::default(),
            installers,
            installer_files,
            nvidia_key,
            apt_keys: BTreeMap::new(),
            repositories: HashMap::new(),
        };
        sources.index.add_packages(base.installed);
        sources.index.add_catalogs(distro.into_iter().chain(nvidia));
        self.add_recipe_repositories(&repositories, &mut sources)
            .await?;
        for packages in sources.installers.values() {
            sources.index.add_packages(packages);
        }

        // The distro's own CUDA toolkit depends on the NVIDIA driver, which must not be in an
        // image. A placeholder package satisfies that dependency.
        if stack
            .toolkits
            .iter()
            .any(|toolkit| toolkit.from == InstallMethod::Distro)
        {
            let placeholder =
                DebPackage::parse_all(&PLACEHOLDER_CONTROL.join("\n"), Origin::Base, recipe.arch);
            sources.index.add_packages(
                placeholder
                    .ok_or_log("read the driver placeholder")
                    .unwrap_or_default(),
            );
        }
        Ok(sources)
    }

    async fn add_recipe_repositories(
        &self,
        repositories: &Repositories<'_>,
        sources: &mut DebSources,
    ) -> Result<()> {
        for source in &self.recipe.apt_sources {
            let span = self.recipe.span_of(&format!("apt-sources.{}", source.name));
            let (key, catalogs) = repositories
                .recipe_source(source)
                .await
                .map_err(|error| error.with_span(span))?;
            let packages = catalogs
                .iter()
                .flat_map(|catalog| catalog.names().flat_map(|name| catalog.versions(name)));
            for (_, blob) in packages.filter_map(|package| package.file) {
                sources.repositories.insert(blob, source.name.clone());
            }
            sources.apt_keys.insert(source.name.clone(), key);
            sources.index.add_catalogs(catalogs);
        }
        Ok(())
    }

    /// Locks each local `.deb` installer, and lists the packages inside it.
    async fn read_installers(
        &self,
        specs: &[LayerSpec],
    ) -> Result<(InstallerContents, Vec<LockedFile>)> {
        let arch = self.recipe.arch;
        let mut contents = InstallerContents::new();
        let mut files = Vec::new();
        for spec in specs {
            let Some(LayerFiles::Installer(source)) = &spec.files else {
                continue;
            };
            for file in self.lock_files(spec).await?.files {
                let blob = file.blob;
                let path = self.fetch_file(source, blob).await?;
                let packages = run_blocking(move || deb::scan_local_deb(&path, blob, arch))
                    .await
                    .map_err(|error| {
                        let message = format!("{} is not a usable .deb: {error}", file.name);
                        Error::input(message, "download it again, for this OS and architecture")
                    })?;
                contents.insert(spec.name.clone(), packages);
                files.push(file);
            }
        }
        Ok((contents, files))
    }

    /// Returns, for each requested toolkit, the releases that its source has. An entry is `None` if
    /// the toolkit does not come from apt or from the base.
    pub fn available_toolkits(
        &self,
        sources: &DebSources,
        specs: &[LayerSpec],
    ) -> Result<Vec<Option<Vec<CudaVersion>>>> {
        let positions = 0..self.recipe.cuda.toolkits.len();
        positions
            .map(|position| self.available_releases(position, sources, specs))
            .collect()
    }

    fn available_releases(
        &self,
        position: usize,
        sources: &DebSources,
        specs: &[LayerSpec],
    ) -> Result<Option<Vec<CudaVersion>>> {
        let requested = &self.recipe.cuda.toolkits[position];
        let (source_name, releases) = match requested.from {
            InstallMethod::Nvidia => {
                let packages = sources.index.packages_from(Origin::Nvidia);
                (
                    format!("NVIDIA's repository for {}", self.recipe.os),
                    pins::toolkit_releases(packages),
                )
            }
            InstallMethod::LocalDeb => {
                // Find the layer that installs this toolkit.
                let spec = specs
                    .iter()
                    .find(|spec| spec.provides == Some(Component::Toolkit(position)));
                let packages = spec.and_then(|spec| sources.installers.get(&spec.name));
                (
                    "the installer".into(),
                    pins::toolkit_releases(packages.into_iter().flatten()),
                )
            }
            InstallMethod::Distro => {
                let newest = sources.index.versions("nvidia-cuda-toolkit").first();
                let release = newest
                    .and_then(|package| pins::cuda_release_of_distro_package(&package.version));
                (self.recipe.os.to_string(), release.into_iter().collect())
            }
            InstallMethod::Base => {
                return Ok(requested
                    .version
                    .version()
                    .map(|version| vec![version.clone()]));
            }
            InstallMethod::Wheels
            | InstallMethod::Redist
            | InstallMethod::Runfile
            | InstallMethod::Conda => {
                return Ok(None);
            }
        };
        if releases
            .iter()
            .any(|release| requested.version.matches(release))
        {
            return Ok(Some(releases));
        }

        let message = format!("{source_name} has no CUDA {}", requested.version);
        let fix = if releases.is_empty() {
            "use `from: redist`".into()
        } else {
            format!(
                "it has {}; `from: redist` has every release",
                join_words(releases.iter().rev().take(8), "and")
            )
        };
        let span = self.recipe.span_of(&format!("cuda.version.{position}"));
        Err(Error::refused(Cause::CudaUnavailable, message, fix).with_span(span))
    }
}

/// Returns NVIDIA's signing key and packages, if any layer uses NVIDIA's repository.
async fn read_nvidia_if_needed(
    repositories: &Repositories<'_>,
    specs: &[LayerSpec],
) -> Result<(Option<String>, Option<Catalog>)> {
    if !specs.iter().any(|spec| spec.uses_nvidia_repository) {
        return Ok((None, None));
    }
    let key = nvidia_key(repositories.context, repositories.mirrors, repositories.os).await?;
    let catalog = repositories.nvidia(key.as_deref()).await?;
    Ok((key, Some(catalog)))
}

//! Gathers every deb on offer to a recipe, and asks those sources which toolkits they really have.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::apt::{self, Index, Mirrors, Repositories};
use super::debs::Installers;
use super::{Locker, base, pins};
use crate::check::Stack;
use crate::formats::deb::{self, Origin, Package};
use crate::host::store::blocking;
use crate::model::version::CudaVersion;
use crate::model::{Blob, Cause, Error, Finding, Ident, PLACEHOLDER_CONTROL, Result, listed};
use crate::plan::layers::{Component, Files, LayerSpec};
use crate::recipe::InstallMethod;

pub struct Sources {
    pub base: Option<crate::plan::lock::LockedBase>,
    pub index: Index,
    pub installers: Installers,
    /// The installers themselves.
    pub files: Vec<crate::plan::lock::File>,
    pub nvidia_key: Option<String>,
    pub apt_keys: BTreeMap<Ident, String>,
    /// Which of the recipe's repositories has each of their files.
    pub repositories: HashMap<Blob, Ident>,
}

impl Locker<'_> {
    pub(super) async fn sources(&self, stack: &Stack, parts: &[LayerSpec]) -> Result<Sources> {
        let (context, recipe) = (self.context, self.recipe);
        let base =
            base::survey(context, recipe, self.previous.and_then(|lock| lock.base.as_ref()), self.update).await?;
        let mirrors = Mirrors::new(&context.settings, recipe.os, recipe.arch, &base.apt_sources, Timestamp::now());
        if mirrors.is_snapshot {
            let note = Finding::note(
                Cause::Network,
                "no Debian mirror is set, so packages come from the snapshot archive, which is slow",
            );
            context.terminal.emit(note.fix("set CUDABOX_DEBIAN_MIRROR"));
        }
        let repositories = Repositories { context, mirrors: &mirrors, os: recipe.os, arch: recipe.arch };
        let nvidia = async {
            if !parts.iter().any(|part| part.uses_nvidia_repository) {
                return Ok((None, None));
            }
            let key = apt::nvidia_key(context, &mirrors, recipe.os).await?;
            let catalog = repositories.nvidia(key.as_deref()).await?;
            Ok((key, Some(catalog)))
        };
        let (distro, (nvidia_key, nvidia), (installers, files)) =
            tokio::try_join!(repositories.distro(), nvidia, self.installers(parts))?;

        let mut index = Index::default();
        index.add(base.installed);
        index.offer(distro.into_iter().chain(nvidia));
        let (mut apt_keys, mut homes) = (BTreeMap::new(), HashMap::new());
        for source in &recipe.apt_sources {
            let place = recipe.place(&format!("apt-sources.{}", source.name));
            let (key, catalogs) = repositories.of_recipe(source).await.map_err(|error| error.at(place))?;
            let packages = catalogs.iter().flat_map(|it| it.names().flat_map(|name| it.versions(name)));
            homes.extend(packages.filter_map(|package| Some((package.file?.1, source.name.clone()))));
            apt_keys.insert(source.name.clone(), key);
            index.offer(catalogs);
        }
        installers.values().for_each(|packages| index.add(packages));
        if stack.toolkits.iter().any(|toolkit| toolkit.from == InstallMethod::Distro) {
            index.add(
                Package::parse_all(&PLACEHOLDER_CONTROL.join("\n"), Origin::Base, recipe.arch).unwrap_or_default(),
            );
        }
        Ok(Sources { base: base.locked, index, installers, files, nvidia_key, apt_keys, repositories: homes })
    }

    async fn installers(&self, parts: &[LayerSpec]) -> Result<(Installers, Vec<crate::plan::lock::File>)> {
        let (mut installers, mut files) = (Installers::new(), Vec::new());
        for part in parts {
            let Some(Files::Installer(source)) = &part.files else { continue };
            for file in self.files(part).await?.files {
                let (path, blob, arch) = (self.on_disk(source, file.blob).await?, file.blob, self.recipe.arch);
                let packages = blocking(move || deb::scan_local_deb(&path, blob, arch)).await;
                let unusable = |error| {
                    Error::input(
                        format!("{} is not a usable .deb: {error}", file.name),
                        "download it again, for this OS and architecture",
                    )
                };
                installers.insert(part.layer.clone(), packages.map_err(unusable)?);
                files.push(file);
            }
        }
        Ok((installers, files))
    }

    /// For each toolkit, the releases that its apt source has.
    pub(super) fn offered(&self, sources: &Sources, parts: &[LayerSpec]) -> Result<Vec<Option<Vec<CudaVersion>>>> {
        let offered = |(position, wanted): (usize, &crate::recipe::RequestedToolkit)| {
            let layer =
                parts.iter().find(|part| part.provides == Some(Component::Toolkit(position))).map(|part| &part.layer);
            let (source, releases) = match wanted.from {
                InstallMethod::Nvidia => {
                    let packages = sources.index.packages_from(Origin::Nvidia);
                    (format!("NVIDIA's repository for {}", self.recipe.os), pins::releases(packages))
                }
                InstallMethod::LocalDeb => (
                    "the installer".into(),
                    pins::releases(layer.and_then(|layer| sources.installers.get(layer)).into_iter().flatten()),
                ),
                InstallMethod::Distro => {
                    let newest = sources.index.versions("nvidia-cuda-toolkit").first();
                    (
                        self.recipe.os.to_string(),
                        newest.and_then(|package| pins::distro_release(&package.version)).into_iter().collect(),
                    )
                }
                InstallMethod::Base => return Ok(wanted.version.version().map(|found| vec![found.clone()])),
                InstallMethod::Wheels | InstallMethod::Redist | InstallMethod::Runfile => return Ok(None),
            };
            if releases.iter().any(|release| wanted.version.admits(release)) {
                return Ok(Some(releases));
            }
            let newest = listed(releases.iter().rev().take(8), "and");
            let fix = if releases.is_empty() {
                "use `from: redist`".into()
            } else {
                format!("it has {newest}; `from: redist` has every release")
            };
            let error = Error::refused(Cause::CudaUnavailable, format!("{source} has no CUDA {}", wanted.version), fix);
            Err(error.at(self.recipe.place(&format!("cuda.version.{position}"))))
        };
        self.recipe.cuda.toolkits.iter().enumerate().map(offered).collect()
    }
}

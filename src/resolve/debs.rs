//! From what the parts ask of apt to exact debs, each in the first layer that needs it.

use std::collections::{BTreeMap, HashSet};

use super::apt::{Index, Problem, Solution, solve};
use super::pins::{self, Pins};
use crate::check::Stack;
use crate::formats::deb::{Origin, Package, Relation};
use crate::model::{Cause, DebVersion, Error, Result, SafeName, listed, nearest};
use crate::plan::layers::{AptLibrary, BASE_LAYER, LayerSpec, SYSTEM_LAYER};
use crate::plan::lock::Deb;
use crate::recipe::{AptPackage, Base, InstallMethod, Recipe};

/// What the installer of each layer holds.
pub type Installers = BTreeMap<String, Vec<Package>>;

pub struct Request<'a> {
    pub recipe: &'a Recipe,
    pub stack: &'a Stack,
    pub parts: &'a [LayerSpec],
    pub index: &'a Index,
    pub installers: &'a Installers,
    pub previous: &'a [Deb],
}

impl Request<'_> {
    pub fn solve(&self) -> Result<Vec<Deb>> {
        let preferred = self.previous.iter().map(|deb| (deb.name.to_string(), deb.version.clone())).collect();
        let mut problem = Problem { pinned: self.toolkit_pins(), preferred, wanted: Vec::new() };
        let mut layers = Vec::new();
        if self.recipe.base == Base::Bootstrap {
            layers.push((BASE_LAYER, self.essentials()));
        }
        for part in self.parts {
            let mut wanted = part.apt.iter().map(|package| self.relation(part, package)).collect::<Result<Vec<_>>>()?;
            // A version that the recipe states wins over the one that the release had.
            for package in part.apt.iter().filter(|package| package.version.is_some()) {
                problem.pinned.remove(&package.name);
            }
            if let Some(library) = &part.library {
                let (relations, version) = self.library(part, library, &problem)?;
                let has_it =
                    |name: &&str| library.is_sibling(name) && self.index.nvidias(name).any(|it| it.version == version);
                problem.pinned.extend(self.index.names().filter(has_it).map(|name| (name.to_owned(), version.clone())));
                wanted.extend(relations);
            }
            layers.push((part.layer.as_str(), wanted));
        }
        problem.wanted = layers.iter().flat_map(|(_, wanted)| wanted.clone()).collect();
        let solution = solve(self.index, &problem).map_err(|why| {
            let fix = "remove or loosen one of the packages that it names";
            Error::refused(Cause::PackageConflict, "the apt packages cannot be installed together", fix)
                .with_output(&why)
        })?;
        self.in_layers(&solution, layers)
    }

    /// Where toolkits share a package, the newer one's version serves both.
    fn toolkit_pins(&self) -> Pins {
        let mut toolkits: Vec<_> = self
            .stack
            .toolkits
            .iter()
            .filter(|it| matches!(it.from, InstallMethod::Nvidia | InstallMethod::LocalDeb))
            .collect();
        toolkits.sort_by_key(|toolkit| &toolkit.version);
        toolkits.iter().flat_map(|toolkit| pins::of_release(self.index, &toolkit.version)).collect()
    }

    fn essentials(&self) -> Vec<Relation> {
        // Left to choose, the solver would take a larger awk, and a script that needs all of Perl to merge /usr.
        let merged = (self.recipe.os.codename == "bookworm").then_some("usr-is-merged");
        self.index.essentials().chain(["apt", "mawk"]).chain(merged).map(Relation::any).collect()
    }

    fn relation(&self, part: &LayerSpec, package: &AptPackage) -> Result<Relation> {
        let relation = package
            .version
            .as_ref()
            .map_or_else(|| Relation::any(&package.name), |it| Relation::exactly(&package.name, it));
        if self
            .index
            .names_for(&relation)
            .any(|name| self.index.versions(name).iter().any(|it| it.satisfies(&relation)))
        {
            return Ok(relation);
        }
        let is_own = self.recipe.apt.contains(package);
        let fix = match (self.index.versions(&package.name), nearest(&package.name, self.index.names())) {
            ([], Some(near)) if is_own => format!("did you mean `{near}`?"),
            ([], _) if is_own => "check the name".into(),
            ([], _) => "use a complete mirror, or another `profile` or `from`".into(),
            (others, _) => format!("there is {}", listed(others.iter().take(5).map(|other| &other.version), "and")),
        };
        let purpose = if is_own { String::new() } else { format!(", which {} needs", part.title) };
        let error = Error::refused(
            Cause::PackageNotFound,
            format!("no repository for {} has {package}{purpose}", self.recipe.os),
            fix,
        );
        let position = self.recipe.apt.iter().position(|own| own == package);
        Err(error.at(position.and_then(|at| self.recipe.place(&format!("apt.{at}")).or(self.recipe.place("apt")))))
    }

    fn library(
        &self,
        part: &LayerSpec,
        library: &AptLibrary,
        problem: &Problem,
    ) -> Result<(Vec<Relation>, DebVersion)> {
        let (name, installer) = (&library.names[0], self.installers.get(&part.layer));
        let of_base =
            self.index.installed(name).filter(|it| self.recipe.has_cuda_from_base() && library.admits(&it.version));
        if let Some(package) = of_base.filter(|_| installer.is_none()) {
            return Ok((Vec::new(), package.version.clone()));
        }
        let offered: Vec<_> = match installer {
            Some(packages) => packages.iter().filter(|package| package.name == *name).collect(),
            None => self.index.nvidias(name).collect(),
        };
        let Some(chosen) = pins::of_library(offered.iter().copied(), library, problem.preferred.get(name)) else {
            let key = part.layer.as_str();
            let source = if installer.is_some() {
                "that file".into()
            } else {
                format!("NVIDIA's repository for {}", self.recipe.os)
            };
            let message = format!("{source} has no {name} that fits the recipe and CUDA {}", library.cuda.major());
            let has: Vec<_> = match installer.filter(|_| offered.is_empty()) {
                Some(packages) => packages.iter().map(ToString::to_string).collect(),
                None => offered.iter().map(|package| package.version.to_string()).collect(),
            };
            let otherwise = match key {
                "nccl" => format!("`pip: [nvidia-nccl-cu{}]` brings it as a wheel", library.cuda.major()),
                "tensorrt" => format!("`pip: [tensorrt-cu{}-libs]` brings it as a wheel", library.cuda.major()),
                _ => "`cudnn.from: redist` has every release".into(),
            };
            let fix = if has.is_empty() {
                otherwise
            } else {
                format!("it has {}; {otherwise}", listed(has.iter().take(6), "and"))
            };
            return Err(Error::refused(Cause::PackageNotFound, message, fix).at(self.recipe.place(key)));
        };
        // A lone deb of the user's own brings no headers with it.
        let exists = |relation: &Relation| {
            installer.is_none_or(|packages| packages.iter().any(|package| package.satisfies(relation)))
        };
        let relations = library.names.iter().map(|name| Relation::exactly(name, &chosen.version));
        Ok((relations.filter(exists).collect(), chosen.version.clone()))
    }

    fn in_layers(&self, solution: &Solution, mut layers: Vec<(&str, Vec<Relation>)>) -> Result<Vec<Deb>> {
        let new = || solution.values().filter(|package| package.origin != Origin::Base);
        let exactly = |package: &&Package| Relation::exactly(&package.name, &package.version);
        let last = layers.iter().rposition(|(_, wanted)| !wanted.is_empty());
        for (position, (layer, wanted)) in layers.iter_mut().enumerate() {
            // Upgrades go together and first, since the packages of the base bind each other's versions.
            if *layer == SYSTEM_LAYER {
                wanted.extend(new().filter(|package| self.index.installed(&package.name).is_some()).map(exactly));
            }
            // An installer is unpacked in its own layer alone.
            let inside = |package: &&&Package| {
                self.installers.get(*layer).is_some_and(|all| all.iter().any(|it| it.file == package.file))
            };
            wanted.extend(new().filter(|package| package.origin == Origin::Installer).filter(inside).map(exactly));
            if Some(position) == last {
                wanted.extend(new().map(exactly));
            }
        }

        let mut placed: HashSet<&str> =
            solution.values().filter(|it| it.origin == Origin::Base).map(|it| it.name.as_str()).collect();
        let mut debs = Vec::new();
        for (layer, wanted) in layers {
            let mut pending: Vec<_> = wanted.into_iter().rev().map(|relation| (vec![relation], true)).collect();
            while let Some((group, is_root)) = pending.pop() {
                let providers = |relation| {
                    self.index
                        .names_for(relation)
                        .filter_map(|name| solution.get(name))
                        .filter(move |package| package.satisfies(relation))
                };
                let candidates: Vec<_> = group.iter().flat_map(providers).collect();
                // A package asked for by name is wanted even when another provides that name.
                let by_name = candidates.first().filter(|first| is_root && first.name == group[0].name);
                let is_met = by_name
                    .map_or(&candidates[..], std::slice::from_ref)
                    .iter()
                    .any(|it| placed.contains(it.name.as_str()));
                let Some(package) = candidates.first().filter(|_| !is_met) else { continue };
                placed.insert(&package.name);
                pending.extend(package.depends().unwrap_or_default().into_iter().map(|group| (group, false)));
                debs.extend(locked(package, layer)?);
            }
        }
        debs.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(debs)
    }
}

fn locked(package: &Package, layer: &str) -> Result<Option<Deb>> {
    let Some((path, blob)) = &package.file else { return Ok(None) };
    let path = path.parse().map_err(|why| {
        Error::external(Cause::UntrustedIndex, format!("the index of {package} is odd: {why}"), "use another mirror")
    })?;
    Ok(Some(Deb {
        name: SafeName::of(&package.name),
        version: package.version.clone(),
        layer: layer.into(),
        source: package.origin,
        repository: None,
        path,
        blob: *blob,
    }))
}

//! The locks of Poetry and PDM list packages with their requirements. This finds those that one image needs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::LazyLock;

use pep440_rs::Version;
use pep508_rs::{ExtraName, MarkerTree, PackageName};
use regex::Regex;

use super::pin::{Origin, Pin};
use super::versions::Versions;
use crate::recipe::markers::{self, Environment};

/// A requirement. Its marker may name extras of the package that has it.
#[derive(Clone)]
pub struct Need {
    pub name: PackageName,
    pub versions: Versions,
    pub extras: Vec<ExtraName>,
    pub marker: MarkerTree,
    /// Where it must come from, if that is said.
    pub origin: Option<Origin>,
}

impl Need {
    /// Reads a PEP 508 line. The lock has resolved any address, and old packages write versions that no longer parse.
    pub fn parse(line: &str) -> Result<Self, String> {
        static LINE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^\s*(?:-e .*#egg=)?([\w.-]+)\s*(?:\[([^\]]*)\])?([^;]*)(?:;(.*))?$")
                .expect("a literal pattern")
        });
        let read = || {
            let found = LINE.captures(line)?;
            let extras = found.get(2).map_or("", |it| it.as_str()).split(',').map(str::trim);
            Some(Self {
                name: found[1].parse().ok()?,
                versions: found[3].trim_matches([' ', '(', ')']).parse().unwrap_or_else(|_| Versions::any()),
                extras: extras
                    .filter(|extra| !extra.is_empty())
                    .map(|extra| extra.parse().ok())
                    .collect::<Option<_>>()?,
                marker: found.get(4).map_or(Some(MarkerTree::TRUE), |text| markers::parse(text.as_str()))?,
                origin: None,
            })
        };
        // The rest of the line may be an address with a password.
        read().ok_or_else(|| {
            format!("the requirement `{}` cannot be read", line.split(['@', ':']).next().unwrap_or(line))
        })
    }

    /// Makes it hold only with one of these extras.
    pub fn only_with<'a>(&mut self, extras: impl IntoIterator<Item = &'a ExtraName>) {
        let mut any = MarkerTree::FALSE;
        for extra in extras {
            any.or(format!("extra == '{extra}'").parse().expect("a name makes a marker"));
        }
        self.marker.and(any);
    }

    fn is_met_by(&self, package: &Package) -> bool {
        self.versions.contains(&package.version) && self.origin.as_ref().is_none_or(|origin| *origin == package.origin)
    }
}

pub struct Package {
    pub name: PackageName,
    pub version: Version,
    pub origin: Origin,
    /// Where this version is the one to install. It may name extras of the project.
    pub marker: MarkerTree,
    pub needs: Vec<Need>,
}

/// What the project wants of its lock.
pub struct Request<'a> {
    pub declared: &'a [Need],
    pub extras: &'a [ExtraName],
    /// Packages that the lock may have in another version than is asked for, or lack.
    pub overridden: &'a BTreeSet<PackageName>,
    pub image: &'a Environment,
}

#[derive(Default)]
pub struct Selection {
    pub pins: Vec<Pin>,
    /// What those need, and the lock lacks.
    pub missing: BTreeSet<PackageName>,
}

/// The error completes "the lock …".
pub fn select(packages: &[Package], request: &Request) -> Result<Selection, String> {
    let mut candidates = BTreeMap::<_, Vec<_>>::new();
    for package in packages.iter().filter(|it| request.image.may_hold(&it.marker, request.extras)) {
        candidates.entry(&package.name).or_default().push(package);
    }
    candidates.values_mut().for_each(|versions| versions.sort_by(|a, b| b.version.cmp(&a.version)));
    let declared =
        Vec::from_iter(request.declared.iter().filter(|it| request.image.may_hold(&it.marker, request.extras)));
    for need in &declared {
        let is_met = candidates.get(&need.name).is_some_and(|all| all.iter().any(|it| need.is_met_by(it)));
        let is_certain = request.image.holds(&need.marker, request.extras).is_some();
        if !is_met && is_certain && !request.overridden.contains(&need.name) {
            return Err(format!("does not meet `{}{}`", need.name, need.versions));
        }
    }
    // Each round that is cut short has ruled out a version, so there is a last one.
    loop {
        if let Some(selection) = walk(&declared, &mut candidates, request) {
            return Ok(selection);
        }
    }
}

/// Follows the needs with the first candidate of each name. Older locks do not say which of two versions is for
/// which platform, so a need may rule out one that was already taken, and then this gives nothing.
fn walk(
    declared: &[&Need],
    candidates: &mut BTreeMap<&PackageName, Vec<&Package>>,
    request: &Request,
) -> Option<Selection> {
    let mut pins = BTreeMap::<PackageName, Pin>::new();
    let mut missing = BTreeSet::new();
    let mut pending: VecDeque<_> = declared.iter().map(|need| (*need, true)).collect();
    while let Some((need, is_direct)) = pending.pop_front() {
        let Some(versions) = candidates.get_mut(&need.name) else {
            if !request.overridden.contains(&need.name) && request.image.holds(&need.marker, &[]).is_some() {
                missing.insert(need.name.clone());
            }
            continue;
        };
        let is_new = !pins.contains_key(&need.name);
        let loses_first = !need.is_met_by(versions[0]);
        if versions.iter().any(|it| need.is_met_by(it)) {
            versions.retain(|it| need.is_met_by(it));
            if loses_first && !is_new {
                return None;
            }
        }
        let package = versions[0];
        let pin = pins.entry(need.name.clone()).or_insert_with(|| Pin {
            name: package.name.clone(),
            version: package.version.clone(),
            extras: BTreeSet::new(),
            marker: MarkerTree::TRUE,
            origin: package.origin.clone(),
            lacks_wheels: false,
            is_direct: false,
        });
        pin.is_direct |= is_direct;
        if is_new || need.extras.iter().any(|extra| !pin.extras.contains(extra)) {
            pin.extras.extend(need.extras.iter().cloned());
            let extras = Vec::from_iter(pin.extras.iter().cloned());
            let needs = package.needs.iter().filter(|it| request.image.may_hold(&it.marker, &extras));
            pending.extend(needs.map(|need| (need, package.origin == Origin::Folder)));
        }
    }
    Some(Selection { pins: pins.into_values().collect(), missing })
}

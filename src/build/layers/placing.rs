//! A payload is made without knowing what it will lie on. This checks that it fits there, and completes it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Read};
use std::sync::Arc;

use pep508_rs::PackageName;

use super::bench::unreadable;
use super::task::Script;
use super::tree::{Access, Tree};
use super::unpack::{Payload, Unpacked};
use super::wheel::WheelGroup;
use crate::host::docker::BuildContainer;
use crate::model::Result;
use crate::plan::dockerfile::stored::MOUNT;
use crate::plan::dockerfile::syntax::word;
use crate::plan::dockerfile::{Content, Input};

/// dpkg reads its files in order, and the last rule that matches wins.
const ORDERS: &str = "/etc/dpkg/dpkg.cfg.d/zzz-cudabox";

fn payloads(unpacked: &[Arc<Unpacked>]) -> impl Iterator<Item = &Payload> {
    unpacked.iter().filter_map(|it| it.payload.as_ref())
}

fn positions(unpacked: &[Arc<Unpacked>], pick: impl Fn(&Payload) -> bool) -> Vec<usize> {
    (0..unpacked.len()).filter(|at| unpacked[*at].payload.as_ref().is_some_and(&pick)).collect()
}

/// A folder in a layer hides a link below it, where an installer would follow the link.
fn hides(payload: &Payload, below: &Tree) -> bool {
    payload.folders.keys().any(|folder| below.has(folder) && below.folder(folder.as_bytes()).is_none())
}

/// The debs with a large file where something else is, or will be.
pub fn clashes(debs: &[Arc<Unpacked>], below: &Tree) -> Vec<usize> {
    let mut claims: HashMap<&str, usize> = HashMap::new();
    for path in debs.iter().flat_map(|deb| &deb.others).chain(payloads(debs).flat_map(|payload| &payload.files)) {
        *claims.entry(path).or_default() += 1;
    }
    positions(debs, |payload| {
        hides(payload, below)
            || payload.folders.keys().any(|folder| claims.contains_key(folder.as_str()))
            || payload.files.iter().any(|file| below.has(file) || claims[file.as_str()] > 1)
    })
}

/// The paths for which dpkg has a diversion or an override.
pub struct Exceptions(HashSet<String>);

impl Exceptions {
    pub async fn read(shop: &BuildContainer<'_>) -> Result<Self> {
        let read = |output: &mut dyn Read| io::read_to_string(output).map_err(unreadable);
        let text = shop.pipe(Vec::new(), "cat var/lib/dpkg/diversions var/lib/dpkg/statoverride || true", read).await?;
        Ok(Self(text.lines().filter_map(|line| Some(line.split_once('/')?.1.to_owned())).collect()))
    }

    pub fn affected(&self, debs: &[Arc<Unpacked>]) -> Vec<usize> {
        positions(debs, |payload| payload.files.iter().any(|file| self.0.contains(file)))
    }
}

/// Tells dpkg, for this script alone, which files are there already.
pub fn announce(script: &mut Script, debs: &[Arc<Unpacked>]) {
    let skipped = payloads(debs).flat_map(|payload| &payload.files).map(|file| format!("path-exclude=/{file}\n"));
    let text = ["force-unsafe-io\n".to_owned()].into_iter().chain(skipped).collect();
    script.inputs.push(Input { path: "orders".into(), content: Content::Text { text, executable: false } });
    script.commands.insert(0, format!("install -D -m 644 {MOUNT}/orders {ORDERS}"));
    script.commands.push(format!("rm {ORDERS}"));
}

/// An installer leaves a folder that exists as it is, where a layer replaces its owner and mode.
pub fn mend_folders(script: &mut Script, unpacked: &[Arc<Unpacked>], below: &Tree) {
    let modes: BTreeMap<_, _> = payloads(unpacked).flat_map(|payload| &payload.folders).collect();
    let mend = |(folder, mode): (&String, &u32)| {
        let was = below.folder(folder.as_bytes()).filter(|was| *was != Access { mode: *mode, owner: 0, group: 0 })?;
        let folder = word(&format!("/{folder}"));
        Some(format!("chown {}:{} {folder} && chmod {:05o} {folder}", was.owner, was.group, was.mode))
    };
    script.commands.splice(..0, modes.into_iter().filter_map(mend));
}

/// Whether the environment has one of these projects, whose old files only pip would know to remove.
pub fn has_any_of(below: &Tree, group: &WheelGroup) -> bool {
    let project = |path: &[u8]| {
        let name = str::from_utf8(path).ok().filter(|it| !it.contains('/') && it.ends_with("-info"))?;
        name.split('-').next()?.parse::<PackageName>().ok()
    };
    let mut installed = below.below(&group.site_packages()).filter_map(project).collect::<Vec<_>>().into_iter();
    installed.any(|name| group.wheels.iter().any(|wheel| wheel.project == name))
}

pub fn all_fit(wheels: &[Arc<Unpacked>], below: &Tree) -> bool {
    !payloads(wheels).any(|payload| hides(payload, below))
}

/// Compiles the wheels' modules, as pip does, and like pip passes over those that do not compile.
pub fn compiling(wheels: &[Arc<Unpacked>], site_packages: &str) -> Script {
    let modules = payloads(wheels)
        .flat_map(|payload| &payload.files)
        .filter(|it| it.starts_with(site_packages) && it.ends_with(".py"));
    let text = modules.map(|module| format!("/{module}\0")).collect();
    // What a process has compiled before shows in its output, so the batches are the same on any number of cores.
    let batches = format!(r#"xargs -0 -r -n 128 -P "$(nproc)" -a {MOUNT}/modules"#);
    let compile = "/opt/venv/bin/python3 -B -S -W ignore -m compileall -qq -f --invalidation-mode timestamp";
    Script {
        commands: vec![format!("{{ {batches} {compile} || [ $? = 123 ]; }}")],
        inputs: vec![Input { path: "modules".into(), content: Content::Text { text, executable: false } }],
        ..Script::default()
    }
}

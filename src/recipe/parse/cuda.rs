//! The keys about NVIDIA's side: the toolkit, its libraries, its compiler and the cards.

use super::keys;
use crate::model::facts::{CodeArch, Gpu};
use crate::model::version::{GccVersion, Kind, VersionReq};
use crate::model::{RedactedUrl, Result, Target, listed, nearest};
use crate::recipe::yaml::node::{Node, Value};
use crate::recipe::{Cuda, Cudnn, CudnnInstallMethod, FileLocation, InstallMethod, RequestedToolkit, Tool};

const VERSION_FIX: &str = "give a version, the start of one, or `latest`";
const MAX_TOOLKITS: usize = 8;

pub fn cuda(node: &Node) -> Result<Cuda> {
    node.allow(&keys::CUDA)?;
    let mut toolkits = Vec::new();
    for item in node.items_of("version") {
        // An item of the list may take a route of its own.
        let version = if item.is_map() {
            item.allow(&keys::SOURCED)?;
            item.required("version", "12.9")?
        } else {
            item
        };
        toolkits.push(toolkit(
            version.read(VERSION_FIX)?,
            item.get("from").or(node.get("from")),
            item.get("file").or(node.get("file")),
        )?);
    }
    if toolkits.is_empty() {
        toolkits.push(toolkit(VersionReq::Newest, node.get("from"), node.get("file"))?);
    }
    if let Some(file) = node.get("file").filter(|_| toolkits.len() > 1) {
        return Err(
            file.error("one installer cannot give several toolkits", "write each as `{version: …, from: …, file: …}`")
        );
    }
    if toolkits.len() > 1 && toolkits.iter().any(|toolkit| toolkit.from == InstallMethod::Base) {
        return Err(node.error("`from: base` takes the base's default toolkit, and no other beside it", "name one"));
    }
    if toolkits.len() > MAX_TOOLKITS {
        return Err(node.error(format!("an image holds at most {MAX_TOOLKITS} toolkits"), "split the recipe"));
    }
    let mut tools = node.items_of("tools").iter().map(|tool| tool.choice("tool")).collect::<Result<Vec<Tool>>>()?;
    tools.sort();
    tools.dedup();
    Ok(Cuda {
        toolkits,
        profile: node.get("profile").map(|profile| profile.choice("profile")).transpose()?.unwrap_or_default(),
        keep_static: node.flag("static")?,
        compat: node.flag("compat")?,
        tools,
    })
}

fn toolkit(
    version: VersionReq<crate::model::version::OfCuda>,
    from: Option<&Node>,
    file: Option<&Node>,
) -> Result<RequestedToolkit> {
    let from = from.map(|from| from.choice("source of CUDA")).transpose()?.unwrap_or_default();
    if let Some(file) = file {
        if !matches!(from, InstallMethod::Runfile | InstallMethod::LocalDeb) {
            return Err(
                file.error(format!("`from: {from}` takes no `file`"), "set `from: runfile` or `from: local-deb`")
            );
        }
        if version.version().is_none_or(|version| version.parts().len() < 2) {
            return Err(file.error("an installer needs its version beside it", "add it, as in `version: 12.9`"));
        }
    }
    Ok(RequestedToolkit { version, from, file: file.map(location).transpose()? })
}

pub fn location(node: &Node) -> Result<FileLocation> {
    let text = node.text()?;
    if !text.contains("://") {
        return Ok(FileLocation::Path(node.folder().join(text)));
    }
    public_address(node).map(FileLocation::Url)
}

pub fn public_address(node: &Node) -> Result<RedactedUrl> {
    let address: RedactedUrl = node
        .text()?
        .parse()
        .map_err(|why| node.error(format!("this URL {why}"), "give an http:// or https:// address"))?;
    if address.may_hold_secret() {
        let message = "a password or query in a URL would end up in the lock";
        return Err(node.error(message, "leave it out; or fetch the file yourself, or in a `run` step with `secrets`"));
    }
    Ok(address)
}

/// A library's version, where `true` is the newest and `false` or `none` leaves it out.
fn library<K: Kind>(version: &Node) -> Result<Option<VersionReq<K>>> {
    match version.as_flag() {
        Some(wanted) => Ok(wanted.then_some(VersionReq::Newest)),
        None => version.read(VERSION_FIX).map(Some),
    }
}

/// A bare `cudnn:` could mean the newest or none.
fn stated<'a>(tree: &'a Node, key: &str) -> Result<Option<&'a Node>> {
    match tree.entries()?.iter().find(|entry| entry.key == key) {
        Some(entry) if matches!(entry.node.value, Value::Empty) => Err(entry
            .key_node()
            .error(format!("`{key}` has no value"), format!("write `{key}: latest`, a version, or `none`"))),
        entry => Ok(entry.map(|entry| &entry.node)),
    }
}

pub fn cudnn(tree: &Node) -> Result<Option<Cudnn>> {
    let Some(node) = stated(tree, "cudnn")? else { return Ok(None) };
    node.allow(&keys::SOURCED)?;
    let Some(version) = node.get("version").map_or(Ok(Some(VersionReq::Newest)), library)? else { return Ok(None) };
    let mut from = node.get("from").map(|from| from.choice("source of cuDNN")).transpose()?;
    let file = node.get("file").map(location).transpose()?;
    if let (Some(file), Some(written)) = (&file, node.get("file")) {
        let name = file.file_name().to_lowercase();
        if !file.is_deb() && ![".tar.xz", ".tgz", ".tar.gz"].iter().any(|ending| name.ends_with(ending)) {
            return Err(written.error("cuDNN comes as a `.deb`, `.tar.xz` or `.tgz`", "name one of those"));
        }
        let implied = if file.is_deb() { CudnnInstallMethod::LocalDeb } else { CudnnInstallMethod::Redist };
        if from.replace(implied).is_some_and(|from| from != implied) {
            return Err(written.error(format!("this file is for `from: {implied}`"), "remove `from`"));
        }
    } else if from == Some(CudnnInstallMethod::LocalDeb) {
        node.required("file", "./cudnn-local-repo.deb")?;
    }
    Ok(Some(Cudnn { version, from, file }))
}

/// A library that has no keys but its version.
pub fn switched<K: Kind>(tree: &Node, key: &str) -> Result<Option<VersionReq<K>>> {
    Ok(stated(tree, key)?.map(library).transpose()?.flatten())
}

pub fn gcc(node: &Node) -> Result<Option<GccVersion>> {
    let lower = node.text()?.to_lowercase();
    let number = lower.trim_start_matches("gcc").trim_start_matches("g++").trim_start_matches(['-', ' ']);
    let wanted: VersionReq<_> = Node::text_at(number, &node.place).read("give the major version alone, or `auto`")?;
    Ok(wanted.version().cloned())
}

pub fn archs(tree: &Node) -> Result<Vec<CodeArch>> {
    let mut archs = Vec::new();
    for item in tree.items_of("archs") {
        for word in item.text()?.split([' ', ';', ',']).filter(|word| !word.is_empty()) {
            archs.push(Node::text_at(word, &item.place).read("`cudabox list gpus` gives each card's")?);
        }
    }
    archs.sort();
    archs.dedup();
    Ok(archs)
}

pub fn target(node: &Node) -> Result<Target> {
    if !node.is_map() {
        return Ok(Target { gpu: Some(gpu(node)?), driver: None });
    }
    node.allow(&keys::TARGET)?;
    let driver =
        node.get("driver").map(|driver| driver.read("copy it from nvidia-smi's `Driver Version`")).transpose()?;
    Ok(Target { gpu: node.get("gpu").map(gpu).transpose()?, driver })
}

fn gpu(node: &Node) -> Result<Gpu> {
    let text = node.text()?;
    if let Ok(arch) = text.parse::<CodeArch>() {
        return Ok(Gpu::of_sm(arch.sm));
    }
    let by_capability = "give its capability, such as `sm_89`, from `nvidia-smi --query-gpu=compute_cap --format=csv`";
    match Gpu::matching(text).as_slice() {
        [] => {
            let near = nearest(text, Gpu::all().iter().map(|gpu| gpu.short_name().trim_start_matches("GeForce ")));
            let fix =
                near.map_or(by_capability.to_owned(), |near| format!("did you mean `{near}`? If not, {by_capability}"));
            Err(node.error(format!("unknown card `{text}`"), fix))
        }
        [only] => Ok((*only).clone()),
        all @ [first, ..] if all.iter().all(|gpu| gpu.sm == first.sm) => {
            // The brand tells whether the card allows cuda-compat.
            let name = match first.name.starts_with("Tesla") {
                true => first.name.split('-').next().unwrap_or_default().to_owned(),
                false if first.name.contains("GeForce") => first.name.clone(),
                false => text.to_uppercase(),
            };
            Ok(Gpu { name, ..(*first).clone() })
        }
        all => {
            let fix = format!("say which: {}", listed(all.iter().take(6).map(|gpu| gpu.short_name()), "or"));
            Err(node.error(format!("`{text}` could be cards of different generations"), fix))
        }
    }
}

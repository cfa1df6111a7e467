//! Decides whether the layer builder installs the distribution's Python before CUDA.
//!
//! CUDA's install script cannot start until Docker has loaded gigabytes of its files. Python's
//! script needs none of them and is the slowest of an image, so it can run during that wait. The
//! lock records the decision, so that a patch does not change the layers below it.

use std::collections::{BTreeSet, HashMap};

use crate::model::SafeName;
use crate::plan::layers::LayerSpec;
use crate::plan::lock::{CONDA_LAYER, Deb, DependencyNames};

/// Without a deb of this size, CUDA's script has nothing to wait for.
const MIN_SLOW_DEB_BYTES: u64 = 10_000_000;

/// Returns the debs of CUDA's layers that Python needs, directly or not. Returns `None` if Python
/// cannot come first, or gains nothing by it. `specs` starts with the system's layer.
pub fn debs_for_python(
    specs: &[LayerSpec],
    debs: &[Deb],
    dependencies: &DependencyNames,
) -> Option<Vec<SafeName>> {
    let specs = specs.get(1..)?;
    let python = specs.iter().position(LayerSpec::creates_distro_venv)?;
    // pip and conda depend on the variables that earlier layers set. An installer's script writes
    // the toolkit itself, and would have to do that again whenever Python changed.
    let has_only_debs = |spec: &LayerSpec| {
        spec.wheels.is_none() && spec.files.is_none() && spec.name != CONDA_LAYER
    };
    if !specs[..=python].iter().all(has_only_debs) {
        return None;
    }
    // Each deb above the system's layer, with the position of its own.
    let debs: HashMap<&str, (usize, &Deb)> = HashMap::from_iter(debs.iter().filter_map(|deb| {
        let position = specs.iter().position(|spec| spec.name == deb.layer)?;
        Some((deb.name.as_str(), (position, deb)))
    }));
    let mut cuda_debs = debs.values().filter(|(position, _)| *position < python);
    if !cuda_debs.any(|(_, deb)| deb.blob.size >= MIN_SLOW_DEB_BYTES) {
        return None;
    }

    let requested = specs[python].apt.iter().map(|it| it.name.as_str());
    let own = debs.values().filter(|(position, _)| *position == python);
    let mut pending = Vec::from_iter(requested.chain(own.map(|(_, deb)| deb.name.as_str())));
    let mut seen = BTreeSet::new();
    let mut shared = Vec::new();
    while let Some(name) = pending.pop() {
        let Some((position, deb)) = debs.get(name).filter(|_| seen.insert(name)) else {
            continue;
        };
        // Only the first of a dependency's alternatives is known. If a later layer has that one,
        // another of them is what Python uses.
        if *position > python || !deb.source.is_from_distro() {
            return None;
        }
        if *position < python {
            shared.push(deb.name.clone());
        }
        pending.extend(dependencies.get(name)?.split_whitespace());
    }
    shared.sort();
    Some(shared)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Blob;
    use crate::plan::layers::{LayerFiles, create_venv_command};

    const NEEDS: &[(&str, &str)] = &[
        ("python3", "expat gcc libc6"),
        ("expat", "zlib"),
        ("zlib", "expat"),
    ];

    fn specs() -> [LayerSpec; 4] {
        let mut specs = ["system", "cuda", "python", "apt"].map(|name| LayerSpec {
            name: name.into(),
            ..LayerSpec::default()
        });
        specs[2].after_debs.push(create_venv_command());
        specs
    }

    fn decide(specs: &[LayerSpec], nvcc_size: u64, needs: &[(&str, &str)]) -> Option<String> {
        let debs = [
            ("gcc", "system", "ubuntu", MIN_SLOW_DEB_BYTES),
            ("nvcc", "cuda", "nvidia", nvcc_size),
            ("zlib", "cuda", "ubuntu", 1),
            ("perl", "cuda", "ubuntu", 1),
            ("expat", "cuda", "ubuntu", 1),
            ("python3", "python", "ubuntu", 1),
            ("media-types", "apt", "ubuntu", 1),
        ];
        let debs = debs.map(|(name, layer, source, size)| {
            let entry = serde_json::json!({
                "name": name, "version": "1", "layer": layer, "source": source, "path": name,
                "sha256": Blob::of(name.as_bytes()).sha256, "size": size,
            });
            serde_json::from_value(entry).unwrap()
        });
        let owned = |(name, needed): &(&str, &str)| (name.to_string(), needed.to_string());
        let shared = debs_for_python(specs, &debs, &needs.iter().map(owned).collect())?;
        Some(Vec::from_iter(shared.iter().map(SafeName::as_str)).join(" "))
    }

    #[test]
    fn python_takes_the_debs_that_it_shares_with_cuda() {
        let decide = |needs| decide(&specs(), MIN_SLOW_DEB_BYTES, needs);
        assert_eq!(decide(NEEDS).unwrap(), "expat zlib");
        assert_eq!(decide(&[("python3", "gcc")]).unwrap(), "");
    }

    #[test]
    fn python_stays_if_what_it_needs_is_unknown_or_cannot_move() {
        let cases: [&[_]; 4] = [
            &[],
            &[("python3", "expat")],
            &[("python3", "media-types"), ("media-types", "")],
            &[("python3", "nvcc"), ("nvcc", "")],
        ];
        for needs in cases {
            let shared = decide(&specs(), MIN_SLOW_DEB_BYTES, needs);
            assert_eq!(shared, None, "{needs:?}");
        }
    }

    #[test]
    fn python_stays_unless_cuda_comes_from_large_debs() {
        assert_eq!(decide(&specs(), MIN_SLOW_DEB_BYTES - 1, NEEDS), None);
        let mut with_files = specs();
        with_files[1].files = Some(LayerFiles::Python("3.12".parse().unwrap()));
        assert_eq!(decide(&with_files, MIN_SLOW_DEB_BYTES, NEEDS), None);
    }
}

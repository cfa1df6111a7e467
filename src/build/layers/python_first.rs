//! Installs the distribution's Python before CUDA, although a plan lists it after.
//!
//! CUDA's install script cannot start until Docker has loaded gigabytes of its files. Python's
//! script needs none of them and is the slowest of an image, so it runs during that wait.
//!
//! A plan lists the layers of one image, each with the debs that the layers before it lack.

use std::collections::{HashMap, HashSet};

use crate::plan::Layer;
use crate::plan::layers::{LayerSpec, SECURITY_LAYER, SYSTEM_LAYER, create_venv_command};
use crate::plan::lock::{Deb, DependencyNames};

/// Moves Python's layer to just after the system's, with those of CUDA's debs that it needs. Nothing
/// moves unless `dependencies` shows that Python can be installed there.
pub fn move_python_first(layers: &mut Vec<Layer>, dependencies: &DependencyNames) {
    let system = layers.iter().position(|it| it.spec.name == SYSTEM_LAYER);
    let create_venv = create_venv_command();
    let python = layers
        .iter()
        .position(|it| it.spec.after_debs.contains(&create_venv));
    let Some((start, python)) = system.map(|system| system + 1).zip(python) else {
        return;
    };
    let has_debs = |layer: &Layer| !layer.debs.is_empty();
    // pip and conda depend on the variables that the layers before theirs set.
    let needs_variables = |layer: &Layer| !layer.wheels.is_empty() || layer.conda.is_some();
    if !layers[start..python].iter().any(has_debs)
        || layers[start..=python].iter().any(needs_variables)
    {
        return;
    }
    let Some(needed) = needed_debs(&layers[start..], python - start, dependencies) else {
        return;
    };

    // The variables stay behind, so that the environment still comes before CUDA on `PATH`.
    let variables = Layer {
        spec: LayerSpec {
            env: std::mem::take(&mut layers[python].spec.env),
            ..LayerSpec::default()
        },
        ..Layer::default()
    };
    let mut moved = std::mem::replace(&mut layers[python], variables);
    for layer in &mut layers[start..python] {
        let is_needed = |deb: &mut Deb| needed.contains(deb.name.as_str());
        moved.debs.extend(layer.debs.extract_if(.., is_needed));
    }
    layers.insert(start, moved);
}

/// Returns the names of the debs in `layers` that the layer at `python` needs, directly or not.
/// Returns `None` if they are not known, or if one of them cannot be installed with that layer.
fn needed_debs(
    layers: &[Layer],
    python: usize,
    dependencies: &DependencyNames,
) -> Option<HashSet<String>> {
    let mut debs = HashMap::new();
    for (position, layer) in layers.iter().enumerate() {
        // The lock's patches come last, and are newer versions of some of these.
        if layer.spec.name != SECURITY_LAYER {
            debs.extend(
                layer
                    .debs
                    .iter()
                    .map(|deb| (deb.name.as_str(), (position, deb))),
            );
        }
    }

    let requested = layers[python].spec.apt.iter().map(|it| it.name.as_str());
    let own = layers[python].debs.iter().map(|deb| deb.name.as_str());
    let mut pending = Vec::from_iter(requested.chain(own));
    let mut needed = HashSet::new();
    while let Some(name) = pending.pop() {
        // Any other deb is in the base or in the system's layer.
        let Some((position, deb)) = debs.get(name) else {
            continue;
        };
        // The lock names only the first of a dependency's alternatives. If a later layer has that
        // one, another of them is what Python uses.
        if *position > python || !deb.source.is_from_distro() {
            return None;
        }
        if needed.insert(name.to_owned()) {
            pending.extend(dependencies.get(name)?.split_whitespace());
        }
    }
    Some(needed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Blob;
    use crate::recipe::EnvValue;

    /// Returns a layer with these debs. Those that start with `cuda` are NVIDIA's.
    fn layer(name: &str, debs: &str) -> Layer {
        let deb = |deb: &str| {
            let source = if deb.starts_with("cuda") {
                "nvidia"
            } else {
                "ubuntu"
            };
            let Blob { sha256, size } = Blob::of(deb.as_bytes());
            let entry = serde_json::json!({
                "name": deb, "version": "1", "layer": name, "source": source, "path": deb,
                "sha256": sha256, "size": size,
            });
            serde_json::from_value(entry).unwrap()
        };
        let mut spec = LayerSpec {
            name: name.into(),
            ..LayerSpec::default()
        };
        if name == "python" {
            spec.after_debs.push(create_venv_command());
            spec.env
                .push(("VIRTUAL_ENV".into(), EnvValue::text("/opt/venv")));
        }
        Layer {
            spec,
            debs: debs.split(' ').map(deb).collect(),
            ..Layer::default()
        }
    }

    /// Returns each layer's debs and variables after the move.
    fn moved(dependencies: &[(&str, &str)]) -> Vec<String> {
        let mut layers = vec![
            layer(SYSTEM_LAYER, "gcc"),
            layer("cuda-13.0", "cuda-nvcc expat perl zlib"),
            layer("python", "python3"),
            layer("apt", "media-types"),
            layer(SECURITY_LAYER, "expat fix"),
        ];
        let owned = |(name, needed): &(&str, &str)| (name.to_string(), needed.to_string());
        move_python_first(&mut layers, &dependencies.iter().map(owned).collect());
        let describe = |layer: &Layer| {
            let debs = layer.debs.iter().map(|deb| deb.name.as_str());
            let variables = layer.spec.env.iter().map(|(name, _)| name.as_str());
            Vec::from_iter(debs.chain(variables)).join(" ")
        };
        layers[..layers.len() - 2].iter().map(describe).collect()
    }

    #[test]
    fn python_takes_the_debs_that_it_needs_and_leaves_its_variables() {
        let dependencies = [
            ("python3", "expat gcc libc6"),
            ("expat", "fix zlib"),
            ("zlib", "expat"),
        ];
        assert_eq!(
            moved(&dependencies),
            ["gcc", "python3 expat zlib", "cuda-nvcc perl", "VIRTUAL_ENV"]
        );
    }

    #[test]
    fn python_stays_if_what_it_needs_is_unknown_or_cannot_move() {
        let cases: [&[_]; 4] = [
            &[],
            &[("python3", "expat")],
            &[("python3", "media-types"), ("media-types", "")],
            &[("python3", "cuda-nvcc"), ("cuda-nvcc", "")],
        ];
        for dependencies in cases {
            assert_eq!(
                moved(dependencies),
                ["gcc", "cuda-nvcc expat perl zlib", "python3 VIRTUAL_ENV"],
                "{dependencies:?}"
            );
        }
    }
}

//! Installs the distribution's Python before CUDA if the lock says so, although a plan lists it
//! after. Python's script then runs while Docker is loading CUDA's files.
//!
//! A plan lists the layers of one image, each with the debs that the layers before it lack.

use crate::model::SafeName;
use crate::plan::Layer;
use crate::plan::layers::{LayerSpec, SYSTEM_LAYER};

/// Moves Python's layer to just after the system's, and the `shared` debs of CUDA's layers into it.
pub fn move_python_first(layers: &mut Vec<Layer>, shared: &[SafeName]) {
    let system = layers.iter().position(|it| it.spec.name == SYSTEM_LAYER);
    let python = layers.iter().position(|it| it.spec.creates_distro_venv());
    let Some((start, python)) = system.map(|system| system + 1).zip(python) else {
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
        let debs = layer.debs.extract_if(.., |deb| shared.contains(&deb.name));
        moved.debs.extend(debs);
    }
    layers.insert(start, moved);
}

//! Splits the Python environment into several layers, so that changing a small package does not
//! rebuild the gigabytes below it.
//!
//! The stack is the set of versions chosen for a recipe: OS, CUDA, cuDNN, Python and frameworks.

use super::Layer;
use super::layers::{
    CUDNN_LAYER, DuplicateLibraries, LayerSpec, WHEEL_LIBRARIES_LAYER, wheel_libraries_layer,
};
use super::lock::Wheel;
use crate::check::Stack;
use crate::model::facts::Framework;

/// How the name starts of the layer of each package under `python.install-last`.
const LAST_LAYER_PREFIX: &str = "pip-last-";

/// One of the layers that make up the Python environment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum VenvLayer {
    Cuda,
    Frameworks,
    Other,
    /// The source distributions, which are compiled while the layer is built.
    Source,
}

impl VenvLayer {
    /// All of the layers, in the order in which they are installed.
    const ALL: [Self; 4] = [Self::Cuda, Self::Frameworks, Self::Other, Self::Source];

    /// Returns whether the layer of this name is one of the environment's, and compiles nothing.
    pub fn is_prebuilt(name: &str) -> bool {
        let prebuilt = [Self::Cuda, Self::Frameworks, Self::Other];
        prebuilt.map(Self::name).contains(&name) || name.starts_with(LAST_LAYER_PREFIX)
    }

    fn of(wheel: &Wheel) -> Self {
        // `nvidia-ml-py` is a small pure Python package, unlike NVIDIA's library wheels.
        let name = wheel.name.as_ref();
        if wheel.is_source() {
            Self::Source
        } else if name.starts_with("nvidia-") && name != "nvidia-ml-py" {
            Self::Cuda
        } else if Framework::belongs_in_framework_layer(name) {
            Self::Frameworks
        } else {
            Self::Other
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Cuda => "pip-cuda",
            Self::Frameworks => "frameworks",
            Self::Other => "pip",
            Self::Source => "pip-source",
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::Cuda => "CUDA's wheels, for the frameworks",
            Self::Frameworks => "The frameworks",
            Self::Other => "Other Python packages",
            Self::Source => "Python packages built from source",
        }
    }
}

/// Splits the locked layer of the whole environment, leaving out the layers that would be empty.
pub fn split(environment: &Layer, stack: &Stack) -> Vec<Layer> {
    let requested = environment.spec.wheels.iter();
    let last_wheels: Vec<_> = (requested.flat_map(|wheels| &wheels.install_last))
        .filter_map(|name| environment.wheels.iter().find(|wheel| wheel.name == *name))
        .filter(|wheel| !wheel.is_source())
        .collect();

    let mut layers = Vec::new();
    let mut add_layer = |name: String, title: String, wheels: Vec<Wheel>| {
        let Some(first) = wheels.first() else {
            return;
        };
        let has_cuda = VenvLayer::of(first) == VenvLayer::Cuda;
        layers.push(Layer {
            spec: LayerSpec {
                name,
                title,
                ..environment.spec.clone()
            },
            wheels,
            duplicate_libraries: has_cuda.then(|| DuplicateLibraries::of(stack)),
            ..Layer::default()
        });
    };
    for kind in VenvLayer::ALL {
        // Compiling may need these wheels, so only the source distributions follow them.
        if kind == VenvLayer::Source {
            for (number, wheel) in (1..).zip(&last_wheels) {
                add_layer(
                    format!("{LAST_LAYER_PREFIX}{number}"),
                    format!("{}, over the other Python packages", wheel.name),
                    vec![(*wheel).clone()],
                );
            }
        }
        let wheels = (environment.wheels.iter())
            .filter(|wheel| VenvLayer::of(wheel) == kind && !last_wheels.contains(wheel));
        add_layer(
            kind.name().into(),
            kind.title().into(),
            wheels.cloned().collect(),
        );
    }
    // The script follows the frameworks, so that they can be installed before it has run.
    if layers.iter().any(|it| it.duplicate_libraries.is_some()) {
        let script = Layer {
            spec: wheel_libraries_layer(),
            ..Layer::default()
        };
        let last = layers
            .iter()
            .rposition(|it| it.has_frameworks() || it.duplicate_libraries.is_some());
        layers.insert(last.map_or(0, |position| position + 1), script);
    }
    layers
}

/// Moves the commands that link cuDNN's wheel into the script that follows CUDA's wheels. That saves
/// a container, and they need not run again when another Python package changes.
pub fn link_cudnn_with_other_libraries(layers: &mut Vec<Layer>) {
    let position = |name| layers.iter().position(|layer| layer.spec.name == name);
    let (Some(script), Some(links)) = (position(WHEEL_LIBRARIES_LAYER), position(CUDNN_LAYER))
    else {
        return;
    };
    // A cuDNN that is not the frameworks' wheel has its layer before theirs.
    if links < script {
        return;
    }
    let links = layers.remove(links).spec;
    let script = &mut layers[script].spec;
    script.title += ", and links to cuDNN's wheel";
    script.after_wheels.extend(links.after_wheels);
}

impl Layer {
    /// Returns whether this is the layer of the frameworks, or of the CUDA wheels that they use.
    pub fn has_frameworks(&self) -> bool {
        let names = [VenvLayer::Cuda, VenvLayer::Frameworks].map(VenvLayer::name);
        names.contains(&self.spec.name.as_str())
    }
}

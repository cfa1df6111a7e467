//! What every toolkit gets, whichever way it came: a home, a host compiler, and a place among the others.

use super::{Asset, Component, FILES, FileSource, Files, LayerSpec, Publisher, routes};
use crate::check::{Stack, Toolkit};
use crate::model::version::CudaVersion;
use crate::recipe::{EnvValue, InstallMethod, Recipe, Tool};

const DEFAULT_HOME: &str = "/usr/local/cuda";
const SWITCH_FUNCTION: &str = "/etc/profile.d/cuda-switch.sh";

pub fn home(toolkit: &Toolkit) -> String {
    if toolkit.from == InstallMethod::Base {
        DEFAULT_HOME.into()
    } else {
        format!("{DEFAULT_HOME}-{}", toolkit.version.series())
    }
}

pub fn toolkit(recipe: &Recipe, stack: &Stack, position: usize) -> LayerSpec {
    let toolkit = &stack.toolkits[position];
    let (series, home) = (toolkit.version.series(), home(toolkit));
    let title = format!("CUDA {series} ({}, from {})", recipe.cuda.profile, toolkit.from);
    let mut part =
        LayerSpec { provides: Some(Component::Toolkit(position)), ..LayerSpec::new(format!("cuda-{series}"), title) };
    routes::Wishes::new(recipe, stack, position).fill(&mut part);

    // nvcc looks in its own folder first, so these links choose its host compiler.
    let linked_gcc = toolkit.gcc.as_ref().filter(|gcc| **gcc != stack.os.gcc_default || stack.toolkits.len() > 1);
    if let Some(gcc) = linked_gcc {
        let links = [("gcc", "gcc"), ("gcc", "cc"), ("g++", "g++"), ("g++", "c++")];
        part.after.extend(links.map(|(real, name)| format!("ln -sf /usr/bin/{real}-{gcc} {home}/bin/{name}")));
    }
    // The base has set up the rest in its own way.
    if toolkit.from == InstallMethod::Base {
        return part;
    }
    let priority = series.major() * 10 + series.minor();
    part.after.extend([
        format!("update-alternatives --install {DEFAULT_HOME} cuda {home} {priority}"),
        format!("update-alternatives --set cuda {}", self::home(stack.toolkit())),
        // The first folder that has a library wins, so the default toolkit's goes first.
        format!("echo {home}/lib64 >> /etc/ld.so.conf.d/000-cuda.conf"),
        "ldconfig".into(),
    ]);

    if position == 0 {
        let mut set = |name: &str, value| part.env.push((name.to_owned(), value));
        set("CUDA_HOME", EnvValue::text(DEFAULT_HOME));
        set("PATH", EnvValue::ahead_of_path(&format!("{DEFAULT_HOME}/bin")));
        if toolkit.gcc.is_some() {
            set("LIBRARY_PATH", EnvValue::text(format!("{DEFAULT_HOME}/lib64/stubs")));
        }
        if let Some(gcc) = linked_gcc {
            for (name, program) in [("CC", "gcc"), ("CXX", "g++"), ("CUDAHOSTCXX", "g++")] {
                set(name, EnvValue::text(format!("{DEFAULT_HOME}/bin/{program}")));
            }
            // A distro's nvcc lives elsewhere, and picks a compiler of its own.
            if toolkit.from == InstallMethod::Distro && recipe.gcc.is_some() {
                set("NVCC_PREPEND_FLAGS", EnvValue::text(format!("-ccbin g++-{gcc}")));
            }
        }
    }
    part
}

pub fn switch(stack: &Stack) -> Option<LayerSpec> {
    let asset =
        |path: &str, content: &str, executable| Asset { path: path.into(), content: content.into(), executable };
    (stack.toolkits.len() > 1).then(|| LayerSpec {
        assets: vec![
            asset("/usr/local/bin/cuda-switch", include_str!("assets/cuda-switch"), true),
            asset(SWITCH_FUNCTION, include_str!("assets/cuda-switch.sh"), false),
        ],
        after: vec![format!("echo '. {SWITCH_FUNCTION}' >> /etc/bash.bashrc")],
        env: vec![("BASH_ENV".into(), EnvValue::text(SWITCH_FUNCTION))],
        ..LayerSpec::new("cuda-switch", "cuda-switch")
    })
}

/// The samples left the toolkit in 11.6, for a repository that tags only some releases.
pub fn samples(recipe: &Recipe, stack: &Stack) -> Option<LayerSpec> {
    const TAGS: [[u32; 2]; 12] =
        [[11, 0], [11, 6], [11, 8], [12, 0], [12, 1], [12, 2], [12, 3], [12, 4], [12, 5], [12, 8], [12, 9], [13, 0]];
    let toolkit = stack.toolkit();
    if !recipe.cuda.tools.contains(&Tool::Samples) {
        return None;
    }
    let (mut part, folder) = (LayerSpec::new("samples", "CUDA's samples"), format!("{}/samples", home(toolkit)));
    if toolkit.from == InstallMethod::Distro {
        part.needs(["nvidia-cuda-samples"]);
        part.after.push(format!("ln -s /usr/share/doc/nvidia-cuda-toolkit/examples {folder}"));
    } else {
        let tag = TAGS.iter().map(|tag| CudaVersion::new(tag)).rfind(|tag| !toolkit.version.is_below(tag))?;
        part.files = Some(Files::One(FileSource::Published(Publisher::Samples, format!("v{tag}.tar.gz"))));
        part.after.extend([
            format!("mkdir -p {folder}"),
            format!("tar -xf {FILES}/* --no-same-owner --strip-components=1 -C {folder}"),
        ]);
    }
    Some(part)
}

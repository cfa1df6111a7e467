//! Works out which versions a stage should prefer when it is locked.
//!
//! A stage is a separate image that is built first, as in a multi-stage Dockerfile. A lock records
//! the exact version and hash of everything that a recipe (the description of an image) installs.
//! Its `asked` field has the recipe's values from the time of locking. An extension is a Python
//! package that the recipe takes from git, from a URL or from an sdist (a source archive).

use crate::plan::lock::{Lock, LockInputs, extension_lines, lock_inputs};
use crate::recipe::Recipe;

/// Returns a lock with the versions that the resolver should try to keep for `stage`.
///
/// The versions of the final image (`image_lock`) come first, so that what the stage compiles runs
/// there. `old_stage_lock`, the stage's lock from the last run, fills the gaps.
pub fn preferred_versions(
    image_lock: &Lock,
    stage: &Recipe,
    old_stage_lock: Option<&Lock>,
) -> Lock {
    let mut preferred = image_lock.clone();
    let Some(old_stage_lock) = old_stage_lock else {
        return preferred;
    };

    let stage_inputs = lock_inputs(stage);
    // The final image's base and debs do not suit a stage with another OS, base or CUDA.
    if ["os", "base", "cuda"]
        .iter()
        .any(|key| image_lock.asked.get(*key) != stage_inputs.get(*key))
    {
        preferred.asked = old_stage_lock.asked.clone();
        preferred.base = old_stage_lock.base.clone();
        // `stack` has the chosen versions of CUDA, cuDNN and Python.
        preferred.stack = old_stage_lock.stack.clone();
        preferred.debs = old_stage_lock.debs.clone();
        preferred.patches = old_stage_lock.patches.clone();
    }
    add_missing(&mut preferred.debs, &old_stage_lock.debs, |deb| {
        deb.name.clone()
    });
    add_missing(&mut preferred.patches, &old_stage_lock.patches, |deb| {
        deb.name.clone()
    });
    if let Some(old) = &old_stage_lock.conda {
        let packages = &mut preferred.conda.get_or_insert_default().packages;
        add_missing(packages, &old.packages, |package| package.name.clone());
    }
    add_missing(&mut preferred.wheels, &old_stage_lock.wheels, |wheel| {
        (wheel.layer.clone(), wheel.name.clone())
    });
    add_missing(&mut preferred.files, &old_stage_lock.files, |file| {
        (file.layer.clone(), file.name.clone())
    });
    add_missing(
        &mut preferred.downloads,
        &old_stage_lock.downloads,
        |download| download.url.clone(),
    );
    add_missing(&mut preferred.images, &old_stage_lock.images, |locked| {
        locked.image.clone()
    });

    // A stage may take an extension of the same name from another source, so it inherits an
    // extension only if the stage and the image request it with identical lines.
    let stage_lines = requested_extensions(&stage_inputs);
    let mut shared_lines = requested_extensions(&image_lock.asked);
    shared_lines.retain(|line| stage_lines.contains(line));
    preferred.extensions.retain(|extension| {
        // `needs` (the toolchain for the build) is set only for an sdist that the resolver chose
        // for lack of a wheel. Such an sdist has no recipe line to compare, so it is kept.
        extension.needs.is_some()
            || extension_lines(&image_lock.asked, &extension.name)
                .any(|line| shared_lines.contains(line))
    });
    add_missing(
        &mut preferred.extensions,
        &old_stage_lock.extensions,
        |extension| extension.name.clone(),
    );
    // The resolver reuses an extension's locked commit or download only if `asked` has its line.
    preferred.asked.insert(
        "extensions".into(),
        [shared_lines, requested_extensions(&old_stage_lock.asked)].concat(),
    );
    preferred
}

fn requested_extensions(inputs: &LockInputs) -> Vec<String> {
    inputs.get("extensions").cloned().unwrap_or_default()
}

/// Appends the items of `additions` whose key is not yet in `list`.
fn add_missing<T: Clone, K: PartialEq>(list: &mut Vec<T>, additions: &[T], key: impl Fn(&T) -> K) {
    let missing: Vec<_> = additions
        .iter()
        .filter(|new| !list.iter().any(|old| key(old) == key(new)))
        .cloned()
        .collect();
    list.extend(missing);
}

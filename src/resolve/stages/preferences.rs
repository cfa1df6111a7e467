//! Works out which versions a stage should prefer when it is locked.
//!
//! A stage is a separate image that is built first, as in a multi-stage Dockerfile. A lock records
//! the exact version and hash of everything that a recipe (the description of an image) installs.
//! Its `asked` field has the recipe's values from the time of locking. An extension is a Python
//! package that the recipe takes from git, from a URL or from an sdist (a source archive).

use crate::plan::lock::{Lock, LockInputs, extension_lines, lock_inputs};
use crate::recipe::Recipe;

/// Returns the lock to pass as the previous one when `stage` is resolved.
///
/// The versions of the final image (`image_lock`) come first, so that what the stage compiles runs
/// there. The stage's own `previous` lock fills the gaps.
pub fn preferred_versions(image_lock: &Lock, stage: &Recipe, previous: Option<&Lock>) -> Lock {
    let mut preferred = image_lock.clone();
    let Some(previous) = previous else {
        return preferred;
    };

    let stage_inputs = lock_inputs(stage);
    // The final image's base and debs do not suit a stage with another OS, base or CUDA.
    if ["os", "base", "cuda"]
        .iter()
        .any(|key| image_lock.asked.get(*key) != stage_inputs.get(*key))
    {
        preferred.asked = previous.asked.clone();
        preferred.base = previous.base.clone();
        preferred.stack = previous.stack.clone();
        preferred.debs = previous.debs.clone();
    }
    add_missing(&mut preferred.debs, &previous.debs, |deb| deb.name.clone());
    add_missing(&mut preferred.wheels, &previous.wheels, |wheel| {
        (wheel.layer.clone(), wheel.name.clone())
    });
    add_missing(&mut preferred.files, &previous.files, |file| {
        (file.layer.clone(), file.name.clone())
    });
    add_missing(&mut preferred.downloads, &previous.downloads, |download| {
        download.url.clone()
    });
    add_missing(&mut preferred.images, &previous.images, |locked| {
        locked.image.clone()
    });

    // A stage may take an extension of the same name from another source, so it inherits an
    // extension only if the stage and the image request it with identical lines.
    let stage_lines = requested_extensions(&stage_inputs);
    let mut shared_lines = requested_extensions(&image_lock.asked);
    shared_lines.retain(|line| stage_lines.contains(line));
    preferred.extensions.retain(|extension| {
        // `needs` is set only for an sdist that the resolver chose, which has no recipe line.
        extension.needs.is_some()
            || extension_lines(&image_lock.asked, &extension.name)
                .any(|line| shared_lines.contains(line))
    });
    add_missing(
        &mut preferred.extensions,
        &previous.extensions,
        |extension| extension.name.clone(),
    );
    preferred.asked.insert(
        "extensions".into(),
        [shared_lines, requested_extensions(&previous.asked)].concat(),
    );
    preferred
}

fn requested_extensions(inputs: &LockInputs) -> Vec<String> {
    inputs.get("extensions").cloned().unwrap_or_default()
}

/// Appends the items of `more` whose key is not yet in `list`.
fn add_missing<T: Clone, K: PartialEq>(list: &mut Vec<T>, additions: &[T], key: impl Fn(&T) -> K) {
    let missing: Vec<_> = additions
        .iter()
        .filter(|new| !list.iter().any(|old| key(old) == key(new)))
        .cloned()
        .collect();
    list.extend(missing);
}

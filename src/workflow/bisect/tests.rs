//! Tests how two setups are split into differences and mixed again.
//!
//! The test command passes in the good setup and fails in the bad one. A mix is the good setup with
//! some values taken from the bad one.

use std::path::Path;

use super::mixed_setup::MixedSetup;
use super::{BisectSide, DifferenceSet, SetupPair};
use crate::formats::deb::Origin;
use crate::plan::lock::Lock;
use crate::recipe::{Recipe, Step};

fn fixture_lock() -> Lock {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures/formats/lock-1/cudabox.yaml.lock");
    Lock::read(&path).unwrap().unwrap()
}

fn side(keys: &str, lock: Lock) -> BisectSide {
    BisectSide {
        recipe: Recipe::from_text("a.yaml", &format!("os: debian 12\ncuda: 12.9\n{keys}")).unwrap(),
        lock,
    }
}

fn difference_names(pair: &SetupPair) -> Vec<String> {
    pair.differences
        .iter()
        .map(|difference| difference.key.to_string())
        .collect()
}

fn scripts(recipe: &Recipe) -> String {
    recipe
        .steps
        .iter()
        .map(|step| {
            if let Step::Run { script, .. } = step {
                script.as_str()
            } else {
                "?"
            }
        })
        .collect()
}

#[test]
fn steps_keep_their_order_and_an_edit_is_one_difference() {
    let steps = |scripts: &str| {
        let items: Vec<_> = scripts
            .chars()
            .map(|script| format!("{{run: {script}}}"))
            .collect();
        side(&format!("steps: [{}]", items.join(", ")), fixture_lock())
    };
    for (good, bad, count) in [
        ("abc", "axc", 1),
        ("ac", "abc", 1),
        ("abc", "", 3),
        ("ab", "ba", 2),
        ("aa", "a", 1),
    ] {
        let pair = SetupPair::new(steps(good), steps(bad));
        assert_eq!(pair.differences.len(), count, "{good} {bad}");
        assert_eq!(
            scripts(&MixedSetup::new(&pair, &DifferenceSet::new()).recipe()),
            good
        );
        assert_eq!(
            scripts(&MixedSetup::new(&pair, &(0..count).collect()).recipe()),
            bad
        );
    }
}

#[test]
fn a_mix_takes_each_key_from_one_side() {
    let good = side(
        "apt: [git, vim]\npip: [numpy<2]\nenv: {A: 1, B: $A, C: ''}",
        fixture_lock(),
    );
    let bad = side(
        "apt: [Git, curl]\npip: [NumPy>=2]\nenv: {A: 2, NEW: 3, B: '${A}'}",
        fixture_lock(),
    );
    let pair = SetupPair::new(good, bad);
    assert_eq!(
        difference_names(&pair),
        [
            "apt.curl",
            "apt.vim",
            "pip.numpy",
            "env.A",
            "env.C",
            "env.NEW"
        ]
    );
    let recipe = MixedSetup::new(&pair, &DifferenceSet::from([1, 2, 5])).recipe();
    assert_eq!(
        (recipe.apt.len(), recipe.pip[0].to_string()),
        (1, "numpy>=2".into())
    );
    let env: Vec<_> = recipe
        .env
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    assert_eq!(env, ["A=1", "NEW=3", "B=${A}", "C="]);
}

#[test]
fn a_deb_that_the_mirror_has_dropped_is_still_tried() {
    let with_curl = |version: &str| {
        let mut lock = fixture_lock();
        for name in ["curl", "libcurl4"] {
            let mut deb = lock.debs[0].clone();
            deb.name = name.parse().unwrap();
            deb.version = version.parse().unwrap();
            deb.path = format!("pool/main/c/curl/{name}_{version}.deb")
                .parse()
                .unwrap();
            deb.source = Origin::Debian;
            lock.debs.push(deb);
        }
        lock
    };
    for recipes_differ in [false, true] {
        let mut newer = with_curl("8");
        if recipes_differ {
            newer.asked.insert("pip".into(), vec!["other".into()]);
        }
        let pair = SetupPair::new(side("", with_curl("7")), side("", newer));
        assert_eq!(difference_names(&pair), ["apt.curl"]);
        for (mix, expected) in [(DifferenceSet::new(), "7"), (DifferenceSet::from([0]), "8")] {
            let mixed = MixedSetup::new(&pair, &mix);
            let mut resolved_lock = with_curl("9");
            mixed.restore_distro_debs(&mixed.recipe(), &mut resolved_lock);
            let curl = resolved_lock
                .debs
                .iter()
                .filter(|deb| deb.name.as_str().contains("curl"));
            assert_eq!(
                curl.map(|deb| deb.version.as_str()).collect::<Vec<_>>(),
                [expected; 2]
            );
        }
    }
}

#[test]
fn a_mix_moves_python_as_the_side_with_its_debs_does() {
    let with = |versions: [&str; 2], shared: Option<&str>| {
        let mut lock = fixture_lock();
        for (name, version) in ["curl", "zlib"].into_iter().zip(versions) {
            let mut deb = lock.debs[0].clone();
            deb.name = name.parse().unwrap();
            deb.version = version.parse().unwrap();
            deb.path = format!("pool/main/x/{name}/a.deb").parse().unwrap();
            deb.source = Origin::Debian;
            lock.debs.push(deb);
        }
        lock.debs.sort_by(|a, b| a.name.cmp(&b.name));
        lock.python_first = shared.map(|name| vec![name.parse().unwrap()]);
        lock
    };
    let (good, bad) = (with(["1", "1"], Some("zlib")), with(["2", "2"], None));
    let of_good = good.python_first.clone();
    let pair = SetupPair::new(side("", good), side("", bad));
    assert_eq!(difference_names(&pair), ["apt.curl", "apt.zlib"]);
    for (mix, expected) in [(&[][..], of_good), (&[0], None), (&[0, 1], None)] {
        let mix = DifferenceSet::from_iter(mix.iter().copied());
        let mixed = MixedSetup::new(&pair, &mix);
        let mut lock = with(["3", "3"], Some("curl"));
        mixed.restore_distro_debs(&mixed.recipe(), &mut lock);
        assert_eq!(lock.python_first, expected, "{mix:?}");
    }
}

#[test]
fn a_mix_has_the_patches_of_its_side_and_no_others() {
    let with_curl = |version: &str, patch: Option<&str>| {
        let mut lock = fixture_lock();
        let mut deb = lock.debs[0].clone();
        deb.name = "curl".parse().unwrap();
        deb.path = "pool/main/c/curl/curl.deb".parse().unwrap();
        deb.source = Origin::Debian;
        deb.version = version.parse().unwrap();
        lock.debs.push(deb.clone());
        if let Some(patch) = patch {
            deb.version = patch.parse().unwrap();
            lock.patches.push(deb);
        }
        lock
    };
    let mut bad = with_curl("7", Some("8"));
    bad.asked.insert("pip".into(), vec!["other".into()]);
    let pair = SetupPair::new(side("", with_curl("7", None)), side("", bad));
    for (mix, expected) in [(DifferenceSet::new(), "7"), (DifferenceSet::from([0]), "8")] {
        for mut lock in [with_curl("9", None), with_curl("7", Some("9"))] {
            let mixed = MixedSetup::new(&pair, &mix);
            mixed.restore_distro_debs(&mixed.recipe(), &mut lock);
            assert_eq!(lock.deb_versions()["curl"].as_str(), expected);
            assert_eq!(lock.format, lock.required_format());
        }
    }
}

#[test]
fn cudnn_differs_when_sharing_changes_but_not_when_its_wheel_version_does() {
    let with_cudnn = |version: &str, shared| {
        let mut lock = fixture_lock();
        lock.stack.cudnn = version.parse().ok();
        lock.stack.cudnn_shared = shared;
        side("cudnn: 9", lock)
    };
    assert_eq!(
        difference_names(&SetupPair::new(
            with_cudnn("9.10.2", true),
            with_cudnn("9.19.0", true)
        )),
        [""; 0]
    );
    let pair = SetupPair::new(with_cudnn("9.10.2", false), with_cudnn("9.10.2", true));
    assert_eq!(difference_names(&pair), ["cudnn"]);
    assert!(
        MixedSetup::new(&pair, &DifferenceSet::from([0]))
            .preferences()
            .stack
            .cudnn_shared
    );
}

#[test]
fn extensions_stages_image_settings_and_steps_count_as_differences() {
    let good = side("pip: [{name: ops==1, from: source}]", fixture_lock());
    let bad = "pip: [{name: ops==2, from: source}]\nimage: {workdir: /app}\nstages: {build: }
steps: [{copy: /a, from: build, to: /a}]";
    let pair = SetupPair::new(good, side(bad, fixture_lock()));
    assert_eq!(
        difference_names(&pair),
        ["pip.ops", "stages", "image", "step"]
    );
    let recipe = MixedSetup::new(&pair, &DifferenceSet::from([0, 3])).recipe();
    assert_eq!(
        (recipe.extensions[0].to_string(), &recipe.image.workdir),
        ("ops==2".into(), &None)
    );
    assert!(recipe.stage("build").is_some(), "the step needs it");
}

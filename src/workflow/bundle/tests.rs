//! Tests that the format 1 fixture opens, and that damaged or malicious bundles are refused.
//!
//! A bundle is one archive with everything that an offline build needs.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::copied_tree::{CopiedEntry, CopiedEntryKind, CopiedTree};
use super::open::{BundleReader, LockedRecipes};
use super::{HEADER_NAME, MANIFEST_NAME, local_file_paths};
use crate::host::Terminal;
use crate::host::store::{Http, Store};
use crate::model::{Blob, ExitClass, Result};
use crate::plan::LocalFiles;
use crate::recipe::Step;
use crate::resolve::check_up_to_date;

const FIXTURE: &[u8] = include_bytes!("../../../tests/fixtures/formats/bundle-1.tar");

type TarMembers = Vec<(String, Vec<u8>)>;

fn store(folder: &Path) -> Store {
    Store::new(folder, Http::new(true), Terminal::new(true, false))
}

fn read(bytes: &[u8]) -> (Result<LockedRecipes>, TempDir) {
    let folder = TempDir::new().unwrap();
    let reader = BundleReader {
        path: folder.path().join("bundle.tar"),
        store: store(folder.path()),
    };
    fs::write(&reader.path, bytes).unwrap();
    (
        reader
            .read(&folder.path().join("opened"))
            .map(|(recipes, _)| recipes),
        folder,
    )
}

#[track_caller]
fn assert_refused(bytes: &[u8], expected: &str) {
    let error = read(bytes).0.map(drop).unwrap_err();
    assert!(
        error.exit_class == ExitClass::Input && error.finding.message.contains(expected),
        "{}",
        error.finding.message
    );
}

/// Returns the fixture with its tar entries changed.
fn with_members(change: impl FnOnce(&mut TarMembers)) -> Vec<u8> {
    let member = |entry: io::Result<tar::Entry<_>>| {
        let mut entry = entry.unwrap();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        (entry.path().unwrap().display().to_string(), bytes)
    };
    let mut members = tar::Archive::new(FIXTURE)
        .entries()
        .unwrap()
        .map(member)
        .collect();
    change(&mut members);
    let mut tar = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        // The name is set directly, because the tar crate refuses to write `..`.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        tar.append(&header, bytes.as_slice()).unwrap();
    }
    tar.into_inner().unwrap()
}

/// Returns the fixture with a changed manifest, and a header that has the new hash.
fn with_manifest(change: impl FnOnce(&mut Value)) -> Vec<u8> {
    with_members(|members| {
        let mut manifest = serde_json::from_slice(&members[1].1).unwrap();
        change(&mut manifest);
        let text = manifest.to_string().into_bytes();
        members[0] = (
            HEADER_NAME.into(),
            json!({"format": 1, "manifest": Blob::of(&text)})
                .to_string()
                .into(),
        );
        members[1] = (MANIFEST_NAME.into(), text);
    })
}

/// Returns the fixture with `old` replaced by `new` in its recipe.
fn with_recipe(old: &str, new: &str) -> Vec<u8> {
    with_manifest(|manifest| {
        let recipe = manifest["recipe"].as_str().unwrap();
        assert!(recipe.contains(old), "{recipe}");
        manifest["recipe"] = recipe.replace(old, new).into();
    })
}

#[tokio::test]
async fn a_bundle_of_format_1_opens_whole() {
    let (recipes, folder) = read(FIXTURE);
    let (mut recipe, lock) = recipes.unwrap().remove(0);
    check_up_to_date(&lock, &recipe).await.unwrap();
    assert_eq!(recipe.name.reference().as_str(), "fixture:latest");
    assert_eq!(
        fs::read_to_string(&local_file_paths(&mut recipe)[0]).unwrap(),
        "#!/bin/sh\n"
    );
    let layer = lock.base.unwrap().layers[0]
        .trim_start_matches("sha256:")
        .parse()
        .unwrap();
    assert!(store(folder.path()).path(&layer).is_file());

    let copies = recipe.steps.iter().map(|step| match step {
        Step::Copy { from, .. } => format!("{:?}", LocalFiles::gather(from, None).unwrap().entries),
        other => other.to_string(),
    });
    let folder = r#"[("", Folder), ("bin", Folder), ("bin/go", File { mode: 493 }), ("bin/notes", Link("../notes.txt")), ("empty", Folder), ("notes.txt", File { mode: 420 })]"#;
    assert_eq!(
        copies.collect::<Vec<_>>(),
        [folder, r#"[("notes.txt", File { mode: 420 })]"#]
    );
}

#[test]
fn each_kind_of_damage_has_its_own_error() {
    assert_refused(b"os: debian 12\n", "is not a bundle");
    assert_refused(
        &with_members(|members| members[0].1 = br#"{"format": 2}"#.into()),
        "has format 2",
    );
    assert_refused(
        &with_members(|members| members[1].1.push(b' ')),
        "its manifest does not match its hash",
    );
    assert_refused(
        &with_members(|members| members.push(("../escape".into(), vec![]))),
        "unexpected file `../escape`",
    );
    assert_refused(
        &with_members(|members| members.push(members[2].clone())),
        "unexpected file `sha256/",
    );
    for position in 2..6 {
        assert_refused(
            &with_members(|members| members[position].1[0] ^= 1),
            "does not match its hash",
        );
        assert_refused(
            &with_members(|members| members[position].1.push(0)),
            "does not match its hash",
        );
        assert_refused(
            &with_members(|members| drop(members.remove(position))),
            "it lacks",
        );
    }
    assert_refused(
        &with_manifest(|manifest| manifest["base"]["layers"][0] = manifest["files"][0].clone()),
        "not the image that is locked",
    );
    assert_refused(
        &with_manifest(|manifest| manifest["base"] = Value::Null),
        "not the image that is locked",
    );
}

#[test]
fn paths_and_links_cannot_escape_the_unpack_folder() {
    let with_entry = |entry: Value| {
        with_manifest(|manifest| {
            manifest["copies"][0]["entries"]
                .as_array_mut()
                .unwrap()
                .push(entry)
        })
    };
    for path in ["../up", "/absolute", "bin/../../up", "", "."] {
        assert_refused(
            &with_entry(json!({"path": path, "kind": "folder"})),
            "leads outside",
        );
    }
    for target in ["/absolute", "../../up", "notes/../..", ""] {
        assert_refused(
            &with_entry(json!({"path": "bin/link", "kind": "link", "target": target})),
            "leads outside",
        );
    }
    assert_refused(
        &with_entry(json!({"path": "bin", "kind": "link", "target": "empty"})),
        "have the same path",
    );
    assert_refused(
        &with_recipe("steps:\n", "steps:\n- {copy: other, to: /other}\n"),
        "files that it does not hold",
    );
    assert_refused(
        &with_recipe("steps:\n", "extends: other.yaml\nsteps:\n"),
        "`extends` works only",
    );
    assert_refused(
        &with_recipe("steps:\n", "pip: [-r other.txt]\nsteps:\n"),
        "`pip` takes requirements",
    );

    // Every path in the recipe is replaced with that of an unpacked file.
    let (recipes, folder) = read(&with_recipe("installers/cuda.run", "../../cuda.run"));
    assert!(
        local_file_paths(&mut recipes.unwrap()[0].0)[0]
            .starts_with(folder.path().join("opened/0/file-0"))
    );
}

proptest! {
    #![proptest_config(crate::tests::seeded(256))]

    #[test]
    fn a_tree_that_is_accepted_stays_in_its_folder(
        entries in prop::collection::vec(("[ab](/[ab]){0,2}", prop::option::of(r"(\.\.|\.|a|b)(/(\.\.|a|b)){0,2}")), 1..4)
    ) {
        let entry = |(path, target)| match target {
            Some(target) => CopiedEntry { path, kind: CopiedEntryKind::Link { target } },
            None => CopiedEntry { path, kind: CopiedEntryKind::Folder },
        };
        let entries = entries.into_iter().map(entry).collect();
        let tree = CopiedTree { is_folder: true, entries, mode: None };
        let folder = TempDir::new()?;
        let root = folder.path().canonicalize()?.join("root");
        if tree.check().is_ok() && tree.unpack(&store(&root), &root).is_ok() {
            let mut targets =
                tree.entries.iter().flat_map(|entry| root.join(&entry.path).canonicalize());
            prop_assert!(targets.all(|target| target.starts_with(&root)));
        }
        prop_assert!(fs::read_dir(folder.path())?.count() <= 1);
    }

    #[test]
    fn a_truncated_bundle_is_refused(length in 0..FIXTURE.len() - 1536) {
        let (result, _folder) = read(&FIXTURE[..length]);
        prop_assert!(result.is_err_and(|error| error.exit_class == ExitClass::Input));
    }
}

//! Tests the linking of conda packages into layers.

use std::io::{self, Write};

use proptest::prelude::*;
use serde_json::json;
use tar::EntryType;
use tempfile::TempDir;

use super::*;
use crate::formats::tar_entries::{self, EPOCH, TarEntry};
use crate::host::Terminal;
use crate::host::store::Http;
use crate::model::Sha256;
use crate::model::conda::ChannelName;
use crate::tests::seeded;

const PLACEHOLDER: &str = "/build/placehold";

/// A path and its content. `-> TARGET` is a symlink, and `=> TARGET` is a hard link.
type Member<'a> = (&'a str, &'a str);

fn tar_of(members: &[Member]) -> Vec<u8> {
    let mut tar = Vec::new();
    for (path, content) in members {
        let entry = match content.split_once(' ') {
            Some(("->", target)) => TarEntry::symlink(*path, target),
            Some(("=>", target)) => TarEntry::hard_link(*path, target, false),
            _ => TarEntry::file(*path, content.len() as u64, false),
        };
        entry.write(&mut tar, content.as_bytes()).unwrap();
    }
    tar_entries::write_end(&mut tar).unwrap();
    tar
}

/// Returns a `.conda` file that lists `listed` and holds `members`.
fn dot_conda(listed: &[Member], members: &[Member]) -> Vec<u8> {
    let paths = listed.iter().map(|(path, content)| {
        let placeholder = content.contains(PLACEHOLDER).then_some(PLACEHOLDER);
        json!({"_path": path, "sha256": Sha256::of(content), "prefix_placeholder": placeholder})
    });
    let paths = json!({"paths": Vec::from_iter(paths)}).to_string();
    let info = [("info/index.json", "{}"), ("info/paths.json", &paths)];
    let mut zip = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
    for (name, tar) in [("info", tar_of(&info)), ("pkg", tar_of(members))] {
        let options = zip::write::SimpleFileOptions::default();
        let options = options.compression_method(zip::CompressionMethod::Stored);
        zip.start_file(format!("{name}-a.tar.zst"), options)
            .unwrap();
        zip.write_all(&zstd::encode_all(&tar[..], 1).unwrap())
            .unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// The result of linking: the content of each path outside `conda-meta`, and the modules' list.
type Installed = (BTreeMap<String, String>, String);

/// Links archives in order. Each says whether it gets a layer of its own.
fn install(extension: &str, archives: &[(Vec<u8>, bool)]) -> Result<Installed> {
    let folder = TempDir::new().unwrap();
    let store = Store::new(folder.path(), Http::new(true), Terminal::default());
    let mut own_layers = Vec::new();
    let mut shared = Vec::new();
    let mut install_order = Vec::new();
    for (position, (bytes, has_own_layer)) in archives.iter().enumerate() {
        let mut writer = store.writer().unwrap();
        writer.write_all(bytes).unwrap();
        let name = SafeName::sanitize(&format!("p{position}"));
        install_order.push(name.clone());
        let package = CondaPackage {
            file: SafeName::sanitize(&format!("{name}.{extension}")),
            name,
            version: SafeName::sanitize("1"),
            build: SafeName::sanitize("0"),
            build_number: 0,
            channel: ChannelName::conda_forge(),
            subdir: SafeName::sanitize("noarch"),
            noarch: None,
            license: None,
            blob: writer.finish().unwrap(),
            depends: Vec::new(),
            provides: BTreeMap::new(),
        };
        if *has_own_layer {
            own_layers.insert(0, vec![package]);
        } else {
            shared.push(package);
        }
    }
    let groups = own_layers.into_iter().chain([shared]);
    let groups = groups.map(|packages| CondaGroup {
        packages,
        site_packages: None,
        overrides: BTreeMap::new(),
    });
    let layers = CondaLayers {
        groups: groups.collect(),
        install_order,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    let unpacker = Unpacker::new(store.clone(), Default::default());
    let linked = runtime.unwrap().block_on(layers.link(&unpacker))?;

    let mut files = BTreeMap::<String, String>::new();
    for layer in linked.layers() {
        let mut seen = BTreeSet::new();
        tar_entries::for_each_entry(&mut store.open(&layer, "a layer")?, |entry, data| {
            assert!(seen.insert(entry.path.clone()), "a layer repeats a path");
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).replace("opt/conda/", "");
            let path = text(&entry.path);
            let mut bytes = Vec::new();
            data.read_to_end(&mut bytes)?;
            match entry.kind() {
                // As in Docker, a folder replaces a lower layer's symlink.
                EntryType::Directory => files.remove(&path),
                EntryType::Symlink => files.insert(path, format!("-> {}", text(&entry.link))),
                EntryType::Link => files.insert(path, files[&text(&entry.link)].clone()),
                _ => files.insert(path, String::from_utf8_lossy(&bytes).into()),
            };
            Ok(())
        })
        .unwrap();
    }
    files.retain(|path, _| !path.starts_with("conda-meta/"));
    let ContextContent::Text { text, .. } = linked.modules.content else {
        panic!("the list of modules is text")
    };
    Ok((files, text))
}

fn install_one(members: &[Member]) -> Result<Installed> {
    install("conda", &[(dot_conda(members, members), false)])
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn layers_equal_installing_the_packages_in_order(
        packages in prop::collection::vec(
            (
                prop::sample::subsequence(vec!["a", "lib/b", "lib64/c", "lib/c", "twin"], 0..5),
                prop::sample::select(vec!["x", "y", "z"]),
                any::<bool>(),
            ),
            1..5,
        ),
    ) {
        let link = [("lib64", "-> lib")];
        let mut archives = vec![(dot_conda(&link, &link), packages[0].2)];
        let mut expected = BTreeMap::from([("lib64".to_owned(), "-> lib".to_owned())]);
        for (mut paths, content, has_own_layer) in packages {
            paths.dedup_by_key(|path| path.replace("lib64", "lib"));
            let listed = Vec::from_iter(paths.iter().map(|path| (*path, content)));
            let mut members = listed.clone();
            if let [("a", _), .., ("twin", twin)] = &mut members[..] {
                *twin = "=> a";
            }
            archives.push((dot_conda(&listed, &members), has_own_layer));
            let placed = paths.iter().map(|path| path.replace("lib64", "lib"));
            expected.extend(placed.map(|path| (path, content.to_owned())));
        }
        prop_assert_eq!(install("conda", &archives).unwrap().0, expected);
    }

    #[test]
    fn a_damaged_archive_is_refused_or_gives_the_same_files(
        position in any::<prop::sample::Index>(),
        is_cut in any::<bool>(),
    ) {
        let members = [("bin/tool", "some text"), ("lib/x", "more text")];
        let mut bytes = dot_conda(&members, &members);
        let position = position.index(bytes.len());
        if is_cut {
            bytes.truncate(position);
        } else {
            bytes[position] ^= 4;
        }
        match install("conda", &[(bytes, false)]) {
            Ok(installed) => prop_assert_eq!(installed, install_one(&members).unwrap()),
            Err(error) => prop_assert!(error.has_cause(Cause::StepFailed), "{}", error),
        }
    }
}

#[test]
fn a_path_or_link_that_leads_outside_is_refused() {
    let cases: [&[Member]; 10] = [
        &[("../../etc/passwd", "x")],
        &[("/etc/passwd", "x")],
        &[("lib/.wh.python", "x")],
        &[("etc", "-> /etc"), ("etc/passwd", "x")],
        &[("lib/up", "-> ../../etc")],
        &[("here", "-> ."), ("up", "-> here/..")],
        &[("here", "-> ."), ("here/up", "-> ..")],
        &[("shadow", "=> /etc/shadow")],
        &[("shadow", "=> ../../etc/shadow")],
        &[("file", "x"), ("file/below", "x")],
    ];
    for members in cases {
        let error = install_one(members).expect_err(members[0].0);
        assert!(error.has_cause(Cause::StepFailed), "{error}");
    }
    for unlisted in [("../x", "x"), ("/x", "x"), ("x", "-> /etc")] {
        assert!(install("conda", &[(dot_conda(&[], &[unlisted]), false)]).is_err());
    }
    let error = install("conda", &[(dot_conda(&[("a", "x")], &[]), false)]).unwrap_err();
    assert!(error.to_string().contains("it lists a, but lacks it"));
    let error = install("conda", &[(dot_conda(&[(".", "x")], &[]), false)]).unwrap_err();
    assert!(
        error.to_string().contains("the environment's own folder"),
        "{error}"
    );
}

#[test]
fn an_old_package_is_linked_from_its_lists() {
    let script = format!("#!{PLACEHOLDER}/bin/python");
    let has_prefix = format!("{PLACEHOLDER} text bin/a b\n{PLACEHOLDER} binary lib/c\nd\n");
    let tar = tar_of(&[
        ("bin/a b", &script),
        ("lib/c", &format!("{PLACEHOLDER}/x\0end")),
        ("d", "/opt/anaconda1anaconda2anaconda3"),
        ("unlisted", "x"),
        ("info/index.json", "{}"),
        ("info/files", "bin/a b\nlib/c\nd\n"),
        ("info/has_prefix", &has_prefix),
    ]);
    let mut bytes = Vec::new();
    let mut compressed = bzip2::read::BzEncoder::new(&tar[..], bzip2::Compression::fast());
    compressed.read_to_end(&mut bytes).unwrap();
    let (files, _) = install("tar.bz2", &[(bytes, false)]).unwrap();
    let expected = json!({
        "bin/a b": "#!/opt/conda/bin/python",
        "lib/c": "/opt/conda/x\0\0\0\0\0\0\0end",
        "d": "/opt/conda",
    });
    assert_eq!(json!(files), expected);
}

#[test]
fn bytecode_is_compiled_again_only_if_it_was_not_made_from_its_source() {
    let header = |time: u32| [&b"ab\r\n\0\0\0\0"[..], &time.to_le_bytes()].concat();
    let mut ledger = bytecode::BytecodeLedger::default();
    for (name, time, has_placeholder) in
        [("same", 7, false), ("old", 6, false), ("patched", 7, true)]
    {
        let mut entry = TarEntry::file(name, 0, false);
        entry.modified = 7;
        let source = format!("lib/{name}.py");
        (ledger.note_file(&source, &entry, has_placeholder, &mut io::empty())).unwrap();
        let compiled = format!("lib/__pycache__/{name}.cpython-312.pyc");
        let head = ledger.note_file(&compiled, &entry, false, &mut &header(time)[..]);
        assert_eq!(head.unwrap().into_inner(), header(EPOCH as u32));
    }
    let stale = ledger.modules_to_compile(None);
    assert_eq!(stale, ["lib/old.py", "lib/patched.py"]);
}

//! Compares the layer builder's image with the Dockerfile builder's, and with its own from another
//! cache, time zone and umask.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::project::{Outcome, Project, sh, write};
use crate::skip::lacks_docker;
use crate::{nvidia, python};

/// A script that builds debs large enough for layers of their own. They use what dpkg does besides
/// unpacking: maintainer scripts, conffiles, diversions and `Replaces`.
const LARGE_DEBS: &str = r#"
    seed() { python3 -c "import random, sys; sys.stdout.buffer.write(random.Random('$1').randbytes($2))"; }
    start() {
        mkdir -p "$1/DEBIAN" "$1/usr/lib/$1" && cd "$1" && seed "$1" 10100000 > "usr/lib/$1/bulk"
        printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n%b' "$1" "$2" > DEBIAN/control
    }
    script() { printf '#!/bin/sh -e\n%s\n' "$2" > "DEBIAN/$1" && chmod 755 "DEBIAN/$1"; }
    pack() { dpkg-deb -Znone --root-owner-group --build . "$out" >&2 && cd ..; }
    finish() { find usr -type f -exec md5sum {} + > DEBIAN/md5sums && pack; }

    start sumless
    ln usr/lib/sumless/bulk usr/lib/sumless/hard && echo text > usr/lib/sumless/small && ln -s small usr/lib/sumless/soft
    pack

    start whole
    mkdir -p etc usr/bin usr/local/cuda-12.9/lib64
    for file in etc/whole.conf usr/bin/raised 'usr/lib/whole/a name' usr/lib/whole/edited usr/lib/whole/removed \
        usr/local/cuda-12.9/lib64/libcufft_static.a; do seed same 300000 > "$file"; done
    chmod 4755 usr/bin/raised
    ln usr/lib/whole/bulk usr/lib/whole/hard && ln -s bulk usr/lib/whole/soft
    echo /etc/whole.conf > DEBIAN/conffiles
    script postinst 'cd /usr/lib/whole; sha256sum bulk > sum; echo more >> edited; rm removed; chown daemon:mail sum'
    finish

    start diverted
    script preinst 'dpkg-divert --package other --divert /usr/lib/diverted/moved --rename /usr/lib/diverted/bulk'
    finish

    start older
    touch usr/lib/older/own
    finish
    start replacing 'Depends: older\nReplaces: older\n'
    mkdir usr/lib/older && seed newer 300000 > usr/lib/older/bulk
    finish"#;

const LIBRARIES: &str = r#"
    mkdir -p nvidia/twin/lib
    printf twin > nvidia/twin/lib/libtwin.so.1
    printf OTHER > nvidia/twin/lib/libother.so.1"#;

const APP: &str = r#"
    mkdir -p tool app-1.0.dist-info app-1.0.data/scripts app-1.0.data/data/share app-1.0.data/headers
    printf 'def main():\n    print({"a", "b"} & {"a"})\n' > tool/__init__.py
    echo 'print "old"' > tool/broken.py
    printf '#!python\nprint("script")\n' > app-1.0.data/scripts/script && chmod 755 app-1.0.data/scripts/script
    echo text | tee app-1.0.data/data/share/text > app-1.0.data/headers/app.h
    printf '[console_scripts]\nlaunched = tool:main [extra]\n' > app-1.0.dist-info/entry_points.txt"#;

const KEYS: &str = "
cuda: {version: 12.9, profile: runtime}
apt: [whole, sumless, diverted, replacing, cuda-cudart-12-9]
pip: [app]
steps:
  - run: mkdir /app
  - run: rm -r /usr/share/common-licenses /etc/issue && ln -s /app /etc/issue && chmod 700 /srv && chown man /app";

fn project() -> Project {
    let project = Project::with_stand_ins("");
    let server = &project.server;
    let base = project.build_base_with("python3-venv ca-certificates");
    project.write_recipe(&format!("os: debian 12\nbase: {base}{KEYS}"));
    nvidia::publish_toolkit(&nvidia::repository(server), "12.9.0", 37);
    let libraries = [
        ("usr/local/cuda-12.9/lib64/libtwin.so.1", "twin"),
        ("usr/local/cuda-12.9/lib64/libother.so.1", "other"),
    ];
    nvidia::publish_deb(
        &nvidia::repository(server),
        "libcublas-12-9",
        "12.9.37.1-1",
        "",
        &libraries,
    );
    sh(
        TempDir::new().unwrap().path(),
        &format!(
            "umask 022; out={}{LARGE_DEBS}",
            nvidia::repository(server).display()
        ),
    );
    nvidia::sign(server);
    for (name, requires, files) in [
        ("app", &["nvidia-twin"][..], APP),
        ("nvidia-twin", &[], LIBRARIES),
    ] {
        let tree = TempDir::new().unwrap();
        sh(tree.path(), files);
        python::publish_with_files(server, "simple", name, "1.0", requires, &tree);
    }
    project
}

pub fn layer_ids(image: &str) -> Vec<String> {
    let listed = sh(
        "/".as_ref(),
        &format!("docker inspect --format '{{{{json .RootFS.Layers}}}}' {image}"),
    );
    serde_json::from_str(&listed).unwrap()
}

/// A script that lists every file of an image with its hash. It omits the hashes of files that each
/// installer writes differently, and of caches that hold a time.
const INSPECT: &str = r#"
    find / -xdev \( -path /proc -o -path /sys -o -path /dev -o -name hostname -o -name hosts \) -prune \
        -o -type f -printf '%p %m %u:%g\n' \
            ! -name '*.pyc' ! -name RECORD ! -name INSTALLER ! -name launched -exec sha256sum {} + \
        -o ! -type f -printf '%p %y %m %u:%g %l\n'
    find /usr/lib -path '/usr/lib/whole/*' -printf '%p %n\n'; env | grep -v ^HOSTNAME"#;

/// Builds the project again with the Dockerfile builder, and asserts that its files and variables
/// are those of the project's image. Returns their listing.
pub fn assert_builders_agree(project: &Project) -> BTreeSet<String> {
    let name = &project.name;
    project
        .run(&format!(
            "build --no-verify --builder dockerfile --tag {name}-oracle"
        ))
        .exits(0);
    let [ours, oracle] = ["", "-oracle"].map(|suffix| project.run_in_image(suffix, INSPECT));
    let [ours, oracle] =
        [ours, oracle].map(|text| BTreeSet::from_iter(text.lines().map(str::to_owned)));
    assert!(
        ours.iter()
            .any(|line| line.ends_with("  /var/lib/dpkg/status"))
    );
    assert_eq!(
        (
            Vec::from_iter(ours.difference(&oracle)),
            Vec::from_iter(oracle.difference(&ours))
        ),
        (vec![], vec![])
    );
    ours
}

#[test]
fn both_builders_give_the_same_files_and_one_lock_the_same_layers() {
    if lacks_docker() {
        return;
    }
    let mut project = project();
    let name = project.name.clone();
    project.run("build --no-verify").exits(0);
    assert!(assert_builders_agree(&project).contains("/usr/lib/whole/hard 2"));

    let works = "dpkg --audit; apt-get -qq check; launched; script; pip check; ls /usr/lib/diverted
        find /opt/venv -type l -name '*.so*' -printf '%l\n'; find /usr/local -name '*.a'
        pip uninstall -qy --root-user-action=ignore app; ls /opt/venv/bin | grep -e launched -e script || true
        apt-get -qq purge whole > /dev/null 2>&1; ls /usr/lib/whole";
    assert_eq!(
        project.run_in_image("", works),
        "{'a'}\nscript\nNo broken requirements found.\nmoved\n/usr/local/cuda-12.9/lib64/libtwin.so.1\nsum\n"
    );
    let install =
        "apt-get update -o Dir::Etc::SourceParts=/dev/null && apt-get install --yes hello && hello";
    assert!(
        sh(
            "/".as_ref(),
            &format!("docker run --rm --network=host {name} sh -c '{install}'")
        )
        .ends_with("world!\n")
    );

    let before = layer_ids(&name);
    python::publish(&project.server, "simple", "small", "1.0", &[]);
    let lock = project.read("cudabox.yaml.lock");
    let more = project
        .run(&format!(
            "build --no-verify --json --set pip=[app,small] --tag {name}-more"
        ))
        .exits(0)
        .json();
    let is_cached = |json: &Value, title: &str| {
        json["costs"]
            .as_array()
            .unwrap()
            .iter()
            .find(|cost| cost["title"] == title)
            .unwrap()["cached"]
            == true
    };
    assert!(
        is_cached(&more, "CUDA's wheels, for the frameworks")
            && !is_cached(&more, "Other Python packages")
    );
    let new_layers = layer_ids(&format!("{name}-more"))
        .into_iter()
        .filter(|layer| !before.contains(layer));
    assert_eq!(
        new_layers.count(),
        3,
        "the small wheels, their caches and the lock"
    );
    write(&project.path("cudabox.yaml.lock"), &lock);

    let cache = TempDir::new().unwrap();
    let shared_cache = concat!(env!("CARGO_TARGET_TMPDIR"), "/cache");
    sh(
        cache.path(),
        &format!(
            "for part in {shared_cache}/*; do [ $part = {shared_cache}/store-v1 ] || ln -s $part; done"
        ),
    );
    sh("/".as_ref(), &format!("docker rmi {name}"));
    project.env.extend([
        ("CUDABOX_CACHE", cache.path().display().to_string()),
        ("TZ", "Pacific/Chatham".into()),
    ]);
    for (_, value) in &mut project.env {
        *value = value.replace("127.0.0.1", "localhost");
    }
    let build = project.command("build --no-verify --locked");
    let mut with_umask = Command::new("sh");
    with_umask
        .args(["-c", r#"umask 077; exec "$@""#, "sh"])
        .arg(build.get_program())
        .args(build.get_args());
    with_umask
        .current_dir(project.path(""))
        .envs(project.env.clone());
    Outcome::of(&with_umask.output().unwrap())
        .exits(0)
        .says("Building the recipe's apt packages");
    assert_eq!(layer_ids(&name), before);
}

/// On fuse-overlayfs, a base's file comes back if a script replaces it and then removes it.
#[test]
fn a_cache_of_the_base_is_removed_although_a_script_replaced_it() {
    if lacks_docker() {
        return;
    }
    let project = Project::small("");
    // Every script must run ldconfig. The system's does, because it installs libssl3 again.
    let postinst = [("DEBIAN/postinst", "#!/bin/sh\nldconfig\n")];
    let repository = nvidia::repository(&project.server);
    nvidia::publish_deb(&repository, "libcublas-12-9", "12.9.37.1-1", "", &postinst);
    nvidia::sign(&project.server);
    // The trailing `-` makes apt remove the package.
    let base = project.build_base_with("libssl3-");
    let cuda = "cuda: {version: 12.9, profile: runtime}";
    project.write_recipe(&format!("os: debian 12\nbase: {base}\n{cuda}"));
    project.run("build --no-verify").exits(0);
    let list = |suffix| project.run_in_image(suffix, "ls /var/cache/ldconfig");
    assert_eq!([list("-base"), list("")], ["aux-cache\n", ""]);
}

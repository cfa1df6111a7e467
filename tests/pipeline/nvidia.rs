//! A stand-in for NVIDIA's apt repository. Like the real one it is flat, signed and append-only,
//! and its tiny packages have the real ones' names, versions and dependencies.

use std::path::Path;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use tempfile::TempDir;

use crate::project::{sh, write};
use crate::server::Server;

/// Returns a script that prints its CUDA version as nvcc does.
pub fn fake_nvcc(series: &str) -> String {
    format!("#!/bin/sh\necho release {series}\n")
}

/// Builds a package in `folder`. `files` holds the path and text of each file in it.
pub fn publish_deb(
    folder: &Path,
    name: &str,
    version: &str,
    depends: &str,
    files: &[(&str, &str)],
) {
    let tree = TempDir::new().unwrap();
    let depends = if depends.is_empty() {
        String::new()
    } else {
        format!("Depends: {depends}\n")
    };
    let control = format!(
        "Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: test\n{depends}Description: test\n"
    );
    write(&tree.path().join("DEBIAN/control"), &control);
    for (path, text) in files {
        write(&tree.path().join(path), text);
    }
    pack_deb(tree.path(), folder);
}

/// Packs `tree` as a deb in `folder`.
///
/// The same tree gives the same bytes throughout a run, so the tests share the cached layers of
/// CUDA and of everything above it, such as Python. The next run gets other bytes, and therefore
/// builds those layers with its own code although the cache is kept.
pub fn pack_deb(tree: &Path, folder: &Path) {
    static RUN_START: LazyLock<u64> = LazyLock::new(|| UNIX_EPOCH.elapsed().unwrap().as_secs());
    // dpkg-deb gives this time to every newer file. A file's clock can lag behind this one.
    let time = *RUN_START - 1;
    let folder = folder.display();
    sh(
        tree,
        &format!(
            "chmod -R 755 . && mkdir -p {folder} && SOURCE_DATE_EPOCH={time} dpkg-deb -Zgzip --build . {folder}"
        ),
    );
}

/// Builds the packages of one CUDA release in `folder`, with the build number `build`.
pub fn publish_toolkit(folder: &Path, release: &str, build: u32) {
    let (series, _) = release.rsplit_once('.').unwrap();
    let dashed = series.replace('.', "-");
    let part = format!("{series}.{build}");
    let home = format!("usr/local/cuda-{series}");
    let add = |name: &str, version: &str, depends: &str, files: &[(&str, &str)]| {
        let depends = depends
            .replace("-X", &format!("-{dashed}"))
            .replace("PART", &part);
        publish_deb(
            folder,
            &name.replace("-X", &format!("-{dashed}")),
            &format!("{version}-1"),
            &depends,
            files,
        );
    };
    let library = |name: &str| format!("{home}/lib64/{name}");
    add("cuda-toolkit-config-common", &part, "", &[]);
    add(
        "cuda-cudart-X",
        &part,
        "cuda-toolkit-config-common",
        &[
            (&library("cudart"), &part),
            (&format!("{home}/bin/.keep"), ""),
        ],
    );
    add(
        "cuda-cudart-dev-X",
        &part,
        "cuda-cudart-X (>= PART)",
        &[
            (&library("libcudart_static.a"), ""),
            (&library("libcublas_static.a"), ""),
        ],
    );
    add("cuda-crt-X", &part, "", &[]);
    add(
        "cuda-nvcc-X",
        &part,
        "cuda-cudart-dev-X, cuda-crt-X",
        &[(&format!("{home}/bin/nvcc"), &fake_nvcc(series))],
    );
    add("cuda-nvrtc-X", &part, "", &[]);
    add("libcublas-X", &format!("{part}.1"), "", &[]);
    add("cuda-compiler-X", release, "cuda-nvcc-X (>= PART)", &[]);
    add(
        "cuda-libraries-X",
        release,
        "cuda-cudart-X (>= PART), libcublas-X (>= PART.1)",
        &[],
    );
    add("cuda-demo-suite-X", &part, "cuda-drivers", &[]);
}

/// Builds the packages of one cuDNN 9 release for CUDA `major` in `folder`.
pub fn publish_cudnn(folder: &Path, version: &str, major: u32) {
    let version = format!("{version}-1");
    let name = |part| format!("libcudnn9{part}-cuda-{major}");
    publish_deb(folder, &name(""), &version, "", &[]);
    publish_deb(folder, &name("-headers"), &version, "", &[]);
    publish_deb(
        folder,
        &name("-dev"),
        &version,
        &format!(
            "{} (= {version}), {} (= {version})",
            name(""),
            name("-headers")
        ),
        &[],
    );
}

/// Returns the folder that holds the repository's packages and indexes.
pub fn repository(server: &Server) -> std::path::PathBuf {
    server.root().join("cuda/repos/debian12/x86_64")
}

/// Publishes CUDA 12.8.0, 12.8.1, 12.9.0 and 13.0.2, with cuDNN and NCCL for both major versions.
pub fn publish_all(server: &Server) {
    let folder = repository(server);
    for (release, build) in [
        ("12.8.0", 57),
        ("12.8.1", 90),
        ("12.9.0", 37),
        ("13.0.2", 96),
    ] {
        publish_toolkit(&folder, release, build);
    }
    for (version, major) in [("9.10.2.21", 12), ("9.14.0.64", 12), ("9.14.0.64", 13)] {
        publish_cudnn(&folder, version, major);
    }
    for version in [
        "2.25.1-1+cuda12.8",
        "2.27.3-1+cuda12.9",
        "2.28.3-1+cuda13.0",
    ] {
        publish_deb(&folder, "libnccl2", version, "", &[]);
        publish_deb(
            &folder,
            "libnccl-dev",
            version,
            &format!("libnccl2 (= {version})"),
            &[],
        );
    }
    publish_deb(&folder, "cuda-drivers", "580.95.05-1", "", &[]);
    sign(server);
}

/// Indexes and signs the packages that are in the repository now.
pub fn sign(server: &Server) {
    let script = r#"
        export GNUPGHOME="$root/gnupg"
        if [ ! -d "$GNUPGHOME" ]; then
            mkdir -m 700 "$GNUPGHOME"
            gpg --batch --passphrase '' --quick-generate-key test rsa2048 sign never
            gpg --armor --export | tee 3bf863cc.pub > "$root/key.asc"
            gpg --with-colons --fingerprint | grep -m1 ^fpr | cut -d: -f10 > "$root/fingerprint"
        fi
        dpkg-scanpackages --multiversion . > Packages
        gzip -9nkf Packages
        { printf 'Origin: NVIDIA\nLabel: NVIDIA CUDA\nArchitecture: x86_64\nDate: %s\nSHA256:\n' "$(date -Ru)"
          for file in Packages Packages.gz; do echo " $(sha256sum < $file | cut -c-64)     $(wc -c < $file) $file"; done
          echo 'Acquire-By-Hash: no'; } > Release
        gpg --batch --yes --digest-algo SHA256 --clearsign --output InRelease Release
        gpgconf --kill gpg-agent"#;
    sh(
        &repository(server),
        &format!("root={}\n{script}", server.root().display()),
    );
}

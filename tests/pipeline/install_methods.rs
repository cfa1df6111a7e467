//! Tests each way of installing CUDA and cuDNN, with stand-ins that have the documented names,
//! layouts and options of NVIDIA's installers and archives.

use std::path::Path;

use serde_json::json;

use crate::nvidia::{self, fake_nvcc, publish_deb};
use crate::project::{DEBIAN, Project, sh, write};
use crate::server::Server;
use crate::skip::lacks_docker;

/// Packs `files` under one top folder, and returns the archive's entry for a redistribution
/// manifest.
fn publish_archive(folder: &Path, path: &str, files: &[(&str, &str)]) -> serde_json::Value {
    let top = path.rsplit('/').next().unwrap().split(".t").next().unwrap();
    for (name, text) in files {
        write(&folder.join(top).join(name), text);
    }
    let hash_and_size = sh(
        folder,
        &format!(
            "chmod -R 755 {top} && mkdir -p $(dirname {path}) && tar -caf {path} {top} && sha256sum < {path} && wc -c < {path}"
        ),
    );
    json!({"relative_path": path, "sha256": &hash_and_size[..64], "size": hash_and_size.lines().last()})
}

/// Publishes the redistributable archives of one CUDA release, with their manifest.
pub fn publish_redist(server: &Server, release: &str) {
    let folder = server.root().join("cuda/redist");
    let nvcc = fake_nvcc(release.rsplit_once('.').unwrap().0);
    let mut manifest = json!({"release_date": "2025-01-01"});
    for name in "cuda_cudart cuda_nvcc cuda_nvrtc libcublas libcufft libcurand libcusolver libcusparse nvidia_driver nsight_compute".split(' ') {
        let files = match name {
            "cuda_nvcc" => [("bin/nvcc", nvcc.as_str()), ("nvvm/bin/cicc", "")],
            "nsight_compute" => [("ncu", "#!/bin/sh\necho ncu\n"), ("target/ncu", "")],
            _ => [(&*format!("lib/{name}").leak(), ""), ("lib/libcublas_static.a", "")],
        };
        let path = format!("{name}/linux-x86_64/{name}-linux-x86_64-{release}-archive.tar.xz");
        manifest[name] = json!({"version": release, "linux-x86_64": publish_archive(&folder, &path, &files)});
    }
    write(
        &folder.join(format!("redistrib_{release}.json")),
        &manifest.to_string(),
    );
}

/// Publishes a runfile that fails unless it is run silently and without the driver.
fn publish_runfile(server: &Server) {
    let script = format!(
        r#"#!/bin/sh
        case " $* " in *" --driver "*) exit 1 ;; *" --silent --toolkit "*) ;; *) exit 1 ;; esac
        for option; do case $option in --toolkitpath=*) home=${{option#*=}} ;; esac; done
        mkdir -p $home/bin $home/lib64 $home/nsight-systems-2023 && printf '{}' > $home/bin/nvcc && chmod +x $home/bin/nvcc
        touch $home/lib64/libcufft.so $home/lib64/libcudart_static.a $home/lib64/libcublas_static.a && ln -sfn $home /usr/local/cuda"#,
        fake_nvcc("11.8")
    );
    write(
        &server
            .root()
            .join("cuda/11.8.0/local_installers/cuda_11.8.0_520.61.05_linux.run"),
        &script,
    );
}

/// Builds a deb that holds a flat apt repository. `fill` adds the repository's packages.
fn publish_local_repository(folder: &Path, name: &str, version: &str, fill: impl Fn(&Path)) {
    let tree = tempfile::tempdir().unwrap();
    let repository = tree.path().join("var").join(name);
    fill(&repository);
    sh(
        &repository,
        "dpkg-scanpackages --multiversion . > Packages && gzip -k Packages",
    );
    let control = format!(
        "Package: {name}\nVersion: {version}\nArchitecture: amd64\nMaintainer: test\nDescription: test\n"
    );
    write(&tree.path().join("DEBIAN/control"), &control);
    nvidia::pack_deb(tree.path(), folder);
}

#[test]
fn four_install_methods_share_an_image_and_cuda_switch_moves_between_them() {
    check_four_install_methods(&[]);
}

#[test]
fn plain_docker_builds_the_four_install_methods_with_and_without_a_lock() {
    check_four_install_methods(&[("-plain", ""), ("-open", " --no-lock")]);
}

/// Builds an image with four toolkits, each installed in another way. `renderings` lists the image
/// suffix and `render` flags of further images, which `docker build` must build to the same result.
fn check_four_install_methods(renderings: &[(&str, &str)]) {
    if lacks_docker() {
        return;
    }
    let project = Project::with_stand_ins("");
    let toolkits = "[{version: 12.4.1, from: redist}, 12.9, {version: 11.8, from: runfile}, {version: 12.6.3, from: local-deb}]";
    let cuda = format!("cuda: {{version: {toolkits}, profile: compiler, tools: [ncu, samples]}}");
    // With the compilers in the base, three builds do not each install them.
    let base = project.build_base_with("g++ g++-11 libxml2 make");
    project.write_recipe(&format!("os: debian 12\nbase: {base}\n{cuda}\ncudnn: 9.1"));
    let server = &project.server;
    let root = project.server.root();
    nvidia::publish_all(server);
    publish_redist(server, "12.4.1");
    publish_runfile(server);
    let installers = root.join("cuda/12.6.3/local_installers");
    publish_local_repository(
        &installers,
        "cuda-repo-debian12-12-6-local",
        "12.6.3-560.35.05-1",
        |folder| nvidia::publish_toolkit(folder, "12.6.3", 77),
    );
    publish_archive(&root.join("samples"), "v12.4.tar.gz", &[("README.md", "")]);
    let cudnn = |cuda| {
        let path = format!("cudnn/linux-x86_64/cudnn-linux-x86_64-9.1.1.17_{cuda}-archive.tar.xz");
        publish_archive(
            &root.join("cudnn/redist"),
            &path,
            &[("include/cudnn.h", cuda), ("lib/libcudnn.txt", "")],
        )
    };
    let manifest = json!({"cudnn": {"version": "9.1.1.17", "cuda_variant": ["11", "12"], "linux-x86_64": {"cuda11": cudnn("cuda11"), "cuda12": cudnn("cuda12")}}});
    write(
        &root.join("cudnn/redist/redistrib_9.1.1.json"),
        &manifest.to_string(),
    );

    project.run("build --no-verify").exits(0);
    let inspect = r#"
        state() { echo "$(nvcc), gcc $(gcc -dumpversion) and $($CXX -dumpversion), $CUDA_HOME, [$LD_LIBRARY_PATH]"; }
        cuda-switch; state
        for version in 11 12.6.3 12.9 12.4; do cuda-switch $version; state; done
        echo $PATH; cuda-switch 10.2 2>&1 | head -n1
        sh -c 'eval "$(cuda-switch --env 11.8)"; nvcc'
        ncu; cat /usr/local/include/cudnn.h; echo
        cd /usr/local; ls -d cuda/samples/* cuda-*/lib64/* cuda-11.8/*"#;
    let output = project.run_in_image("", inspect);
    insta::assert_snapshot!("four_install_methods", output);
    for (suffix, flags) in renderings {
        project.docker_build(suffix, flags);
        assert_eq!(project.run_in_image(suffix, inspect), output, "{suffix}");
    }
}

#[test]
fn cudnn_comes_from_the_users_own_file() {
    if lacks_docker() {
        return;
    }
    let project = Project::with_stand_ins("");
    project.write_recipe(&format!(
        "os: debian 12\nbase: {}\ncuda: {{version: 12.9, profile: runtime}}",
        *DEBIAN
    ));
    nvidia::publish_all(&project.server);
    let here = project.path("");
    let build = |file: &str| project.run(&format!("build --no-verify --set cudnn.file={file}"));

    publish_local_repository(
        &here,
        "cudnn-local-repo-debian12-9.3.0",
        "1.0-1",
        |folder| nvidia::publish_cudnn(folder, "9.3.0.75", 12),
    );
    build("cudnn-local-repo-debian12-9.3.0_1.0-1_amd64.deb")
        .exits(0)
        .says("cuDNN 9.3.0.75");
    assert_eq!(
        project.run_in_image("", "dpkg-query -W '*cudnn*'; ls /tmp"),
        "libcudnn9-cuda-12\t9.3.0.75-1\n"
    );

    publish_deb(&here, "libcudnn8", "8.9.7.29-1+cuda12.2", "", &[]);
    build("libcudnn8_8.9.7.29-1+cuda12.2_all.deb")
        .exits(0)
        .says("cuDNN 8.9.7.29");

    for text in ["old", "new"] {
        publish_archive(
            &here,
            "cudnn.tgz",
            &[("lib64/libcudnn.txt", text), ("include/cudnn.h", "")],
        );
        build("cudnn.tgz").exits(0);
        assert_eq!(
            project.run_in_image("", "cat /usr/local/lib/libcudnn.txt"),
            text
        );
    }

    let name = "cudnn-linux-x86_64-9.14.0.64_cuda13-archive.tar.xz";
    publish_archive(&here, name, &[("lib/libcudnn.txt", "")]);
    build(name).exits(1).says("is for CUDA 13, not 12");
    write(&project.path("page.deb"), "<html>Sign in</html>");
    build("page.deb").exits(2).says("not a usable .deb");
}

#[test]
fn the_runfile_of_cuda_13_gets_libxml2() {
    let project =
        Project::with_stand_ins("cuda: {version: 13.0.2, from: runfile, profile: runtime}");
    nvidia::publish_all(&project.server);
    write(
        &project
            .server
            .root()
            .join("cuda/13.0.2/local_installers/cuda_13.0.2_580.95.05_linux.run"),
        "",
    );
    project.run("lock").exits(0);
    assert_eq!(project.locked_packages("deb", "libxml2").len(), 1);
}

/// A script that packs the base's Python like a standalone build, with the prefix and the compilers
/// that those builds record.
const PACK_STANDALONE: &str = r#"
    cd /tmp && mkdir -p python/bin python/lib/pkgconfig python/include
    cp /usr/bin/python3.11 python/bin/python3
    cp -rL /usr/include/python3.11 python/include && cp -r /usr/lib/python3.11 python/lib
    rm -f python/lib/python3.11/config-*/libpython*
    echo prefix=/install > python/lib/pkgconfig/python3.pc
    sed -i -e "s,x86_64-linux-gnu-gcc-ar,/tools/llvm/bin/llvm-ar,g; s,x86_64-linux-gnu-gcc,clang -pthread,g" \
        -e "s,x86_64-linux-gnu-g++,clang++ -pthread,g; s,'/usr\(['/]\),'/install\1,g" \
        -e "s,/install/share/python-wheels,/usr/share/python-wheels," python/lib/python3.11/_sysconfigdata_*.py
    tar -cf - python"#;

const EXTENSION: &str = r#"#include <Python.h>
extern "C" long answer(void);
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "compiled"};
PyMODINIT_FUNC PyInit_compiled() {
    PyObject *made = PyModule_Create(&module);
    PyModule_AddIntConstant(made, "answer", answer());
    return made;
}
"#;

#[test]
fn a_standalone_python_compiles_extensions() {
    if lacks_docker() {
        return;
    }
    let project = Project::with_stand_ins("");
    let base = project.build_base_with("g++ python3-dev python3-venv");
    nvidia::publish_all(&project.server);
    write(&project.server.root().join("pack.sh"), PACK_STANDALONE);
    sh(
        project.server.root(),
        &format!(
            "mkdir python && docker run --rm -i --network=none {base} sh -e < pack.sh > python/any"
        ),
    );
    // The static library needs `ar`, and the module both compilers.
    let setup = "from setuptools import Extension, setup\n\
        setup(name='a', libraries=[('answer', {'sources': ['answer.c']})], ext_modules=[Extension('compiled', ['module.cpp'])])";
    write(&project.path("src/setup.py"), setup);
    write(
        &project.path("src/answer.c"),
        "long answer(void) { return 42; }\n",
    );
    write(&project.path("src/module.cpp"), EXTENSION);
    let steps =
        "[{copy: src, to: /src}, {run: cd /src && python setup.py build_clib build_ext --inplace}]";
    let cuda = "{version: 12.9, profile: runtime}";
    project.write_recipe(&format!(
        "os: debian 12\nbase: {base}\ncuda: {cuda}\npython: 3.11.9\nsteps: {steps}"
    ));
    project.run("build --no-verify").exits(0);
    let inspect = r#"cd /src && cat /opt/python/lib/pkgconfig/python3.pc
        python -c 'import compiled, sysconfig; print(compiled.answer, *sysconfig.get_config_vars("CXX", "INCLUDEPY"))'"#;
    assert_eq!(
        project.run_in_image("", inspect),
        "prefix=/opt/python\n42 c++ -pthread /opt/python/include/python3.11\n"
    );
}

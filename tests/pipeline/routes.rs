//! NVIDIA's installers and archives, as stand-ins with their documented names, layouts and options.

use std::path::Path;

use serde_json::json;

use crate::nvidia::{self, deb, nvcc};
use crate::project::{DEBIAN, Project, sh, write};
use crate::server::Server;
use crate::skip::lacks_docker;

/// Packs `files` below one folder, and gives the entry that a manifest has for it.
fn archive(folder: &Path, path: &str, files: &[(&str, &str)]) -> serde_json::Value {
    let top = path.rsplit('/').next().unwrap().split(".t").next().unwrap();
    files.iter().for_each(|(name, text)| write(&folder.join(top).join(name), text));
    let facts = sh(
        folder,
        &format!(
            "chmod -R 755 {top} && mkdir -p $(dirname {path}) && tar -caf {path} {top} && sha256sum < {path} && wc -c < {path}"
        ),
    );
    json!({"relative_path": path, "sha256": &facts[..64], "size": facts.lines().last()})
}

pub fn publish_redist(server: &Server, release: &str) {
    let (folder, nvcc) = (server.root().join("cuda/redist"), nvcc(release.rsplit_once('.').unwrap().0));
    let mut manifest = json!({"release_date": "2025-01-01"});
    for name in "cuda_cudart cuda_nvcc cuda_nvrtc libcublas libcufft libcurand libcusolver libcusparse nvidia_driver nsight_compute".split(' ') {
        let files = match name {
            "cuda_nvcc" => [("bin/nvcc", nvcc.as_str()), ("nvvm/bin/cicc", "")],
            "nsight_compute" => [("ncu", "#!/bin/sh\necho ncu\n"), ("target/ncu", "")],
            _ => [(&*format!("lib/{name}").leak(), ""), ("lib/libcublas_static.a", "")],
        };
        let path = format!("{name}/linux-x86_64/{name}-linux-x86_64-{release}-archive.tar.xz");
        manifest[name] = json!({"version": release, "linux-x86_64": archive(&folder, &path, &files)});
    }
    write(&folder.join(format!("redistrib_{release}.json")), &manifest.to_string());
}

/// It refuses to run unless it is silent and leaves the driver out.
fn publish_runfile(server: &Server) {
    let script = format!(
        r#"#!/bin/sh
        case " $* " in *" --driver "*) exit 1 ;; *" --silent --toolkit "*) ;; *) exit 1 ;; esac
        for option; do case $option in --toolkitpath=*) home=${{option#*=}} ;; esac; done
        mkdir -p $home/bin $home/lib64 $home/nsight-systems-2023 && printf '{}' > $home/bin/nvcc && chmod +x $home/bin/nvcc
        touch $home/lib64/libcufft.so $home/lib64/libcudart_static.a $home/lib64/libcublas_static.a && ln -sfn $home /usr/local/cuda"#,
        nvcc("11.8")
    );
    write(&server.root().join("cuda/11.8.0/local_installers/cuda_11.8.0_520.61.05_linux.run"), &script);
}

/// A deb that holds a flat repository, which `fill` fills.
fn local_repository(folder: &Path, name: &str, version: &str, fill: impl Fn(&Path)) {
    let tree = tempfile::tempdir().unwrap();
    let inside = tree.path().join("var").join(name);
    fill(&inside);
    sh(&inside, "dpkg-scanpackages --multiversion . > Packages && gzip -k Packages");
    let control =
        format!("Package: {name}\nVersion: {version}\nArchitecture: amd64\nMaintainer: test\nDescription: test\n");
    write(&tree.path().join("DEBIAN/control"), &control);
    sh(tree.path(), &format!("chmod -R 755 . && mkdir -p {0} && dpkg-deb -Zgzip --build . {0}", folder.display()));
}

#[test]
fn four_routes_share_an_image_and_cuda_switch_moves_between_them() {
    four_routes(&[]);
}

#[test]
fn plain_docker_builds_the_four_routes_with_and_without_a_lock() {
    four_routes(&[("-plain", ""), ("-open", " --no-lock")]);
}

/// `renderings` are further images, by their suffix and the flags of `render`, that must come out the same.
fn four_routes(renderings: &[(&str, &str)]) {
    if lacks_docker() {
        return;
    }
    let project = Project::new("");
    let toolkits =
        "[{version: 12.4.1, from: redist}, 12.9, {version: 11.8, from: runfile}, {version: 12.6.3, from: local-deb}]";
    let cuda = format!("cuda: {{version: {toolkits}, profile: compiler, tools: [ncu, samples]}}");
    // With the compilers in the base, three builds do not each install them.
    let base = project.base_with("g++ g++-11 libxml2 make");
    project.recipe(&format!("os: debian 12\nbase: {base}\n{cuda}\ncudnn: 9.1"));
    let (server, root) = (&project.server, project.server.root());
    nvidia::publish(server);
    publish_redist(server, "12.4.1");
    publish_runfile(server);
    let installers = root.join("cuda/12.6.3/local_installers");
    local_repository(&installers, "cuda-repo-debian12-12-6-local", "12.6.3-560.35.05-1", |folder| {
        nvidia::toolkit(folder, "12.6.3", 77)
    });
    archive(&root.join("samples"), "v12.4.tar.gz", &[("README.md", "")]);
    let cudnn = |cuda| {
        let path = format!("cudnn/linux-x86_64/cudnn-linux-x86_64-9.1.1.17_{cuda}-archive.tar.xz");
        archive(&root.join("cudnn/redist"), &path, &[("include/cudnn.h", cuda), ("lib/libcudnn.txt", "")])
    };
    let manifest = json!({"cudnn": {"version": "9.1.1.17", "cuda_variant": ["11", "12"], "linux-x86_64": {"cuda11": cudnn("cuda11"), "cuda12": cudnn("cuda12")}}});
    write(&root.join("cudnn/redist/redistrib_9.1.1.json"), &manifest.to_string());

    project.run("build --no-verify").exits(0);
    let look = r#"
        state() { echo "$(nvcc), gcc $(gcc -dumpversion) and $($CXX -dumpversion), $CUDA_HOME, [$LD_LIBRARY_PATH]"; }
        cuda-switch; state
        for version in 11 12.6.3 12.9 12.4; do cuda-switch $version; state; done
        echo $PATH; cuda-switch 10.2 2>&1 | head -n1
        sh -c 'eval "$(cuda-switch --env 11.8)"; nvcc'
        ncu; cat /usr/local/include/cudnn.h; echo
        cd /usr/local; ls -d cuda/samples/* cuda-*/lib64/* cuda-11.8/*"#;
    let seen = project.inside("", look);
    insta::assert_snapshot!("four_routes", seen);
    for (suffix, flags) in renderings {
        project.docker_build(suffix, flags);
        assert_eq!(project.inside(suffix, look), seen, "{suffix}");
    }
}

#[test]
fn cudnn_comes_from_the_users_own_file() {
    if lacks_docker() {
        return;
    }
    let project = Project::new("");
    project.recipe(&format!("os: debian 12\nbase: {}\ncuda: {{version: 12.9, profile: runtime}}", *DEBIAN));
    nvidia::publish(&project.server);
    let (here, build) =
        (project.path(""), |file: &str| project.run(&format!("build --no-verify --set cudnn.file={file}")));

    local_repository(&here, "cudnn-local-repo-debian12-9.3.0", "1.0-1", |folder| nvidia::cudnn(folder, "9.3.0.75", 12));
    build("cudnn-local-repo-debian12-9.3.0_1.0-1_amd64.deb").exits(0).says("cuDNN 9.3.0.75");
    assert_eq!(project.inside("", "dpkg-query -W '*cudnn*'; ls /tmp"), "libcudnn9-cuda-12\t9.3.0.75-1\n");

    deb(&here, "libcudnn8", "8.9.7.29-1+cuda12.2", "", &[]);
    build("libcudnn8_8.9.7.29-1+cuda12.2_all.deb").exits(0).says("cuDNN 8.9.7.29");

    for text in ["old", "new"] {
        archive(&here, "cudnn.tgz", &[("lib64/libcudnn.txt", text), ("include/cudnn.h", "")]);
        build("cudnn.tgz").exits(0);
        assert_eq!(project.inside("", "cat /usr/local/lib/libcudnn.txt"), text);
    }

    let name = "cudnn-linux-x86_64-9.14.0.64_cuda13-archive.tar.xz";
    archive(&here, name, &[("lib/libcudnn.txt", "")]);
    build(name).exits(1).says("is for CUDA 13, not 12");
    write(&project.path("page.deb"), "<html>Sign in</html>");
    build("page.deb").exits(2).says("not a usable .deb");
}

#[test]
fn the_runfile_of_cuda_13_gets_libxml2() {
    let project = Project::new("cuda: {version: 13.0.2, from: runfile, profile: runtime}");
    nvidia::publish(&project.server);
    write(&project.server.root().join("cuda/13.0.2/local_installers/cuda_13.0.2_580.95.05_linux.run"), "");
    project.run("lock").exits(0);
    assert_eq!(project.locked("deb", "libxml2").len(), 1);
}

/// Packs the base's Python as a standalone build, with the prefix and the tools that those record.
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
    let project = Project::new("");
    let base = project.base_with("g++ python3-dev python3-venv");
    nvidia::publish(&project.server);
    write(&project.server.root().join("pack.sh"), PACK_STANDALONE);
    sh(
        project.server.root(),
        &format!("mkdir python && docker run --rm -i --network=none {base} sh -e < pack.sh > python/any"),
    );
    // The static library needs `ar`, and the module both compilers.
    let setup = "from setuptools import Extension, setup\n\
        setup(name='a', libraries=[('answer', {'sources': ['answer.c']})], ext_modules=[Extension('compiled', ['module.cpp'])])";
    write(&project.path("src/setup.py"), setup);
    write(&project.path("src/answer.c"), "long answer(void) { return 42; }\n");
    write(&project.path("src/module.cpp"), EXTENSION);
    let steps = "[{copy: src, to: /src}, {run: cd /src && python setup.py build_clib build_ext --inplace}]";
    let cuda = "{version: 12.9, profile: runtime}";
    project.recipe(&format!("os: debian 12\nbase: {base}\ncuda: {cuda}\npython: 3.11.9\nsteps: {steps}"));
    project.run("build --no-verify").exits(0);
    let look = r#"cd /src && cat /opt/python/lib/pkgconfig/python3.pc
        python -c 'import compiled, sysconfig; print(compiled.answer, *sysconfig.get_config_vars("CXX", "INCLUDEPY"))'"#;
    assert_eq!(project.inside("", look), "prefix=/opt/python\n42 c++ -pthread /opt/python/include/python3.11\n");
}

//! The jobs that commands do, each a sequence of calls into the modules below.

pub mod bisect;
pub mod bundle;
pub mod capture;
pub mod docker_hosts;
pub mod history;
pub mod pipeline;
pub mod probe_compiler;

pub fn load_without_lock(path: &std::path::Path) -> crate::model::Result<crate::recipe::Recipe> {
    crate::recipe::Draft::all(path, &[], &[], crate::resolve::grants(false))?[0]
        .read(Default::default(), &Default::default())
}

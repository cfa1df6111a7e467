//! The things that are compared, and how much each matters to CUDA.

use std::fmt;


use crate::model::facts::Framework;
use crate::model::serialize_as_text;

/// In the order of the chain.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Driver,
    Gpu,
    Cuda,
    OtherCuda,
    Gcc,
    Cudnn,
    Nccl,
    Python,
    Os,
    Arch,
    TorchCuda,
    Pip(String),
    Deb(String),
    Variable(String),
    LoaderFolders,
    Kernel,
    Glibc,
    /// A key of a recipe that nothing observed answers to.
    Key(&'static str),
    Step(usize),
}

serialize_as_text!(Name);

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::OtherCuda => f.write_str("other-cuda"),
            Self::TorchCuda => f.write_str("torch-cuda"),
            Self::LoaderFolders => f.write_str("ld.so.conf"),
            Self::Pip(name) => write!(f, "pip.{name}"),
            Self::Deb(name) => write!(f, "apt.{name}"),
            Self::Variable(name) => write!(f, "env.{name}"),
            Self::Key(key) => f.write_str(key),
            Self::Step(number) => write!(f, "step.{number}"),
            Self::Driver => f.write_str("driver"),
            Self::Gpu => f.write_str("gpu"),
            Self::Cuda => f.write_str("cuda"),
            Self::Gcc => f.write_str("gcc"),
            Self::Cudnn => f.write_str("cudnn"),
            Self::Nccl => f.write_str("nccl"),
            Self::Python => f.write_str("python"),
            Self::Os => f.write_str("os"),
            Self::Arch => f.write_str("arch"),
            Self::Kernel => f.write_str("kernel"),
            Self::Glibc => f.write_str("glibc"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Chain,
    Framework,
    Nvidias,
    Other,
}

impl Name {
    pub fn rank(&self) -> Rank {
        const PACKAGES: &[&str] = &[
            "nvidia",
            "cuda",
            "cudnn",
            "nccl",
            "tensorrt",
            "nsight",
            "libnv",
            "libnccl",
            "libnpp",
            "libcuda",
            "libcudnn",
            "libcublas",
            "libcufft",
            "libcufile",
            "libcurand",
            "libcusolver",
            "libcusparse",
            "libcupti",
        ];
        const VARIABLES: &[&str] = &["CUDA", "CUDNN", "NVIDIA", "NVCC", "NCCL", "XLA_", "TF_", "TORCH", "JAX_", "LD_"];
        let starts = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        match self {
            Self::Pip(name) if Framework::layer_holds(name) => Rank::Framework,
            Self::Pip(name) if Framework::all().any(|it| it.spec().related.contains(name)) => Rank::Framework,
            Self::TorchCuda => Rank::Framework,
            Self::Pip(name) | Self::Deb(name) if starts(name, PACKAGES) => Rank::Nvidias,
            Self::Variable(name) if starts(name.trim_start_matches("PY"), VARIABLES) || name == "PATH" => Rank::Nvidias,
            Self::Key(key) if key.starts_with("cuda") || *key == "archs" => Rank::Nvidias,
            Self::LoaderFolders => Rank::Nvidias,
            Self::Pip(_) | Self::Deb(_) | Self::Variable(_) | Self::Key(_) | Self::Step(_) => Rank::Other,
            Self::Kernel | Self::Glibc => Rank::Other,
            _ => Rank::Chain,
        }
    }

    /// Whether it is worth a line even when only one side states it.
    pub fn is_headline(&self) -> bool {
        self.rank() <= Rank::Framework || (matches!(self, Self::Variable(_)) && self.is_important())
    }

    pub fn is_important(&self) -> bool {
        self.rank() != Rank::Other
    }
}

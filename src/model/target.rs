//! Describes the machines that an image must run on.

use super::facts::Gpu;
use super::version::DriverVersion;

/// A GPU and a driver that an image must support. Either may be unspecified.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub gpu: Option<Gpu>,
    pub driver: Option<DriverVersion>,
}

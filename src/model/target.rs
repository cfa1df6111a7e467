//! A machine that an image must run on.

use super::facts::Gpu;
use super::version::DriverVersion;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub gpu: Option<Gpu>,
    pub driver: Option<DriverVersion>,
}

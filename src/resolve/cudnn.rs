//! Which cuDNN an image gets: the one from before, the wheel that the frameworks bring, or one of its own.

use super::Locker;
use crate::check::{self, Stack};
use crate::model::version::CudnnVersion;
use crate::model::{Cause, Finding};
use crate::plan::layers;
use crate::plan::lock::Wheel;

impl Locker<'_> {
    /// `wheels` are the environment's.
    pub(super) fn settle_cudnn(&self, stack: &mut Stack, wheels: &[Wheel]) {
        let keeps_own = self.keep_cudnn(stack);
        let is_open = self.recipe.cudnn.as_ref().is_some_and(|cudnn| cudnn.from.is_none() && cudnn.file.is_none())
            && !self.recipe.has_cudnn_from_base();
        if !is_open {
            return;
        }
        let name = layers::cudnn_wheel(stack);
        let brought = wheels.iter().find(|wheel| wheel.name.as_ref() == name);
        let brought = brought.and_then(|wheel| CudnnVersion::leading(&wheel.version.to_string()));
        let fitting = brought.filter(|version| check::can_share_cudnn(self.recipe, stack, version));
        let (Some(version), Some(cudnn)) = (fitting, &mut stack.cudnn) else { return };
        let (message, fix) = if keeps_own {
            let message = format!("cuDNN {} stays as it is locked, beside the wheel {name} {version}", cudnn.version);
            (message, "`cudabox lock --update` keeps only the wheel, which makes the image smaller".into())
        } else {
            let message = format!("cuDNN {version} is the wheel {name} of the Python packages, and is installed once");
            (cudnn.version, cudnn.shared) = (version, true);
            (message, format!("for a separate copy, set `cudnn: {{version: {}, from: {}}}`", cudnn.wanted, cudnn.from))
        };
        self.context.terminal.emit(Finding::note(Cause::CudnnShared, message).fix(fix));
    }

    /// Prefers the earlier version while it fits, and says whether that was a copy of its own.
    fn keep_cudnn(&self, stack: &mut Stack) -> bool {
        let major = stack.toolkit().version.major();
        let earlier = self.previous.map(|lock| &lock.stack);
        if let Some(earlier) = earlier.filter(|it| it.cuda.first().is_some_and(|cuda| cuda.major() == major))
            && let (Some(cudnn), Some(before)) = (&mut stack.cudnn, &earlier.cudnn)
            && cudnn.admits(before)
        {
            cudnn.version = before.clone();
            return !earlier.cudnn_shared;
        }
        false
    }
}

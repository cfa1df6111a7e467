//! What a base says of itself before a recipe on it is read: its own lock, if cudabox built it, and its Python.

use super::recipes::Question;
use super::{base, base_stack};
use crate::host::Context;
use crate::host::docker::ImageId;
use crate::model::facts::Arch;
use crate::model::{ImageRef, Result};
use crate::plan::lock::Lock;
use crate::recipe::BaseAnswers;

const RECORD: &str = "/usr/share/cudabox/recipe.yaml.lock";

/// Absent for another architecture than this machine's, whose images the engine cannot run.
pub async fn open(context: &Context, question: &Question) -> Result<Option<ImageId>> {
    let Question { image, arch, previous, update, .. } = question;
    if Arch::of_this_machine() != Some(*arch) {
        return Ok(None);
    }
    let (locked, _) = base::pin(context, *arch, image, previous.as_ref(), *update).await?;
    Ok(Some(base::obtain(context, &locked, *arch).await?.1.id))
}

pub async fn of(context: &Context, question: &Question, image: &ImageId) -> Result<BaseAnswers> {
    let mut answers = BaseAnswers::default();
    let record = record(context, &question.image, image).await?;
    if let Some(lock) = &record {
        let asked = |key: &str| lock.asked.get(key)?.first().cloned();
        answers.os = asked("os");
        answers.profile = asked("profile");
        answers.cuda = lock.stack.cuda.first().cloned();
    }
    if question.about_python || record.is_some_and(|lock| lock.stack.python.is_some()) {
        let found = base_stack::look_inside(context, &question.image, image).await?;
        answers.python = found.python_with_packages();
        answers.has_venv = answers.python.is_some() && found.has("venv");
    }
    Ok(answers)
}

/// The lock that cudabox left in this image, or in one that it is built on.
pub async fn record(context: &Context, name: &ImageRef, image: &ImageId) -> Result<Option<Lock>> {
    let text = context.engine().await?.read_files(image, &[RECORD]).await?.pop().flatten();
    text.map(|text| Lock::from_text(&format!("the lock inside {name}"), &text)).transpose()
}

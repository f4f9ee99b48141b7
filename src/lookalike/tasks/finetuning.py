"""The tasks that tune a model. A retry of the training resumes from its checkpoint."""

from lookalike.steps import finetuning
from lookalike.tasks.policy import as_task

plan_lesson = as_task(finetuning.plan_lesson, "plan-lesson")
train_model = as_task(finetuning.train_model, "train-model")

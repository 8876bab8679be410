"""The trainer, with its tasks, optimizers, batch loaders, checkpoints and stage cache."""

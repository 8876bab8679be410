"""Explicit versions of the stages, which name their cached outputs.

Raise a `revision` whenever a change alters that stage's output for the same settings and inputs;
tests/test_stage_versions.py fails until that is done. Never change a `base`. The versions of a
model family's stages are declared in its own `family.py`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class StageVersion:
    """An arbitrary, permanent `base` string, and the number of changes to the stage's output."""

    base: str
    revision: int = 0

    @property
    def key(self) -> str:
        """The string that is hashed into the names of the stage's outputs."""
        return f"{self.base}.{self.revision}" if self.revision else self.base


# Every importer, and with them the generated Moving MNIST dataset.
IMPORT_VERSION = StageVersion("e82bd6a6520c2ec8", revision=1)
# The training loop, the optimizers and the order of batches: part of every trained stage.
TRAINER_VERSION = StageVersion("bbb6919d15387ada")
# The selection of training and validation clips: part of every stage of a pipeline.
PIPELINE_VERSION = StageVersion("3194a94d706c2bf5")
# The identity of a run or study. `Family.get_run_version` adds its stages' revisions.
RUN_VERSION = StageVersion("7ed1153ac8d1793a")

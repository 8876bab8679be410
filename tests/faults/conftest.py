import pytest
from support.datasets import write_sliding_squares
from train_command import TrainCommand


@pytest.fixture(scope="session")
def squares_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("squares") / "data"
    return write_sliding_squares(directory, size=32, clip_count=900, frame_count=16)


@pytest.fixture(scope="session")
def reference_command(squares_dataset, tmp_path_factory):
    """A command that has run to completion without any fault."""
    command = TrainCommand(tmp_path_factory.mktemp("reference"), squares_dataset.directory)
    command.run_to_completion()
    return command

"""Source directories of random tracks and textured videos, and their import."""

import numpy as np
from scipy.ndimage import gaussian_filter

import vpeg_dist
from vpeg_dist.data.dataset import Dataset


def generate_random_walk(seed, frame_count=30):
    """Return float64 keypoints [frame_count, 13, 2] in pixels."""
    rng = np.random.default_rng(seed)
    return rng.uniform(100, 300, (13, 2)) + rng.normal(0, 3, (frame_count, 13, 2)).cumsum(axis=0)


def write_track(path, track):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, track)


def write_random_walks(directory, seeds):
    """Write one track for each of `seeds`, named after it."""
    for seed in seeds:
        write_track(directory / f"{seed}.npy", generate_random_walk(seed))


def generate_scene(seed, frame_count=30):
    """Return RGB frames [T, 64, 96, 3] of a patch that moves over a background common to all."""
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(64, 96, 3)), (3, 3, 0))
    frames = np.repeat((110 + 25 * noise / noise.std())[None], frame_count, axis=0)
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 6.3, 2) + rng.uniform(0.1, 0.3, 2) * np.arange(frame_count)[:, None]
    corners = ([22, 38] + 20 * np.sin(angles)).astype(int)
    for frame, (top, left) in zip(frames, corners, strict=True):
        frame[top : top + 20, left : left + 20] = 240
    return frames.clip(0, 255).astype(np.uint8)


def import_source(kind, source, output_directory, *overrides):
    """Run `vpeg prepare`, and return the dataset."""
    vpeg_dist.prepare(kind, f"source={source}", f"out={output_directory}", *overrides)
    return Dataset(output_directory)


def get_splits(dataset):
    return {record.name: record.split for record in dataset.records}

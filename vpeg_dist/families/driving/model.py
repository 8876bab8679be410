"""The inference interface of a trained `ebioc` model."""

from typing import Any

import numpy as np
import torch
from torch import nn

from vpeg_dist.families.driving.costs import FEATURE_SCALES
from vpeg_dist.families.driving.network import DrivingEnergy
from vpeg_dist.families.driving.traffic import FUTURE_LENGTH, HISTORY_LENGTH, estimate_traffic_state
from vpeg_dist.families.input_validation import (
    validate_array,
    validate_integer,
    validate_served_count,
)
from vpeg_dist.families.model import ServingSignature, SingleNetworkModel
from vpeg_dist.utils.errors import require

MAX_VEHICLE_COUNT = 32  # In one scene.
MAX_VEHICLE_PAIRS_PER_BATCH = 512
MAX_SERVED_TRACK_COUNT = 20_000
MAX_SERVED_NEIGHBOR_COUNT = 100  # Matching neighbors by id is quadratic in their count.


class DrivingModel(SingleNetworkModel):
    """Predicts 4 s of driving from 1 s of history, at 10 Hz and in metres."""

    def build_network(self) -> nn.Module:
        return DrivingEnergy(self.settings.ebioc)

    @property
    def cost_weights(self) -> dict[str, float]:
        """The learnt weight of each driving feature."""
        return dict(zip(FEATURE_SCALES, self.network.cost.feature_weights.tolist(), strict=True))

    def predict(self, tracks: np.ndarray) -> np.ndarray:
        """Predict each vehicle independently from `tracks` [B, 10 or more, 1 + O, 3]: [B, 40, 2].

        Row 0 of a track holds the vehicle's longitudinal position, lateral position and lane
        center. The other rows, the leader first, hold its neighbors' positions and ids, or NaN.
        """
        array = validate_array("tracks", tracks, ["B", "T", "1 + O", 3], allow_nan=True)
        return self.predict_jointly(array[:, None])[:, 0]

    def predict_jointly(self, scenes: np.ndarray) -> np.ndarray:
        """Predict the A vehicles of each of `scenes` [B, A, T, 1 + O, 3] jointly: [B, A, 40, 2]."""
        array = validate_array("scenes", scenes, ["B", "A", "T", "1 + O", 3], allow_nan=True)
        _, vehicle_count, frame_count, row_count, _ = array.shape
        validate_integer("the vehicle count of a scene", vehicle_count, 1, MAX_VEHICLE_COUNT)
        require(
            frame_count >= HISTORY_LENGTH,
            f"tracks: must have at least {HISTORY_LENGTH} frames, not {frame_count}.",
        )
        require(
            row_count > 1,
            "tracks: must have at least 2 rows, not 1. Fill the leader's row with NaN if it is "
            "absent.",
        )
        history = torch.tensor(array[:, :, -HISTORY_LENGTH:], device=self.device)
        require(
            history[..., 0, :].isfinite().all(),
            f"tracks: row 0, the predicted vehicle, must be finite in the last {HISTORY_LENGTH} "
            "frames, but contains NaN.",
        )
        batches = history.split(max(1, MAX_VEHICLE_PAIRS_PER_BATCH // vehicle_count**2))
        paths = torch.cat(
            [
                self.network.plan_trajectory(estimate_traffic_state(batch))[..., :2]
                for batch in batches
            ]
        )
        paths[..., 0] += history[:, :1, -1:, 0, 0]
        return paths.cpu().numpy()

    def get_signature(self) -> ServingSignature:
        return ServingSignature(
            inputs={"tracks": [-1, -1, -1, 3]},
            outputs={"paths": [-1, FUTURE_LENGTH, 2]},
            parameters={},
        )

    def serve_request(
        self, arrays: dict[str, np.ndarray], **parameters: Any
    ) -> dict[str, np.ndarray]:
        tracks = validate_array("tracks", arrays["tracks"], ["B", "T", "1 + O", 3], allow_nan=True)
        validate_served_count("tracks", len(tracks), MAX_SERVED_TRACK_COUNT)
        validate_served_count("neighbors per track", tracks.shape[2] - 1, MAX_SERVED_NEIGHBOR_COUNT)
        return {"paths": self.predict(tracks)}

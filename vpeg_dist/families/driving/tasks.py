"""The training task. A batch holds `clip` [B, 50, 1 + O, 3], in the track format of `traffic`."""

import torch
from torch import Tensor

from vpeg_dist.config.energy import ControlSettings
from vpeg_dist.config.training import OptimizerSettings
from vpeg_dist.families.driving.gauss_newton import recover_controls
from vpeg_dist.families.driving.network import DrivingEnergy
from vpeg_dist.families.driving.traffic import HISTORY_LENGTH, TrafficState, estimate_traffic_state
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.sampling import compute_initializer_loss, compute_likelihood_loss
from vpeg_dist.training.task import Batch, SingleNetworkTask, StepContext


class DrivingTask(SingleNetworkTask):
    """Lowers the cost of demonstrated controls, and raises that of the solver's controls."""

    def __init__(self, settings: ControlSettings, optimizer: OptimizerSettings) -> None:
        super().__init__(DrivingEnergy(settings), optimizer)
        # The eigendecomposition in iLQR synchronizes with the device.
        self.supports_cuda_graphs = settings.solver != "ilqr"
        self.loss_weights = {"likelihood": 1.0}
        if settings.initialiser:
            self.loss_weights["initialiser"] = 1.0

    def forward(self, batch: Batch, context: StepContext) -> dict[str, Tensor]:
        with torch.autocast(batch["clip"].device.type, enabled=False):
            history, future = batch["clip"][:, None].tensor_split([HISTORY_LENGTH], dim=2)
            traffic = estimate_traffic_state(history)
            path = future[..., 0, :2].clone()
            path[..., 0] -= history[:, :, -1:, 0, 0]
            expert_controls = recover_controls(traffic.ego_state, path)
            return self.compute_losses(traffic, expert_controls, context.noise)

    def compute_losses(
        self, traffic: TrafficState, expert_controls: Tensor, noise: NoiseStream
    ) -> dict[str, Tensor]:
        """Return each loss [B] for the demonstrations `expert_controls` [B, A, T, 2]."""
        network: DrivingEnergy = self.network
        initial_controls = network.initialize_controls(traffic, noise)
        refined_controls = network.refine_controls(
            traffic, initial_controls, step_count=network.settings.chain, noise=noise
        )
        return {
            "likelihood": compute_likelihood_loss(
                network(traffic, expert_controls), network(traffic, refined_controls)[:, None]
            ),
            "initialiser": compute_initializer_loss(
                network.compute_features(traffic, initial_controls),
                network.compute_features(traffic, refined_controls),
            ),
        }

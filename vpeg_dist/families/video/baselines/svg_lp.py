"""Stochastic video generation with a learned prior (Denton and Fergus, 2018)."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from vpeg_dist.config.networks import NetworkSettings, PixelSettings
from vpeg_dist.families.video.baselines.base import (
    FrameLosses,
    FramePredictor,
    compute_mean_squared_error,
)
from vpeg_dist.families.video.networks.svg import Autoencoder, repeat_feature_maps
from vpeg_dist.nn.losses import compute_gaussian_kl
from vpeg_dist.nn.noise import NoiseStream
from vpeg_dist.nn.recurrent import LstmState, ProjectedLstm, to_gaussian_parameters


class _TeacherForcedPass(NamedTuple):
    """The result of running the LSTMs over true features [B, T, F]."""

    predicted_features: Tensor  # [B, T - 1, F]
    divergence: Tensor  # [B]
    prior_state: LstmState
    transition_state: LstmState


class SvgLp(FramePredictor):
    """An LSTM that maps one frame's features to the next frame's, given a latent z.

    Training uses teacher forcing, and draws z from a posterior conditioned on the next frame. The
    prior is fitted to that posterior from earlier frames alone. Skip tensors come from the last
    context frame.
    """

    is_stochastic = True
    stored_names: ClassVar[dict[str, str]] = {"autoencoder": "pictures", "transition": "advance"}

    def __init__(
        self, frame_shape: list[int], network: NetworkSettings, pixels: PixelSettings
    ) -> None:
        super().__init__(frame_shape, network, pixels)
        self.latent_size = network.noise
        feature_size = pixels.features
        self.autoencoder = Autoencoder(
            architecture=pixels.encoder,
            frame_shape=frame_shape,
            width=pixels.width,
            feature_size=feature_size,
        )
        self.transition = ProjectedLstm(
            input_size=feature_size + self.latent_size,
            width=network.width,
            depth=network.depth,
            output_size=feature_size,
        )
        self.prior = ProjectedLstm(
            input_size=feature_size, width=network.width, depth=1, output_size=2 * self.latent_size
        )
        self.posterior = ProjectedLstm(
            input_size=feature_size, width=network.width, depth=1, output_size=2 * self.latent_size
        )

    def _encode_clips(self, clips: Tensor, context_length: int) -> tuple[Tensor, list[Tensor]]:
        """Return the features [B, T, F] of `clips`, and the last context frame's skip tensors."""
        features, skips = self.autoencoder.encode_images(clips.flatten(0, 1))
        context_skips = [skip[context_length - 1 :: clips.shape[1]] for skip in skips]
        return features.unflatten(0, clips.shape[:2]), context_skips

    def _run_teacher_forcing(self, features: Tensor, noise: NoiseStream) -> _TeacherForcedPass:
        """Predict each of the true `features` [B, T, F] from the earlier ones and a posterior z."""
        prior_output, prior_state = self.prior(features[:, :-1])
        posterior_output, _ = self.posterior(features[:, 1:])
        mean, std = to_gaussian_parameters(posterior_output)
        latents = mean + std * noise.draw_normal(*mean.shape[1:])
        transition_inputs = torch.cat([features[:, :-1], latents], dim=-1)
        predicted, transition_state = self.transition(transition_inputs)
        prior_mean, prior_std = to_gaussian_parameters(prior_output)
        divergence = compute_gaussian_kl(
            mean, std, reference_mean=prior_mean, reference_std=prior_std
        ).mean(1)
        return _TeacherForcedPass(
            predicted_features=predicted.tanh(),
            divergence=divergence,
            prior_state=prior_state,
            transition_state=transition_state,
        )

    def forward(
        self, clips: Tensor, *, context_length: int, progress: Tensor, noise: NoiseStream
    ) -> FrameLosses:
        features, skips = self._encode_clips(clips, context_length)
        forced_pass = self._run_teacher_forcing(features, noise)
        future_features = forced_pass.predicted_features[:, context_length - 1 :]
        predicted = self.autoencoder.decode_features(future_features, skips)
        reconstruction_loss = compute_mean_squared_error(predicted, clips[:, context_length:])
        return FrameLosses(reconstruction_loss, forced_pass.divergence)

    def generate_frames(
        self, past: Tensor, *, horizon: int, sample_count: int, noise: NoiseStream
    ) -> Iterator[Tensor]:
        features, skips = self._encode_clips(past, past.shape[1])
        features = features.repeat_interleave(sample_count, 0)
        skips = [repeat_feature_maps(skip, sample_count) for skip in skips]
        prior_state = None
        transition_state = None
        if past.shape[1] > 1:
            context_pass = self._run_teacher_forcing(features, noise)
            prior_state = context_pass.prior_state
            transition_state = context_pass.transition_state
        last_features = features[:, -1:]
        frame = None
        for _ in range(horizon):
            if frame is not None:
                encoded, _skips = self.autoencoder.encode_images(frame)
                last_features = encoded[:, None]
            prior_output, prior_state = self.prior(last_features, prior_state)
            mean, std = to_gaussian_parameters(prior_output)
            latent = mean + std * noise.draw_normal(1, self.latent_size)
            transition_inputs = torch.cat([last_features, latent], dim=-1)
            predicted, transition_state = self.transition(transition_inputs, transition_state)
            frame = self.autoencoder.decode_features(predicted.tanh(), skips)[:, 0]
            yield frame.contiguous()

"""Conversion of high dynamic range (HDR) video to BT.709, by the formulas of ITU-R BT.2100."""

import numpy as np

# Code points of ITU-T H.273, which FFmpeg uses.
PQ_TRANSFER = 16
HLG_TRANSFER = 18
HDR_TRANSFERS = (PQ_TRANSFER, HLG_TRANSFER)
BT709_PRIMARIES = 1

DISPLAY_GAMMA = 2.4  # ITU-R BT.1886
REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
HIGHLIGHT_THRESHOLD = 0.8  # The fraction of reference white above which light is compressed.
BT2020_LUMA_WEIGHTS = np.array([[0.2627], [0.6780], [0.0593]], np.float32)
BT2020_TO_BT709 = np.array(  # ITU-R BT.2407
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    np.float32,
)


def tone_map_image(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert the RGB `signal` [H, W, 3] in [0, 1] to uint8 BT.709.

    The curve is the same for every frame, so the brightness of a static scene is constant.

    Args:
        signal: The encoded values.
        transfer: One of `HDR_TRANSFERS`.
        primaries: The code point of the primaries. Any other than BT.709 is treated as BT.2020.
    """
    nits = _pq_to_nits(signal) if transfer == PQ_TRANSFER else _hlg_to_nits(signal)
    light = nits / REFERENCE_WHITE_NITS
    if primaries != BT709_PRIMARIES:
        light = np.maximum(light @ BT2020_TO_BT709.T, 0)
    # Reinhard's curve compresses the largest channel, and the others keep their ratios to it.
    peak = np.maximum(light.max(axis=-1, keepdims=True), HIGHLIGHT_THRESHOLD)
    excess = peak - HIGHLIGHT_THRESHOLD
    headroom = 1 - HIGHLIGHT_THRESHOLD
    light *= (HIGHLIGHT_THRESHOLD + headroom * excess / (headroom + excess)) / peak
    return (255 * light ** (1 / DISPLAY_GAMMA)).round().astype(np.uint8)


def _pq_to_nits(signal: np.ndarray) -> np.ndarray:
    """Apply the perceptual quantizer's EOTF (table 4) to `signal` [H, W, 3]."""
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    """Apply the hybrid log-gamma EOTF (table 5) of a 1,000 nit display to `signal` [H, W, 3]."""
    logarithmic_part = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, logarithmic_part)
    return 1000 * scene_light * (scene_light @ BT2020_LUMA_WEIGHTS) ** 0.2

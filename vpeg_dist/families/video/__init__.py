"""Example-guided video and motion prediction, its controls, and the pixel baselines."""

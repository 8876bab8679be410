# The paper's Table 1 at the published sizes. It requires a GPU, and generates its data. Add
# moving_mnist.deterministic=true for the table's upper half.
recipe: paper_bair
name: paper_mnist
protocol: mnist-5-17
features: {decoder: dcgan}
network: {noise: 10}
moving_mnist: {train_clips: 60000, train_frames: 22}
per_predictor:
  svg_lp: {pixels: {encoder: dcgan}}

# The paper's Table 2 at the published sizes: 32 frames from one 128 px frame and its class. It
# requires a GPU, and data=DIR from `vpeg prepare penn_action` with frames and split_lists=DIR. Add
# features.vgg_file=PATH for the perceptual loss, and metrics.i3d_file=PATH for FVD.
name: paper_penn
protocol: video-1-32
predictor: paper
steps: 60000
batch: 8
features:
  {kind: learnt, decoder: translator, points: 40, width: 64, span: 12, steps: 200000, batch: 16,
   lr: 0.0002, augment: true, adversarial: 0.001}
examples: {k: 5}
samples: {n: 5}
network: {width: 1024, depth: 2, noise: 64, conditional: true}
loss: {reconstruction: 1, variance: 0.001, discriminator: 1, generator: 0.01, energy: 0}
optimiser: {kind: adam, lr: 0.0001, momentum: 0.5, weight_decay: 0}
validation: {clips: 32, times: 10}
metrics: {action: true, action_steps: 20000}
checkpoint_seconds: 300
per_predictor:
  paper: {network: {noise_once: true}}
  keypoint_vae: {samples: {n: 1}}

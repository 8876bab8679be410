# The paper's BAIR experiment (4.3) at the published sizes. It requires a GPU, and data=DIR from
# `vpeg prepare bair`. Training windows are 5 + 10 frames, and test clips 5 + 25.
name: paper_bair
protocol: video-5-25
predictor: paper
steps: 180000
batch: 16
features:
  {kind: learnt, decoder: vgg, points: 64, width: 64, span: 15, steps: 60000, batch: 16, lr: 0.002}
motion: {frame: image}
examples: {k: 5, every: 10, key: differences}
samples: {n: 5}
network: {width: 256, depth: 2, noise: 16}
loss:
  {reconstruction: 1, squared: true, per_step: true, variance: 0.0001, discriminator: 1,
   generator: 0.01, energy: 0}
optimiser: {kind: adam, lr: 0.002, weight_decay: 0}
validation: {share: 0.005, times: 20}
checkpoint_seconds: 300
per_predictor:
  svg_lp:
    pixels: {encoder: vgg, width: 64, features: 128}
    network: {noise: 64}
  dfn: {pixels: {width: 32}, optimiser: {lr: 0.001}}
  cdna: &advection
    steps: 100000
    pixels: {width: 32, kernel: 5, reach: 5}
    optimiser: {lr: 0.001}
  sv2p: *advection

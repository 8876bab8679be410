# The paper's baselines, sized for a CPU. These values apply under every recipe, unless a later
# layer overrides them.
per_predictor:
  keypoint_vae:
    examples: {every: null}
    samples: {n: 1}
    network: {width: 128, depth: 1, noise: 16, conditional: true}
    loss: {reconstruction: 1, divergence: 0.01, discriminator: 1, generator: 0.01, energy: 0,
           likelihood: 0}
    optimiser: {lr: 0.006}
  svg_lp:
    steps: 2000
    batch: 8
    examples: {every: 5}
    network: {width: 128, depth: 1, noise: 10}
    loss: {reconstruction: 1, divergence: 0.0001}
    optimiser: {lr: 0.01, weight_decay: 0}
  dfn:
    steps: 4000
    batch: 4
    examples: {every: 3}
    pixels: {width: 8}
    loss: {reconstruction: 1}
    optimiser: {lr: 0.02, weight_decay: 0}
  cdna:
    steps: 1000
    batch: 4
    examples: {every: 3}
    pixels: {width: 8}
    network: {depth: 1}
    loss: {reconstruction: 1}
    optimiser: {lr: 0.02, weight_decay: 0}
  sv2p:
    steps: 1000
    batch: 4
    examples: {every: 3}
    pixels: {width: 8}
    network: {depth: 1}
    loss: {reconstruction: 1, divergence: 0.0001}
    optimiser: {lr: 0.02, weight_decay: 0}

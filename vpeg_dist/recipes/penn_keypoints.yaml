# Penn Action's annotated joints. Requires data=DIR, from `vpeg prepare penn_action`.
name: penn_keypoints
protocol: penn-5-16
steps: 3600
batch: 12

examples: {k: 40, mirror: true}
samples: {n: 20}
loss: {reconstruction: 1, energy: 0.4}
augment: {rotate: 15, reflect: true, speeds: [1, 1.5, 2]}

per_predictor:
  paper:
    examples: {k: 5}
    network: {width: 128, depth: 1, noise: 16, noise_once: true}
    loss: {variance: 0.001, discriminator: 1, generator: 0.01, energy: 0}

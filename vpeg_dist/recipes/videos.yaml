# User-supplied videos, sized for a laptop. Requires data=DIR, from `vpeg prepare videos`.
name: videos
protocol: video-5-10
steps: 1000
batch: 12

features:
  {kind: learnt, decoder: translator, points: 10, width: 24, span: 15, steps: 8000, batch: 8,
   optimiser: muon, lr: 0.015, augment: true}

examples: {k: 20}
loss: {reconstruction: 1, energy: 0.4}
augment: {rotate: 10, speeds: [1, 1.5]}
validation: {times: 2}

per_predictor:
  paper:
    examples: {k: 5}
    network: {width: 128, depth: 1, noise: 16}
    loss: {variance: 0.001, discriminator: 1, generator: 0.01, energy: 0}

# Stochastic Moving MNIST with one digit. Without data=DIR the clips are generated.
name: moving_mnist
protocol: mnist-5-17
steps: 1500
batch: 64

features: {kind: learnt, points: 1, decoder: warp}
motion: {frame: image, unit: 32}

# A bounce can occur at any frame, so examples are retrieved again after every predicted frame.
examples: {k: 48, every: 1, lags: [1], lag_weights: [6]}
samples: {n: 48}
network: {width: 32, adjust: false}
loss: {reconstruction: 0, energy: 0, likelihood: 1}
optimiser: {lr: 0.01}
validation: {share: 0.03, times: 2}

per_predictor:
  paper:
    examples: {k: 5, every: 10}
    samples: {n: 5}
    network: {width: 128, depth: 1, noise: 10}
    loss: {reconstruction: 1, variance: 0.001, discriminator: 1, generator: 0.01, likelihood: 0}

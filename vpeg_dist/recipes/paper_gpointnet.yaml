# Generative PointNet at the published sizes. It requires a GPU, and shapes of 2,048 points or more.
recipe: gpointnet
name: paper_gpointnet
steps: 2000
batch: 128
gpointnet: {points: 2048, widths: [64, 64, 128, 256, 1024], head: [512, 256, 128, 64], chain: 64}
optimiser: {kind: adam, lr: 0.0005, momentum: 0.9}

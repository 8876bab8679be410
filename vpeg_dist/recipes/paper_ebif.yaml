# A large implicit function, for a GPU. No sizes were published, so this project chose these.
recipe: ebif
name: paper_ebif
steps: 100000
batch: 32
ebif: {points: 2048, draws: 4096, latent: 128, width: 256, depth: 6, grid: 16, jitter: 0.01}
optimiser: {kind: adam, lr: 0.0001}

# Inverse optimal control for the whole of NGSIM, with long chains and no initializer.
recipe: ebioc
name: paper_ebioc
steps: 20000
batch: 1024
ebioc: {chain: 64, width: 64, initialiser: false}
optimiser: {lr: 0.005}

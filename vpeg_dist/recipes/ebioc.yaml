# Energy-based inverse optimal control, sized for a CPU. Requires data=DIR, from `vpeg prepare ngsim`.
name: ebioc
task: ebioc
steps: 900
batch: 128
optimiser: {kind: adam, lr: 0.03, weight_decay: 0}

# The energy-based implicit function, sized for a CPU. Requires data=DIR, from `vpeg prepare shapes`.
name: ebif
task: ebif
steps: 4000
batch: 16
optimiser: {lr: 0.01}
validation: {clips: 32}

# Generative PointNet, sized for a CPU. Requires data=DIR, from `vpeg prepare shapes`. It learns
# one density, so add 'classes.train=[chair]' for chairs, or train on all classes to extract features.
name: gpointnet
task: gpointnet
steps: 4000
batch: 8
optimiser: {lr: 0.006, momentum: 0.5, weight_decay: 0}
validation: {clips: 32}

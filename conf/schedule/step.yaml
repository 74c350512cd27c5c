name: step
warmup: 0.0
every: 10     # epochs
factor: 0.1

name: constant
warmup: 0.0   # share of the run over which the rate rises from 0

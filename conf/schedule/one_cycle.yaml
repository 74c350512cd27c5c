# Up in a straight line to optimizer.lr, and down in another to 0.
name: one_cycle
warmup: 0.25

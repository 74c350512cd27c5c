name: cosine
warmup: 0.0

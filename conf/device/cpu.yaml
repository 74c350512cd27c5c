name: cpu
id: 0
threads: null   # null is one for each core, up to 8

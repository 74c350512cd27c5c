name: mps
id: 0
threads: null

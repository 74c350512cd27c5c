name: cuda
id: 0
threads: null

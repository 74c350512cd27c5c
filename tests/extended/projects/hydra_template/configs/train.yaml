defaults: [_self_, data: points, model: classifier, callbacks: default, logger: csv, trainer: cpu, paths: default, hydra: default]
seed: ${oc.decode:${oc.env:SEED,1}}

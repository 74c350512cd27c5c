source: mnist-mini

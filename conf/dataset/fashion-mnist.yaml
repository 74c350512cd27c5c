source: fashion-mnist

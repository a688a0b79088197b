plancha_module(cpu plancha_plan PkgConfig::hwy)

plancha_test(gpu plancha_gpu)

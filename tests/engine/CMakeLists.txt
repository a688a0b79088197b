plancha_test(engine plancha_api)

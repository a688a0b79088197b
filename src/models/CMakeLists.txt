plancha_module(models plancha_plan)

plancha_test(text plancha_text)

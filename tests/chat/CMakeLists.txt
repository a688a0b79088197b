plancha_test(chat plancha_chat)

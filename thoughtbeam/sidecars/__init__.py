"""Small networks that run on the model's hidden states: the scorer and ESamp's distillers."""

import numpy as np


class ConstantModel:
    """A sentence-transformers model that gives every text the same embedding."""

    def encode(self, texts, **options):
        return np.ones((len(texts), 1), np.float32)

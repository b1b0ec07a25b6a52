"""The paper's LSTM: the model, its tokens, and its saved folder."""

from attnkern.probing._lstm.model import LSTMTranslator, Shape

__all__ = ["LSTMTranslator", "Shape"]

"""The models part: the `Attention` layer, the model families, pretrained weights, tokenizers and decoding."""

"""The Transformer and the recurrent encoder-decoders."""

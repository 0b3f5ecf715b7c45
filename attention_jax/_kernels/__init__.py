"""The kernels part: scaled dot-product attention that need not store its weights.

`dispatch` gives an `AttentionCall` to a back end: `dense`, `blockwise`, `cudnn` or `splash`. `support` says what each
can do, and `check` tries them on the present device.
"""

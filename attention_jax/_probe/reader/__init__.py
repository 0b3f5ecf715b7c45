"""Finds attention in the jaxpr of any function, and runs the function again with a tap at each site.

program     traces a function of pytrees
marks       has this library's own attention label itself meanwhile
graph       flattens the jaxpr, and `links`, `origins` and `joins` follow each axis through it
softmaxes   finds every softmax
roles       decides which of them are attention, and what else looks like attention
layouts     tells heads from examples and queries
calls       collects those results for each call
naming      groups the calls into sites, and names them
survey      runs the steps above, and words what was passed over
replay      evaluates the jaxpr again, while `taps` measure, with the help of `masking` and `padding`
tapped      gathers the measurements by site, and the weights' gradients from `projections`
"""

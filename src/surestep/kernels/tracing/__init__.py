"""From an update rule in plain torch to the source code of its kernels.

`rule.py` runs a rule on the stand-ins of `symbols.py` and `options.py`, which record a graph (`graph.py`).
`formula.py` splits the graph into what is computed once for a tensor and what for each element. Each compiled
back end prints those as its own code, and loads that with `source.py`.
"""

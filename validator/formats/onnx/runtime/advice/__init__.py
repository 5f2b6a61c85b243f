"""Works out which nodes to leave in float, for `--advise`.

`roundings` finds each rounding of the quantized model in the source, `simulation` puts them there behind switches,
and `search` measures what they cost and ranks the nodes.
"""

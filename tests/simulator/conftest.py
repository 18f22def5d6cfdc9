from importlib.util import find_spec

# Those tests run inside the processes that the ones beside this file start.
collect_ignore = [] if find_spec("simulated_gaudi") else ["on_card"]

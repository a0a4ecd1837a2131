"""`rayreplay tune`: searches for faster algorithms, protocols and channel counts. See docs/tune.md."""

from importlib import resources

BUDGET_S = 900.0
PLUGIN = "libnccl-tuner-rayreplay.so"
PLUGIN_SOURCE = resources.files(__name__).joinpath("plugin.c").read_text()

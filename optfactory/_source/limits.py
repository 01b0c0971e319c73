"""Bounds on a config, far above real ones, past which it is refused instead of left to run away."""

FILE_BYTES = 1_000_000
DEPTH = 64
"""Of nested values, and of interpolations that lead to further ones."""
CONFIG_VALUES = 100_000
"""In a whole training config, with its aliases expanded."""
BLOCK_VALUES = 50_000
"""In the optimizer block, with its interpolations followed."""
BLOCK_CHARACTERS = 1_000_000
RESOLVER_CALLS = 2_000
RESOLVER_CALLS_A_VALUE = 50
RESOLVER_CHARACTERS = 500
RESOLVER_BRACKETS = 10
ENTRIES = 1_000
"""Entries of `param_groups`, of `stages` and of `blocks`."""
NAMES = 20_000
"""Entries of one comma-separated string."""
INTEGER_DIGITS = 18
PATTERN_CHARACTERS = 10_000
PATTERN_REPEATS = 1_000
"""The product of nested counts such as `{3}`."""
MATCH_SECONDS = 0.4
"""Of processor time, before the two allowances below, which grow with the model."""
PATTERN_SECONDS_A_NAME = 1e-4
ALL_PATTERNS_SECONDS_A_NAME = 2e-3

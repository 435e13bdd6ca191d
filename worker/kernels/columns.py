"""Numbers that all back ends agree on. `setup.py` runs this file, and writes them out for C++."""

import enum

# The tokens in a page of the KV cache.
PAGE_TOKENS = 16

# How weights and their scales are stored. IQ4's codes index ggml's uneven levels. The one with BY also narrows the
# inputs, for the processor's dot products. The last is for scales alone.
Format = enum.IntEnum(
    "Format", "FLOAT32 BFLOAT16 FLOAT16 INT8 INT6 INT5 INT4 IQ4 FLOAT8 FLOAT4 BFLOAT16_BY_BFLOAT16 E8M0", start=0
)
# The inputs in a block and in a super-block of a quantised panel.
CODE_BLOCK, SUPER_BLOCK = 64, 256
# The CPU's elementwise functions.
Function = enum.IntEnum("Function", "SILU GELU GELU_TANH RELU RELU2 SIGMOID IDENTITY ADD", start=0)

# Columns of `SamplingTables.floats`.
TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY, TYPICAL_P = range(7)
# The temperature at which top-k, top-p, min-p and typical-p see the scores. Sampling itself is at TEMPERATURE.
FILTER_TEMPERATURE = 7
FLOAT_COLUMNS = 8

# Columns of `SamplingTables.ints`.
TOP_K, KEY_LOW, KEY_HIGH, PENALISED, BIASES, NGRAM = range(6)
# A slot has one list of token sequences. Those before index BANS are bad words, and those from there to STOPS_END
# are stop tokens and stop sequences.
BANS, STOPS_END = 6, 7
# The slot's length when it samples its first token, when it may first stop, and when it samples its last token.
FIRST_AT, MAY_END_AT, LAST_AT = 8, 9, 10
# The ids forced at FIRST_AT and at LAST_AT, plus one, so that a blank row forces nothing.
FORCED_FIRST, FORCED_LAST = 11, 12
# The list goes on with BEGIN_BANS sequences that are banned only at length BEGIN_AT, and BIASED_SEQS that have a bias.
BEGIN_BANS, BEGIN_AT, BIASED_SEQS = 13, 14, 15
# The size of the n-grams that may not be copied from the slot's `encoder_tokens`, and how many of those it has.
ENCODER_NGRAM, ENCODER_LENGTH = 16, 17
# As in `TimestampRules`. A FIRST_TIMESTAMP of 0 turns the rules off.
FIRST_TIMESTAMP, INITIAL_TIMESTAMPS, TEXT_END = 18, 19, 20
INT_COLUMNS = 21

# Columns of `LoraTables.places`: the rank, and where A, B and the vectors start. The vectors are for DoRA and biases:
# the layer's change of gain, and then its shift.
RANK, A_AT, B_AT, VECTORS_AT = range(PLACE_COLUMNS := 4)
NO_VECTORS = -1

# Columns of `StatePlan.moves`. A row starts from the state SOURCE. It stores its state as LIVE_STATE after KEPT tokens,
# and as SAVED_STATE after SAVED tokens. A count of 0 stores nothing, and a source of NO_STATE is all zeros.
SOURCE, LIVE_STATE, KEPT, SAVED_STATE, SAVED = range(MOVE_COLUMNS := 5)
NO_STATE = -1
# Columns of `StateTables.positions`, which are the values of `StateRole`.
LIVE, SECOND_LIVE, INITIAL, CHECKPOINT = range(4)

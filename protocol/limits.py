"""Every fixed limit of size. docs/limits.md lists them for users."""

# It holds the largest image that Qwen's processor leaves, which is 96 MiB.
FRAME_BYTES = 128 << 20
# A peer this far behind is dropped, and told so, rather than buffered for ever.
BACKLOG_FRAMES = 500_000
# Connections that wait to be accepted.
LISTEN_BACKLOG = 4096
BODY_BYTES = 32 << 20
JSON_DEPTH = 64
JSON_KEY_CHARS = 1 << 18
CONFIG_BYTES = 1 << 20

PROMPTS_PER_REQUEST = 2048
# Encoding costs about 100 bytes of memory a character, so a text that cannot fit is refused unread.
PROMPT_CHARS_FLOOR = 1 << 20
PROMPT_CHARS_PER_TOKEN = 32
# Prompt and output, summed over a request's choices. It keeps the request's admission inside one frame.
REQUEST_TOKENS = 1 << 23
CHAT_MESSAGES = 16_384
# Processor time for one rendering of a chat.
TEMPLATE_TIME_S = 10
TEXTS_TO_TOKENIZE = 4096
TOKENS_TO_DECODE_FLOOR = 1 << 20

# In one chat: how many images, and the bytes of their files in all.
IMAGES = 256
IMAGE_BYTES = 56 << 20
# A body that may hold that many bytes in base64.
IMAGE_BODY_BYTES = 80 << 20
# A JPEG may have four times as many, and is then decoded at half its width and height.
IMAGE_PIXELS = 1 << 26
IMAGE_URL_CHARS = 8192
IMAGE_FETCH_S, IMAGE_REDIRECTS = 30, 10
# The time and the memory for decoding and processing one image.
IMAGE_PROCESS_S, IMAGE_PROCESS_BYTES = 120, 8 << 30
# Images as the model's processor leaves them: one, those of a chat, those that are cached, and those of all open
# requests, past which the next request waits.
PROCESSED_IMAGE_BYTES, CHAT_IMAGE_BYTES = 100 << 20, 1 << 30
CACHED_IMAGE_BYTES, OPEN_IMAGE_BYTES = 256 << 20, 1 << 30

# In one pooling request. A query counts once for each input, and REQUEST_TOKENS bounds the sum of their tokens.
POOLING_INPUTS = 16_384
POOLING_CHARS = 64 << 20
POOLED_VALUES = 1 << 24

# A sound file. An hour of stereo WAV at 48 kHz takes 0.7 GB in 16 bits, and 1.4 GB in 32.
AUDIO_BYTES = 2 << 30
AUDIO_S = 12 * 3600
LEAST_SAMPLE_RATE, MOST_SAMPLE_RATE = 1000, 768_000
# In a form, besides its file.
FORM_BYTES, FORM_FIELDS = 1 << 20, 256

STOP_STRINGS = 64
STOP_STRING_CHARS = 1024
STOP_TOKEN_IDS = 256
# A request's stop ids together with the model's EOS ids.
END_TOKEN_IDS = 2 * STOP_TOKEN_IDS
# For each list of token sequences: the banned, the stopping and the biased.
PHRASES = 1024
PHRASE_TOKENS = 64
TOKENS_IN_PHRASES = 8192
# In each of a checkpoint's `suppress_tokens` and `begin_suppress_tokens`.
SUPPRESSED_TOKENS = 4096
NGRAM_TOKENS = 64
BEAMS = 64
BIASED_TOKENS = 1024
TOP_LOGPROBS = 20
CACHE_SALT_CHARS = 1024
SHORTEST_TIMEOUT_S, LONGEST_TIMEOUT_S = 0.001, 1e7
NAME_CHARS = 128
# How many names of ignored fields and tools a gateway logs.
LOGGED_NAMES = 1000
# In each label of `vllm:lora_requests_info`.
METRIC_ADAPTERS = 64
# Ranks start before the model's own limit, its number of heads, is known.
RANKS = 128
REPLICAS = 256
# Each gateway has a socket to each tokenizer of each model.
TOKENIZERS = GATEWAYS = 256
# In one deployment, loaded or not.
MODELS = 128
# Besides token ids. Each is checked on the gateway's loop.
JSON_VALUES = 250_000

# A schema, regex, grammar or list of choices, or all of a request's tools, as JSON.
GRAMMAR_CHARS = 1 << 20
# The processor time and the memory for compiling one.
GRAMMAR_COMPILE_S = 5
GRAMMAR_COMPILE_BYTES = 2 << 30
# How long one request's masks may hold up one step.
GRAMMAR_STEP_S = 0.2
# In one object of a schema.
OPTIONAL_PROPERTIES = 2048
# The parser's items at one place in the text. An optional property that may come next takes up to four.
GRAMMAR_PARSER_ITEMS = 4 * OPTIONAL_PROPERTIES + 500
# In an enum whose values `uniqueItems` keeps apart. Each takes one bit of a rule's parameter.
UNIQUE_ITEM_VALUES = 64
# The indentation after a line break in constrained JSON. Any other gap is one space.
JSON_INDENT_CHARS = 20
TOOLS = 1024
# With its namespace, if it has one.
TOOL_NAME_CHARS = 256
# An echoed prompt's tokens and their alternatives, summed over its choices.
ECHOED_SCORES = 1 << 22

# Below this, dividing by the temperature only amplifies rounding, so the request is greedy.
GREEDY_TEMPERATURE = 1e-5
# Stands in for the logarithm of zero, which JSON cannot carry.
LOWEST_LOGPROB = -9999.0

ADAPTER_BYTES = 4 << 30
ADAPTER_CONFIG_BYTES = 1 << 20
ADAPTER_RANK = 1024
# A key of `rank_pattern` or `alpha_pattern`, and the time for matching all of an adapter's.
ADAPTER_PATTERN_CHARS = 512
ADAPTER_PATTERNS_S = 10

# How long a stop waits for KV that is still to be written to `--kv-offload-folder`.
KV_WRITES_AT_STOP_S = 10

BATCH_ROW_CHARS = IMAGE_BODY_BYTES
# How far down a table's header may be, not counting blank lines.
BATCH_HEADER_LINES = 100
# In the rows that are being answered. Past this, the next waits on disk.
BATCH_OPEN_CHARS = 256 << 20

# A gRPC message, or an HTTP body with binary tensors. LoRA weights are what make one large.
TRITON_MESSAGE_BYTES = 1 << 30
# In a request's tensors besides LoRA weights, and in an output that is padded to a fixed width.
TRITON_ELEMENTS = 1 << 23
TRITON_STRINGS = 1 << 16
TRITON_TENSORS = 256
TRITON_DIMENSIONS = 64
TRITON_BATCH = 1024
TRITON_ID_CHARS = 1024
TRITON_LORA_ROWS = 8192
# Unanswered on one gRPC stream. Past this, the stream is not read until one ends.
TRITON_STREAM_REQUESTS = 16_384

# An answer that the page formats as Markdown, and the processor time for parsing it. Past these, it is plain text.
MARKDOWN_CHARS = 1 << 17
MARKDOWN_PARSE_S = 1
# Below the 100 levels at which markdown-it drops the rest of a block.
MARKDOWN_DEPTH = 64

# What `octavo bench` sends at one rate, and how long it waits to connect and for the next byte.
BENCH_REQUESTS = 1_000_000
BENCH_CONNECT_S, BENCH_SILENCE_S = 30, 600

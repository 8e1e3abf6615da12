"""What one request may ask for. docs/api.md states each of these."""

BODY_BYTES = 16 * 2**20  # apart from its images and sounds
BODY_WITH_FILES_BYTES = 64 * 2**20
JSON_DEPTH = 64
JSON_VALUES = 1_000_000
CHOICES = 128  # `n`
SEQUENCES = 2048  # prompts times `n`, or the inputs of an embedding or reranking
MESSAGES = 10_000
TOOLS = 1024
STOPS = 64
STOP_CHARS = 1024
BUDGET_MESSAGE_CHARS = 1024
TOP_LOGPROBS = 20
LOGIT_BIASES = 16_384
TOKENIZED_CHARS = 4_000_000  # for the routes that only count or tokenise

# `caravan.media.limits` has those of each image and sound. These are of all that a request has.
FILE_TOKENS = 2**22
FETCHED_BYTES = 64 * 2**20
FETCH_S = 30.0
REDIRECTS = 5  # of each URL

HEADER_BYTES = 64 * 2**10  # with the request line
CLIENT_SILENCE_S = 20.0  # for all of the headers, and between two parts of a body
LEAST_BODY_BYTES_PER_S = 16 * 2**10  # on average, after that grace
READING_BYTES = 128 * 2**20  # of all the large bodies that an ingress reads and parses at once

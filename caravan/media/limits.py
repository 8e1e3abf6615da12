"""The most that a request may bring. All lie above real use."""

MAX_FILE_BYTES = 32 * 2**20
MAX_FILES = 256  # in one request, whose history may hold a long run of screenshots
MAX_PIXELS = 2**27  # 134 million, where a "108-megapixel" photo is 12,032 by 9,024
MAX_AUDIO_S = 30 * 60
MAX_FILE_TOKENS = 2**16  # that a projector may make of one file
MAX_SIDE_PIXELS = 2**16
MAX_JPEG_SCANS = 1000  # a progressive JPEG has about ten, and each is a pass over all its pixels
MIN_AUDIO_S = 0.1  # some of libmtmd's spectrograms abort on a few frames
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 384_000

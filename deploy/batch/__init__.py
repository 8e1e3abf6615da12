"""`caravan batch`: a file of requests in the format of the OpenAI Batch API."""
